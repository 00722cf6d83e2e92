// The source and its remarks, and beside them the code at each phase.

const PHASE_TITLES = {
  IR: "teenyc's own, after its passes",
  TTIR: "what Triton is given",
  TTGIR: "with layouts and pipelining",
  PTX: "NVIDIA's portable assembly",
  SASS: "what the GPU runs",
  LLIR: "LLVM's IR",
  ASM: "what the CPU runs",
};
// Instructions of one source line that are no further apart than this are one stop for "next".
const NEAR = 12;

function instructionsByRow(variant) {
  const counts = data.source.map(() => 0);
  for (const [, row] of variant.phases.at(-1)[1].flat()) if (row !== NOWHERE) counts[row]++;
  return counts;
}

function drawSource({ variant }) {
  const { phases, notes, passes } = variant;
  const lines = [...phases.flatMap(([, steps]) => steps), ...passes.flatMap(({ diffs }) => diffs.map(([, diff]) => diff))];
  const used = new Set([...lines.flat().map(([, row]) => row), ...notes.map((note) => note.row)]);
  const counts = instructionsByRow(variant);
  const most = counts.reduce((a, b) => Math.max(a, b), 1);
  const sourceLine = ([number, text], row) => {
    if (!number) return line(text, NOWHERE, null, "file");
    const node = line(text, used.has(row) ? row : NOWHERE, SYNTAX.source);
    const kind = Object.keys(MARKS).find((each) => notes.some((note) => note.row === row && note.kind === each));
    const gutter = titled(element("span", `gutter ${kind ?? ""}`), counted(counts[row], `${phases.at(-1)[0]} instruction`));
    Object.assign(gutter.dataset, { number, mark: MARKS[kind] ?? "" });
    gutter.style.setProperty("--share", `${(100 * counts[row]) / most}%`);
    node.prepend(gutter);
    return node;
  };
  const box = find("#source .code");
  const scrolled = box.scrollTop;
  fill(box, data.source.map(sourceLine)).scrollTop = scrolled;

  const order = Object.keys(MARKS);
  const sorted = notes.toSorted((a, b) => a.row - b.row || order.indexOf(a.kind) - order.indexOf(b.kind));
  fill(find("#remarks .list"), notes.length ? sorted.map(noteLink) : element("p", "empty", "No pass had anything to say."));
}

function sourceCaption({ ladder, variant, row }) {
  const [phase] = variant.phases.at(-1);
  if (row === NOWHERE) return `click a line; bars show its share of the ${phase}`;
  const counts = instructionsByRow(variant);
  const share = Math.round((100 * counts[row]) / (counts.reduce((a, b) => a + b) || 1));
  const subject = row === ladder.kernelRow ? "set-up code" : `line ${data.source[row][0]}`;
  return `${subject}: ${counted(counts[row], `${phase} instruction`)}, ${share}%`;
}

// The places to visit for a source line: its main instructions, those in the deepest loop first, and then the rest.
function stopsAmong(nodes) {
  const weight = (node) => Number(node.dataset.weight);
  const kind = (node) => Math.floor(weight(node) / data.depths);
  const top = nodes.reduce((most, node) => Math.max(most, kind(node)), 0);
  const main = top ? nodes.filter((node) => kind(node) === top) : [];
  const isNear = (a, b) => Math.abs(a.dataset.place - b.dataset.place) <= NEAR;
  const firsts = (some) => some.filter((node, at) => !at || !isNear(node, some[at - 1]) || weight(node) > weight(some[at - 1]));
  const mainStops = firsts(main).sort((a, b) => weight(b) - weight(a));
  const others = nodes.filter((node) => !top || kind(node) < top);
  const otherStops = others.filter((node, at) => !at || !isNear(node, others[at - 1]));
  return { main, stops: [...mainStops, ...otherStops.filter((node) => !mainStops.some((stop) => isNear(node, stop)))] };
}

class PhasePane {
  constructor(name, steps) {
    const syntax = steps.flat().length <= MOST_LINES_COLOURED && SYNTAX[name];
    let place = 0;
    const instruction = ([text, row, weight]) => {
      const node = line(text, row, syntax);
      Object.assign(node.dataset, { weight, place: place++ });
      return node;
    };
    const heading = (at) => steps.length > 1 && line(`Step ${at + 1} of ${steps.length}`, NOWHERE, null, "file");
    this.code = element("div", "code", steps.map((lines, at) => [heading(at), lines.map(instruction)]));
    this.code.tabIndex = 0;
    this.code.setAttribute("aria-label", name);
    this.caption = element("span", "count");
    const arrow = (className, text, title, by) => {
      const node = titled(element("button", className, text), title);
      node.setAttribute("aria-label", title);
      node.onclick = () => this.move(by);
      return node;
    };
    this.arrows = [arrow("previous", "\u2191", "Previous (p)", -1), arrow("next", "\u2193", "Next (n)", 1)];
    this.node = element("section", "pane", element("h2", "", name, this.caption, this.arrows), this.code);
    this.node.dataset.phase = this.name = name;
  }

  follow(row, origin) {
    const nodes = findAll(".lit", this.code);
    const { main, stops } = stopsAmong(nodes);
    for (const node of findAll(".main", this.code)) node.classList.remove("main");
    for (const node of main) node.classList.add("main");
    Object.assign(this, { stops, count: nodes.length, at: 0 });
    for (const arrow of this.arrows) arrow.hidden = !stops.length;
    if (stops.length) return this.code.contains(origin) ? this.mark() : this.move(0);
    this.mark();
    this.caption.textContent = row === NOWHERE ? PHASE_TITLES[this.name] : "nothing comes from this line";
  }

  mark() {
    this.code.querySelector(".current")?.classList.remove("current");
    this.stops[this.at]?.classList.add("current");
    this.caption.textContent = `${counted(this.count, "line")}, place ${this.at + 1} of ${this.stops.length}`;
  }

  move(by) {
    if (!this.stops.length) return;
    this.at = (this.at + by + this.stops.length) % this.stops.length;
    this.mark();
    scrollToLine(this.stops[this.at]);
  }
}

let phasePanes = [];

function drawPhases({ variant, shown }) {
  phasePanes = variant.phases.filter(([name]) => shown.includes(name)).map((phase) => new PhasePane(...phase));
  const nodes = phasePanes.map((pane) => pane.node);
  const half = nodes.length > 2 ? Math.ceil(nodes.length / 2) : nodes.length;
  const shelves = [nodes.slice(0, half), nodes.slice(half)].filter((shelf) => shelf.length);
  fill(find("#phases"), shelves.map((shelf) => element("div", "shelf", shelf)));
}
