// A form for a launch's sizes and offsets, and beside it the variant that the launch gets.

function fieldInput(key, label) {
  const node = element("input");
  Object.assign(node, { name: key, autocomplete: "off", spellcheck: false });
  node.setAttribute("aria-label", label);
  node.oninput = () => go({ [key]: node.value, variant: null }, { gesture: key });
  return node;
}

function labelledField(key, label, hint = "") {
  return element("label", "", element("code", "", label), fieldInput(key, label), element("span", "faint", hint));
}

function bufferRow({ name, dtype }, pointers) {
  const others = pointers.filter((each) => each.name !== name);
  const menu = element("select", "", new Option("its own", ""), others.map((each) => new Option(`${each.name}'s`, each.name)));
  menu.name = `buffer.${name}`;
  menu.setAttribute("aria-label", `buffer of ${name}`);
  menu.onchange = () => go({ [menu.name]: menu.value, variant: null });
  const inputs = ["offset", "length"].map((what) => fieldInput(`${what}.${name}`, `${what} of ${name}`));
  return cells("td", [titled(element("code", "", name), dtype), ...inputs, menu]);
}

function drawForm({ ladder }) {
  const { integers, pointers, grid, consts } = ladder.form;
  const note = (text) => element("p", "faint", prose(text));
  const [size, block] = [integers[0]?.name, Object.keys(consts).find((name) => consts[name] > 1) ?? "64"];
  const reset = element("button", "", "Back to the example");
  reset.onclick = () => go(Object.fromEntries([...readState().entered.keys(), "variant"].map((key) => [key, null])));
  fill(
    find("#form .list"),
    note(`Grey values are an example. Type a number${size ? `, or arithmetic such as \`cdiv(${size}, ${block})\`` : ""}.`),
    element("p", "errors warning"),
    integers.length > 0 && [element("h3", "", "Arguments"), integers.map(({ name, most }) => labelledField(`arg.${name}`, name, most === "1" ? "1 or 0" : ""))],
    element("h3", "", "Grid"),
    !grid.length && note("The source gives no grid, so enter the one that you launch with."),
    [..."xyz"].map((axis, at) => labelledField(`grid.${axis}`, axis, grid[at])),
    element("h3", "", "Tensors"),
    note("In elements. An offset of 1 is a view such as `x[1:]`."),
    element("table", "", cells("th", ["", "offset", "length", "buffer"]), pointers.map((each) => bufferRow(each, pointers))),
    ladder.isGpu && [element("h3", "", "GPU"), labelledField("sms", "SMs")],
    element("p", "", reset),
  );
}

function syncForm({ entered, outcome }) {
  for (const node of findAll("#form [name]")) {
    const text = entered.get(node.name) ?? "";
    if (node.value !== text) node.value = text;
    node.setAttribute("placeholder", outcome.values.get(node.name) ?? "");
    node.setAttribute("aria-invalid", outcome.errors.has(node.name));
  }
  const label = (key) => findAll("#form [name]").find((node) => node.name === key)?.getAttribute("aria-label") ?? key;
  fill(find("#form .errors"), [...outcome.errors].map(([key, message]) => element("span", "", prose(`\`${label(key)}\`: ${message}.`))));
}

// One line on what sets a variant apart from the others.
function gist(variant) {
  const said = variant.notes.filter((note) => note.kind === "remark" && ["schedule_formulas", "differentiate"].includes(note.pass));
  if (said.length) return prose(sentence([...new Set(said.map((note) => note.text))].join("; ")));
  const names = variant.passes.slice(1).filter((pass) => !pass.isNeeded && hasChanged(pass)).map((pass) => `\`${pass.name}\``);
  return prose(`It keeps the source's tiles${names.length ? `, and is improved by ${listed(names)}` : ""}.`);
}

const LONGEST_FACT = 28;

function shortfall(facts) {
  const named = facts.find((text) => text.length <= LONGEST_FACT);
  if (!named) return `misses ${counted(facts.length, "fact")}`;
  return ["needs ", element("code", "", named), facts.length > 1 && `, and ${facts.length - 1} more`];
}

