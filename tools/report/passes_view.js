// What the passes did and why: first in a few sentences, and then pass by pass as diffs.

const DIFF_CONTEXT = 3;
const LONGEST_GRID = 60;
const hasChanged = (pass) => pass.hasFired || pass.diffs.length > 0;
const notesOf = (variant, pass, ...kinds) => variant.notes.filter((note) => note.pass === pass.name && kinds.includes(note.kind));
const passLink = (pass) => link(element("code", "", pass.name), { pass: pass.name });

// Each thing that was said once, with its lines. Remarks that differ only in their first name are joined.
function sentences(notes, { ladder }) {
  const NAME = /`[^`]*`/;
  return [...Map.groupBy(notes, (note) => note.text.replace(NAME, "")).values()].map((alike) => {
    const rows = [...new Set(alike.map((note) => note.row))].filter((row) => ![NOWHERE, ladder.kernelRow].includes(row));
    const places = rows.sort((a, b) => a - b).map((row, at) => [at > 0 && ", ", link(data.source[row][0], { line: lineNames[row] })]);
    const where = rows.length > 0 && [rows.length > 1 ? " (lines " : " (line ", places, ")"];
    const [, ...others] = new Set(alike.map((note) => note.text.match(NAME)?.[0]));
    const likewise = others.length ? `, and likewise for ${listed(others)}` : "";
    return [prose(sentence(alike[0].text + likewise).slice(0, -1)), where, ". "];
  });
}

function gridFormula({ gridText }) {
  const code = element("code", "", gridText);
  return gridText.length <= LONGEST_GRID ? code : element("details", "", element("summary", "faint", "a long formula"), code);
}

function shapeTable(before, after, { ladder, variant, outcome }) {
  // The sizes of a variant's grids mean nothing for a launch that its guard turns away.
  const isLaunched = outcome.failed?.[ladder.variants.indexOf(variant)].length === 0;
  const row = (label) => (step, place, steps) =>
    cells("td", [
      `${label}${steps.length > 1 ? `, step ${place + 1}` : ""}`,
      ...(isLaunched ? [element("b", "", gridAt(step, outcome))] : []),
      gridFormula(step),
      ...(ladder.isGpu ? [step.warps, step.stages] : []),
    ]);
  const here = link("this launch", { view: "Launch" });
  const headings = ["", ...(isLaunched ? [["Grid of ", here]] : []), "Grid of any launch", ...(ladder.isGpu ? ["Warps", "Stages"] : [])];
  return element("table", "shapes", cells("th", headings), before.map(row("Before")), after.map(row("After")));
}

function formulasOf(variant) {
  const found = formulaBlocks(variant);
  return found.length > 0 && [element("p", "", "With its tiles and loops taken away, the kernel computes:"), found];
}

function account(pass, state) {
  const said = sentences(notesOf(state.variant, pass, "remark"), state);
  return element("li", "", passLink(pass), " ", said, element("span", "faint", prose(pass.why)));
}

function summary(state) {
  const { ladder, variant } = state;
  const [frontend, ...passes] = variant.passes;
  const changed = passes.filter(hasChanged);
  const [needed, optional] = [true, false].map((isNeeded) => changed.filter((pass) => pass.isNeeded === isNeeded));
  const declined = passes.filter((pass) => notesOf(variant, pass, "declined").length);
  const planned = variant.passes.findLast((pass) => pass.shapes).shapes.after;
  const isShortened = planned.some((step, place) => step.stages > variant.steps[place].stages);
  const others = variant.notes.filter((note) => !note.pass);
  const section = (title, items) => items.length > 0 && [element("h3", "", title), element("ul", "accounts", items)];
  const refusal = (pass) => element("li", "", passLink(pass), " ", sentences(notesOf(variant, pass, "declined"), state));
  return [
    formulasOf(variant),
    section("What the optimiser did, and why", optional.map((pass) => account(pass, state))),
    !optional.length && element("p", "", "The optimiser changed nothing in this variant."),
    !variant.guard.length && ladder.variants.length > 1 && element("p", "", "This variant may assume nothing about a launch, which rules most passes out."),
    element("h3", "", "The grid"),
    shapeTable(frontend.shapes.after, variant.steps, state),
    isShortened && element("p", "", "A pipeline lost stages after the passes, so that it fits in shared memory."),
    section("What it could not do", declined.map(refusal)),
    section("What was needed for correct results", needed.map((pass) => account(pass, state))),
    section("Also", others.map((note) => element("li", note.kind === "warning" ? "warning" : "", sentences([note], state)))),
  ];
}

function diffLines(diff) {
  const syntax = diff.length <= MOST_LINES_COLOURED && SYNTAX.IR;
  const classes = { "+": "added", "-": "removed" };
  const shown = ([text, row, sign]) => line(text, row, syntax, classes[sign]);
  const isChanged = ([, , sign]) => sign;
  if (!diff.some(isChanged)) return diff.map(shown);
  const isNear = diff.map((_, at) => diff.slice(Math.max(0, at - DIFF_CONTEXT), at + DIFF_CONTEXT + 1).some(isChanged));
  const lines = [];
  for (let start = 0, end = 0; start < diff.length; start = end) {
    while (end < diff.length && isNear[end] === isNear[start]) end++;
    const run = diff.slice(start, end).map(shown);
    if (isNear[start] || run.length <= DIFF_CONTEXT) lines.push(run);
    else lines.push(element("details", "fold", element("summary", "", `${run.length} unchanged lines`), run));
  }
  return lines;
}

function passAccount(pass, state) {
  const { ladder, variant } = state;
  if (pass === variant.passes[0]) return element("p", "", "This is the IR that the source became, before any pass.");
  const declined = notesOf(variant, pass, "declined");
  const facts = pass.facts.map((fact) => element("li", "", element("code", "", ladder.form.facts[fact].text)));
  return [
    notesOf(variant, pass, "formulas").length > 0 && formulasOf(variant),
    hasChanged(pass)
      ? element("p", "", sentences(notesOf(variant, pass, "remark"), state), element("span", "faint", prose(pass.why)))
      : element("p", "", "It changed nothing in this variant."),
    declined.length > 0 && element("p", "", element("b", "", "Declined: "), sentences(declined, state)),
    pass.shapes && shapeTable(pass.shapes.before, pass.shapes.after, state),
    pass.shapes && !pass.diffs.length && element("p", "", "The IR itself is the same."),
    facts.length > 0 && element("details", "", element("summary", "", `It adds ${counted(facts.length, "fact")} to the guard`), element("ul", "facts", facts)),
  ];
}

function drawPassList({ variant }) {
  const entry = (pass) => {
    const count = (sign) => pass.diffs.flatMap(([, diff]) => diff).filter((each) => each[2] === sign).length;
    const settings = pass.hasFired && !pass.diffs.length;
    const size = element(
      "span",
      "",
      count("+") > 0 && element("span", "remark", `+${count("+")} `),
      count("-") > 0 && element("span", "warning", `\u2212${count("-")}`),
      settings && element("span", "remark", "settings"),
      !hasChanged(pass) && element("span", "faint", "declined"),
    );
    const node = link([pass.name, size], { pass: pass.name });
    node.dataset.pass = pass.name;
    return node;
  };
  const first = link(element("b", "", "Summary"), { pass: null });
  first.dataset.pass = "";
  const active = variant.passes.filter((pass) => hasChanged(pass) || notesOf(variant, pass, "declined").length);
  const rest = element("p", "empty", `${variant.passes.length - active.length} more passes found nothing to do.`);
  fill(find("#pass-list .list"), first, active.map(entry), rest);
}

function drawPass(state) {
  const { pass } = state;
  for (const node of findAll("#pass-list a")) node.setAttribute("aria-current", node.dataset.pass === (pass?.name ?? ""));
  fill(find("#diff h2"), pass?.name ?? "Summary");
  const heading = (place) => pass.steps > 1 && line(`Step ${place + 1} of ${pass.steps}`, NOWHERE, null, "file");
  const diffs = pass?.diffs.map(([place, diff]) => [heading(place), diffLines(diff)]);
  fill(find("#diff .code"), element("div", "text", pass ? passAccount(pass, state) : summary(state)), diffs).scrollTop = 0;
}
