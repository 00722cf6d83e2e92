"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const find = (selector) => document.querySelector(selector);
const findAll = (selector, root = document) => [...root.querySelectorAll(selector)];

const NOWHERE = -1;
const DIFF_CONTEXT = 3;
const MOST_LINES_COLOURED = 5000;
const MARKS = { warning: "\u25b2", remark: "\u25cf", declined: "\u25cb" };
const NUMBER = /(?<number>\b(?:0x[\da-f]+|\d[\d_]*(?:\.\d+)?(?:e[+-]?\d+)?)\b)/;
const tokens = (...patterns) => new RegExp([...patterns, NUMBER].map((each) => each.source).join("|"), "g");
const MLIR = tokens(/(?<value>%[\w.#]+)/, /(?<keyword>(?<=^\s*|= )[a-z_]+\.[\w.]+)/);
const SYNTAX = {
  source: tokens(
    /(?<comment>\/\/.*|#\[.*|^\s*\/?\*[ /].*|^\s*\/?\*$)/,
    /(?<keyword>\b(?:as|break|const|continue|else|fn|for|if|in|let|loop|match|mod|mut|pub|return|type|use|where|while)\b)/,
  ),
  IR: tokens(/(?<value>%[\w.]+)/, /(?<keyword>(?<=^[\s+-]*|= )[a-z_]+)/),
  TTIR: MLIR,
  TTGIR: MLIR,
  PTX: tokens(/(?<value>%[\w.]+)/, /(?<keyword>(?<=^ +(?:@\S+ )?)[a-z][\w.:]+)/),
  LLIR: tokens(/(?<value>%[\w.]+)/, /(?<keyword>(?<=^ +|= )[a-z]+)/),
  ASM: tokens(/(?<value>%\w+)/, /(?<keyword>(?<=^ +)[a-z][\w.]*)/),
  SASS: tokens(/(?<comment>^[\da-f]{4,}\b)/, /(?<value>\bU?[RP](?:\d+|Z|T)\b)/, /(?<keyword>(?<=^\w+ +(?:@\S+ )?)[A-Z][\w.]+)/),
};

// The address's fragment holds the state, so that a link or a reload shows the same thing.
const saved = new URLSearchParams(location.hash.slice(1));
const state = {
  variant: data.variants[saved.get("variant") - 1] ?? data.variants[0],
  view: saved.get("view") === "Passes" ? "Passes" : "Phases",
  pass: saved.get("pass"),
  row: data.source[saved.get("line") - 1] ? saved.get("line") - 1 : NOWHERE,
  hidden: new Set(saved.get("hide")?.split("-")),
};

function save() {
  const fields = {
    variant: data.variants.indexOf(state.variant) + 1,
    line: state.row + 1,
    ...(state.view === "Passes" && { view: state.view, pass: state.pass }),
    hide: [...state.hidden].join("-"),
  };
  history.replaceState(null, "", "#" + new URLSearchParams(Object.entries(fields).filter(([, value]) => value)));
}

// Strings become text nodes: nothing on this page is ever parsed as HTML.
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

function button(children, onclick, isPressed) {
  const node = element("button", "", ...children);
  node.onclick = onclick;
  if (isPressed !== undefined) node.setAttribute("aria-pressed", isPressed);
  return node;
}

function coloured(text, syntax) {
  const parts = [];
  let end = 0;
  for (const match of syntax ? text.matchAll(syntax) : []) {
    const kind = Object.keys(match.groups).find((name) => match.groups[name]);
    parts.push(text.slice(end, match.index), element("span", kind, match[0]));
    end = match.index + match[0].length;
  }
  return [...parts, text.slice(end)];
}

function line(children, row, className = "") {
  const node = element("div", `line ${className}`, ...children);
  if (row !== NOWHERE) node.dataset.row = row;
  return node;
}

function fill(code, lines) {
  const holder = element("div", "lines");
  for (const each of lines) holder.append(each);
  code.replaceChildren(holder);
  return code;
}

function noteButton(note) {
  const text = element("span", "", element("b", note.kind, note.pass || note.kind), " ");
  if (note.kind === "declined") text.append("declined: ");
  text.append(...note.text.split("`").map((part, index) => (index % 2 ? element("code", "", part) : part)));
  const place = element("span", "place", note.row === NOWHERE ? "" : data.source[note.row][0]);
  const node = element("button", "", place, element("span", note.kind, MARKS[note.kind]), text);
  if (note.row !== NOWHERE) node.dataset.row = note.row;
  return node;
}

function showHeader() {
  const { steps, guard, host } = state.variant;
  const figure = ([what, count]) =>
    element("span", what.startsWith("spilled") && count ? "bad" : "", element("b", "", count.toLocaleString("en")), ` ${what}`);
  const step = ({ resources }, index) =>
    element("div", "step", ...(steps.length > 1 ? [element("b", "", `Step ${index + 1}`)] : []), ...resources.map(figure));
  find("#steps").replaceChildren(...steps.map(step));
  const summary = guard.length ? ["Runs when ", element("span", "", guard.join(" and "))] : ["Runs on any input"];
  find("#guard").replaceChildren(...summary);
  find("#facts").replaceChildren(...[...guard, ...host].map((fact) => element("div", "", fact)));
}

function showSource() {
  const { phases, notes, passes, weighed } = state.variant;
  const listings = [...phases.map(([, lines]) => lines), ...passes.map((pass) => pass.diff)];
  const used = new Set([...listings.flat().map(([, row]) => row), ...notes.map((note) => note.row)]);
  const weights = data.source.map(() => 0);
  for (const [, row] of new Map(phases).get(weighed)) if (row !== NOWHERE) weights[row]++;
  const heaviest = weights.reduce((a, b) => Math.max(a, b), 1);
  const lines = data.source.map(([number, text], row) => {
    if (!number) return line([text], NOWHERE, "file");
    const gutter = element("span", "gutter", number);
    gutter.style.setProperty("--share", `${(100 * weights[row]) / heaviest}%`);
    gutter.title = `${weights[row]} ${weighed} instructions`;
    const kind = Object.keys(MARKS).find((each) => notes.some((note) => note.row === row && note.kind === each));
    const mark = element("span", `mark ${kind ?? ""}`, MARKS[kind] ?? "");
    return line([gutter, mark, ...coloured(text, SYNTAX.source)], used.has(row) ? row : NOWHERE);
  });
  fill(find("#source .code"), lines);
  find("#source .count").textContent = `bars: share of the ${weighed}`;

  const order = Object.keys(MARKS);
  const sorted = [...notes].sort((a, b) => a.row - b.row || order.indexOf(a.kind) - order.indexOf(b.kind));
  const none = element("p", "empty", "No pass had anything to say.");
  find("#remarks .list").replaceChildren(...(notes.length ? sorted.map(noteButton) : [none]));
  find("#remarks .count").textContent = `${MARKS.remark} done  ${MARKS.declined} declined`;
}

function phasePane([name, lines]) {
  const syntax = lines.length <= MOST_LINES_COLOURED && SYNTAX[name];
  const code = fill(element("div", "code"), lines.map(([text, row]) => line(coloured(text, syntax), row)));
  const next = button([], () => showNextMatch(code));
  next.className = "count";
  const pane = element("section", "pane", element("h2", "", name, next), code);
  pane.dataset.phase = name;
  return pane;
}

function showPhases() {
  const panes = state.variant.phases.filter(([name]) => !state.hidden.has(name)).map(phasePane);
  const split = panes.length > 3 ? panes.length - 2 : panes.length;
  const shelves = [panes.slice(0, split), panes.slice(split)].filter((shelf) => shelf.length);
  find("#phases").replaceChildren(...shelves.map((shelf) => element("div", "shelf", ...shelf)));
}

function diffLines(diff) {
  const syntax = diff.length <= MOST_LINES_COLOURED && SYNTAX.IR;
  const classes = { "+": "added", "-": "removed" };
  const shown = ([text, row, sign]) => line([`${sign || " "} `, ...coloured(text, syntax)], row, classes[sign]);
  const isChanged = ([, , sign]) => sign;
  if (!diff.some(isChanged)) return diff.map(shown);
  const isNear = diff.map((_, at) => diff.slice(Math.max(0, at - DIFF_CONTEXT), at + DIFF_CONTEXT + 1).some(isChanged));
  const lines = [];
  for (let start = 0, end = 0; start < diff.length; start = end) {
    while (end < diff.length && isNear[end] === isNear[start]) end++;
    const run = diff.slice(start, end);
    if (isNear[start] || run.length <= DIFF_CONTEXT) {
      for (const each of run) lines.push(shown(each));
      continue;
    }
    const fold = line([`\u22ef ${run.length} unchanged lines`], NOWHERE, "fold");
    fold.onclick = () => {
      fold.replaceWith(...run.map(shown));
      light();
    };
    lines.push(fold);
  }
  return lines;
}

function showPasses() {
  const { passes, notes } = state.variant;
  const chosen = passes.find((pass) => pass.name === state.pass) ?? passes.slice(1).find((pass) => pass.diff.length) ?? passes[0];
  state.pass = chosen.name;
  const entry = (pass) => {
    const count = (sign) => pass.diff.filter((each) => each[2] === sign).length;
    const size = element("span", "");
    if (count("+")) size.append(element("span", "remark", `+${count("+")}`));
    if (count("-")) size.append(" ", element("span", "warning", `\u2212${count("-")}`));
    const node = button([pass.name, size], () => update({ pass: pass.name }), pass === chosen);
    node.classList.toggle("idle", !pass.diff.length);
    return node;
  };
  find("#pass-list .list").replaceChildren(...passes.map(entry));
  const outcome = chosen === passes[0] ? "the IR before any pass" : chosen.diff.length ? "" : "changed nothing";
  find("#diff h2").replaceChildren(chosen.name, element("span", "count", outcome));
  find("#diff .list").replaceChildren(...notes.filter((note) => note.pass === chosen.name).map(noteButton));
  fill(find("#diff .code"), diffLines(chosen.diff)).scrollTop = 0;
}

function scrollToLine(node) {
  const box = node.closest(".code, .list");
  box.scrollTop = node.offsetTop - box.clientHeight / 4;
}

function isInView(node) {
  const box = node.closest(".code, .list");
  return node.offsetTop >= box.scrollTop && node.offsetTop + node.offsetHeight <= box.scrollTop + box.clientHeight;
}

function showNextMatch(code) {
  const matches = findAll(".lit", code);
  scrollToLine(matches.find((node) => node.offsetTop + node.offsetHeight > code.scrollTop + code.clientHeight) ?? matches[0]);
}

function light() {
  for (const node of findAll(".lit")) node.classList.remove("lit");
  for (const node of findAll(`[data-row="${state.row}"]`)) node.classList.add("lit");
  for (const pane of findAll("[data-phase]")) {
    const [count, total] = [".lit", ".line"].map((selector) => pane.querySelectorAll(selector).length);
    const label = pane.querySelector(".count");
    label.textContent = state.row === NOWHERE ? `${total} lines` : `${count} of ${total} lines${count ? " \u2193" : ""}`;
    label.title = count ? "Scroll to the next of these lines" : "";
    label.disabled = !count;
  }
}

// The pane in which the line was chosen stays where it is.
function choose(row, origin) {
  state.row = row;
  light();
  for (const box of findAll(".code, .list")) {
    const first = box.querySelector(".lit");
    if (first && !box.contains(origin) && !isInView(first)) scrollToLine(first);
  }
  save();
}

function update(changes) {
  Object.assign(state, changes);
  if (changes.variant) {
    showHeader();
    showSource();
  }
  const view = (name) => button([name], () => update({ view: name }), name === state.view);
  find("#views").replaceChildren(view("Phases"), view("Passes"));
  const toggle = (name) => {
    if (!state.hidden.delete(name)) state.hidden.add(name);
    update({});
  };
  const toggles = state.variant.phases.map(([name]) => button([name], () => toggle(name), !state.hidden.has(name)));
  find("#toggles").replaceChildren(...toggles);
  find("#phases").hidden = find("#toggles").hidden = state.view !== "Phases";
  find("#passes").hidden = state.view !== "Passes";
  if (state.view === "Phases") showPhases();
  else showPasses();
  choose(state.row, null);
}

function start() {
  find("#kernel").textContent = data.kernel;
  find("#file").textContent = data.file;
  const menu = find("#variant");
  for (const { instance, title } of data.variants) {
    menu.append(element("option", "", `${instance.slice(data.kernel.length).slice(1, -1)}  \u00b7  ${title}`.replace(/^ +\S +/, "")));
  }
  menu.selectedIndex = data.variants.indexOf(state.variant);
  menu.onchange = () => update({ variant: data.variants[menu.selectedIndex] });

  find("main").addEventListener("click", ({ target }) => {
    const node = target.closest("[data-row]");
    if (node && getSelection().isCollapsed) choose(Number(node.dataset.row), node);
  });
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape") choose(NOWHERE, null);
    if (event.target === menu || !["ArrowUp", "ArrowDown"].includes(event.key)) return;
    event.preventDefault();
    const rows = findAll("#source [data-row]").map((node) => Number(node.dataset.row));
    const next = event.key === "ArrowDown" ? rows.find((row) => row > state.row) : rows.findLast((row) => row < state.row);
    choose(next ?? state.row, null);
  });

  update({ variant: state.variant });
  const first = find("#source [data-row]");
  if (first && state.row === NOWHERE) find("#source .code").scrollTop = first.offsetTop - 3 * first.offsetHeight;
}

start();
