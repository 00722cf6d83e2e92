// Draws the page from its address, and handles the mouse and the keyboard.

let drawn = {};

function drawMenus({ ladder, variant, outcome }) {
  const title = (each, place) => `Variant ${place + 1} of ${ladder.variants.length}${place === outcome.chosen ? ", which the launch gets" : ""}`;
  const menu = find("#variant");
  menu.length = ladder.variants.length;
  ladder.variants.forEach((each, place) => (menu.options[place].text = title(each, place)));
  menu.selectedIndex = ladder.variants.indexOf(variant);
  titled(find("#instance"), ladder.settings).selectedIndex = data.ladders.indexOf(ladder);
}

function drawToggles({ variant }) {
  const toggle = ([name]) => {
    const node = titled(element("button", "", name), PHASE_TITLES[name]);
    node.onclick = () => {
      const others = drawn.shown.filter((each) => each !== name);
      go({ show: (others.length < drawn.shown.length ? (others.length ? others : [name]) : [...others, name]).join("-") });
    };
    return node;
  };
  fill(find("#toggles"), variant.phases.map(toggle));
}

function light(state, origin) {
  for (const node of findAll(".lit")) node.classList.remove("lit");
  for (const node of findAll(`[data-row="${state.row}"]`)) node.classList.add("lit");
  find("#source .count").textContent = sourceCaption(state);
  if (state.view === "Code") for (const pane of phasePanes) pane.follow(state.row, origin);
  for (const box of findAll("#source .code, #remarks .list")) {
    const first = box.querySelector(".lit");
    if (first && !box.contains(origin) && !isInView(first)) scrollToLine(first);
  }
  const changed = find("#diff .lit:is(.added, .removed)");
  if (changed && state.pass === drawn.pass && state.row !== drawn.row && !find("#diff").contains(origin) && !isInView(changed)) scrollToLine(changed);
}

// Only what has changed is built again, so that the focus, selected text and scrolling stay as they are.
function draw(origin) {
  const state = readState();
  const differs = (...keys) => keys.some((key) => state[key] !== drawn[key]);
  const { view, variant, shown } = state;
  for (const node of findAll("[data-views]")) node.hidden = !node.dataset.views.includes(view);
  document.body.dataset.view = view;
  for (const node of findAll("#views a")) node.setAttribute("aria-current", node.textContent === view);
  drawMenus(state);
  if (differs("ladder")) {
    drawToggles(state);
    drawForm(state);
  }
  for (const node of findAll("#toggles button")) node.setAttribute("aria-pressed", shown.includes(node.textContent));
  if (differs("variant")) {
    const row = (step, ...place) => element("tr", "step", element("td", "", stepName(step, ...place)), resourceFigures(step, "td"));
    fill(find("#steps"), variant.steps.map(row));
    drawSource(state);
    drawPassList(state);
  }
  if (view === "Code" && (differs("variant", "view") || `${shown}` !== `${drawn.shown}`)) drawPhases(state);
  if (view === "Passes" && (differs("variant", "view", "pass") || `${[...state.entered]}` !== `${[...drawn.entered]}`)) drawPass(state);
  if (view === "Launch") {
    syncForm(state);
    drawOutcome(state);
  }
  const source = find("#source .code");
  const body = findAll("[data-row]", source).find((node) => node.dataset.row > state.ladder.kernelRow);
  if (body && differs("view") && !source.scrollTop) source.scrollTop = body.offsetTop - source.clientHeight / 8;
  light(state, origin);
  drawn = state;
}

function onKey(event) {
  const { key, target } = event;
  const box = target.closest(".code");
  if (key === "a" && (event.ctrlKey || event.metaKey) && box) {
    getSelection().selectAllChildren(box);
    return event.preventDefault();
  }
  if (event.ctrlKey || event.metaKey || event.altKey || target.matches("input, select")) return;
  // The arrows choose a source line only from the source. In any other pane they scroll it.
  const choosesLines = !event.shiftKey && drawn.view !== "Launch" && (target.closest("#source") || !target.closest("main"));
  if (["ArrowUp", "ArrowDown"].includes(key) && choosesLines) {
    const rows = findAll("#source [data-row]").map((node) => Number(node.dataset.row));
    const next = key === "ArrowDown" ? rows.find((row) => row > drawn.row) : rows.findLast((row) => row < drawn.row);
    go({ line: lineNames[next ?? drawn.row] }, { gesture: "arrows" });
  } else if (["n", "p"].includes(key) && drawn.view === "Code") {
    const own = phasePanes.filter((pane) => pane.node.contains(target));
    for (const pane of own.length ? own : phasePanes) pane.move(key === "n" ? 1 : -1);
  } else if (key === "Escape") go({ line: null });
  else if (VIEWS[key - 1]) go({ view: VIEWS[key - 1] });
  else return;
  event.preventDefault();
}

function start() {
  find("#kernel").textContent = data.kernel;
  const derived = `This is the backward pass that teenyc derives from \`${data.forward}\`. Each line of that kernel leads to the code for its gradient.`;
  fill(find("#derived"), data.forward && prose(derived));
  find("#file").textContent = data.file;
  const [instances, variants] = [find("#instance"), find("#variant")];
  fill(instances, data.ladders.map(({ settings, target }) => new Option([target, settings].filter(Boolean).join(", "))));
  instances.onchange = () => go({ instance: instances.selectedIndex + 1, variant: null });
  variants.onchange = () => go({ variant: variants.selectedIndex + 1 });
  fill(find("#views"), VIEWS.map((view, place) => titled(link(view, { view }), `Key ${place + 1}`)));

  find("main").addEventListener("click", ({ target }) => {
    const node = target.closest(".line[data-row]");
    const isSelecting = !getSelection().isCollapsed && node?.closest(".code").contains(getSelection().anchorNode);
    if (node && !isSelecting) go({ line: lineNames[node.dataset.row] }, { origin: node });
  });
  document.addEventListener("keydown", onKey);
  addEventListener("hashchange", () => {
    lastGesture = undefined;
    draw();
  });
  draw();
}

start();