function ladderRow(variant, place, { ladder, outcome }) {
  const { facts } = ladder.form;
  const failed = outcome.failed?.[place];
  const isChosen = place === outcome.chosen;
  const status = !failed ? "" : isChosen ? "runs" : failed.length ? shortfall(failed.map((each) => facts[each].text)) : "matches, but comes later";
  const fact = (number) => {
    const isMissed = failed?.includes(number);
    return element("li", isMissed ? "warning" : "", !failed ? "" : isMissed ? "\u2717 " : "\u2713 ", element("code", "", facts[number].text));
  };
  const missedFirst = variant.guard.toSorted((a, b) => Number(failed?.includes(b)) - Number(failed?.includes(a)) || 0);
  const node = element(
    "details",
    isChosen ? "chosen" : "",
    element("summary", "", element("b", "", `Variant ${place + 1}`), element("span", "", gist(variant)), element("i", "", status)),
    element("p", "", variant.guard.length ? "Its guard needs all of these facts. " : "It assumes nothing, so any launch may take it. ",
      link("See its code", { view: null, variant: place + 1 })),
    element("ul", "facts", missedFirst.map(fact)),
    variant.host.length > 0 && [element("p", "", "The host prepares:"), element("ul", "facts", variant.host.map((text) => element("li", "", element("code", "", text))))],
  );
  node.dataset.place = place;
  return node;
}

function chosenVariant({ ladder, entered, outcome }) {
  const hasEntered = (kind) => [...entered.keys()].some((key) => key.startsWith(kind));
  const isGridStale = !ladder.form.grid.length && hasEntered("arg.") && !hasEntered("grid.");
  const variant = ladder.variants[outcome.chosen];
  const stepRow = (step, place, steps) => {
    const isSkipped = step.grid.some((size) => valueOf(size, outcome.leaves) === 0n);
    const grid = titled(element("b", "grid", gridAt(step, outcome)), step.gridText);
    const resources = element("div", "step", resourceFigures(step, "span"));
    return element("li", "", stepName(step, place, steps), " on grid ", grid, isSkipped && ", which is empty and is skipped", resources);
  };
  const scratchRow = ([name, dtype, elements]) =>
    element("li", "scratch", prose(`Scratch \`${name}\` holds ${valueOf(elements, outcome.leaves) ?? "too many"} ${dtype}`));
  const missedRow = ({ text, numbers }) => {
    const cut = text.lastIndexOf(" (wanted: ");
    const wanted = `${text.slice(cut)}, for variant${numbers.length > 1 ? "s" : ""} ${numbers.join(", ")}`;
    return element("li", "", prose(text.slice(0, cut)), element("span", "faint", wanted));
  };
  return [
    element("h3", "verdict", `This launch gets variant ${outcome.chosen + 1} of ${ladder.variants.length}`),
    isGridStale && element("p", "warning", "The grid is still the example's. Enter yours too, since the variant depends on it."),
    formulaBlocks(variant),
    element("p", "", gist(variant), " ", link("What was done, and why", { view: "Passes", pass: null, variant: null })),
    element("p", "", `You launch it on grid ${outcome.grid.join(" \u00d7 ")}, and this is what runs:`),
    element("ul", "", variant.steps.map(stepRow), variant.scratch.map(scratchRow)),
    element("h3", "", "Facts that this launch missed"),
    outcome.missed.length
      ? element("ul", "missed", outcome.missed.map(missedRow))
      : element("p", "", outcome.chosen ? "None. The earlier variants are for other layouts." : "None."),
  ];
}

function drawOutcome(state) {
  const { ladder, outcome } = state;
  const box = find("#outcome .list");
  const open = findAll("details[open]", box).map((node) => node.dataset.place);
  fill(
    box,
    outcome.refusal ? element("h3", "verdict warning", prose(outcome.refusal)) : chosenVariant(state),
    element("h3", "", "All variants"),
    element("p", "", prose(
      "A package from `teenyc compile` has these variants. A launch tries them in order, and the first whose guard holds " +
      "runs. `teenyc.load` instead compiles one for the launch at hand, which may be better than any here.",
    )),
    ladder.variants.map((variant, place) => ladderRow(variant, place, state)),
  );
  for (const node of findAll("details", box)) node.open = open.includes(node.dataset.place);
}
