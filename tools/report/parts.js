// What the views are built from.

const find = (selector) => document.querySelector(selector);
const findAll = (selector, root = document) => [...root.querySelectorAll(selector)];

const MOST_LINES_COLOURED = 5000;
const MARKS = { warning: "\u25b2", formulas: "\u25cf", remark: "\u25cf", declined: "\u25cb" };
const NUMBER = /(?<number>\b(?:0x[\da-f]+|\d[\d_]*(?:\.\d+)?(?:e[+-]?\d+)?)\b)/;
const tokens = (...patterns) => new RegExp([...patterns, NUMBER].map((each) => each.source).join("|"), "g");
const MLIR = tokens(/(?<value>%[\w.#]+)/, /(?<keyword>(?<=^\s*|= )[a-z_]+\.[\w.]+)/);
const SYNTAX = {
  source: tokens(
    /(?<comment>\/\/.*|#\[.*|^\s*\/?\*[ /].*|^\s*\/?\*$)/,
    /(?<keyword>\b(?:as|break|const|continue|else|fn|for|if|in|let|loop|match|mod|mut|pub|return|type|use|where|while)\b)/,
  ),
  IR: tokens(/(?<value>%[\w.]+)/, /(?<keyword>(?<=^|= )[a-z_]+)/),
  TTIR: MLIR,
  TTGIR: MLIR,
  PTX: tokens(/(?<value>%[\w.]+)/, /(?<keyword>(?<=^(?:@\S+ )?)[a-z][\w.:]+)/),
  LLIR: tokens(/(?<value>%[\w.]+)/, /(?<keyword>(?<=^|= )[a-z]+)/),
  ASM: tokens(/(?<value>%\w+)/, /(?<keyword>^[a-z][\w.]*)/),
  SASS: tokens(/(?<comment>^[\da-f]{4,}\b)/, /(?<value>\bU?[RP](?:\d+|Z|T)\b)/, /(?<keyword>(?<=^\w+ +(?:@\S+ )?)[A-Z][\w.]+)/),
};

// Strings become text nodes: nothing on this page is ever parsed as HTML. Arrays are opened, and false is left out.
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  return fill(node, children);
}

function fill(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat(Infinity)) if (child || child === 0) node.append(child);
  return node;
}

const titled = (node, title) => Object.assign(node, { title });
const cells = (tag, texts) => element("tr", "", texts.map((text) => element(tag, "", text)));
const grouped = (number) => number.toLocaleString("en");
const counted = (number, noun) => `${grouped(number)} ${noun}${Number(number) === 1 ? "" : "s"}`;
const listed = (items) => new Intl.ListFormat("en-GB").format(items.map(String));
const prose = (text) => text.split("`").map((part, index) => (index % 2 ? element("code", "", part) : part));
const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}.`;

// A true link, so that the keyboard and "copy link" work. Its address is made when it is about to be used.
function link(children, changes) {
  const node = element("a", "", children);
  node.onfocus = node.onpointerenter = () => node.setAttribute("href", addressWith(changes));
  node.onfocus();
  node.onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(changes, { origin: node });
  };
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

// A long line wraps, and goes on under its own indent.
function line(text, row, syntax, className = "") {
  const [, indent, rest] = text.match(/^(\s*)(.*)$/s);
  const node = element("div", `line ${className}`, indent, coloured(rest, syntax), !text && element("br"));
  node.style.setProperty("--indent", `${indent.replaceAll("\t", "    ").length + 2}ch`);
  if (row !== NOWHERE) node.dataset.row = row;
  return node;
}

function isInView(node) {
  const [box, own] = [node.closest(".code, .list"), node].map((each) => each.getBoundingClientRect());
  return own.top >= box.top && own.bottom <= box.bottom;
}

function scrollToLine(node) {
  const box = node.closest(".code, .list");
  box.scrollTop += node.getBoundingClientRect().top - box.getBoundingClientRect().top - box.clientHeight / 3;
}

function noteLink(note) {
  const label = element("b", note.kind, note.pass || note.kind);
  const said = note.kind === "formulas" ? ["it computes", element("pre", "", note.text)] : prose(note.text);
  const text = element("span", "", label, note.kind === "declined" ? " declined: " : " ", said);
  const place = element("span", "place", data.source[note.row]?.[0]);
  const node = link([place, element("span", note.kind, MARKS[note.kind]), text], { line: lineNames[note.row] });
  if (note.row !== NOWHERE) node.dataset.row = note.row;
  return node;
}

const formulaBlocks = ({ notes }) => notes.filter((note) => note.kind === "formulas").map((note) => element("pre", "", note.text));

function gridAt(step, outcome) {
  if (!outcome.grid) return "";
  return step.grid.map((size) => valueOf(size, outcome.leaves) ?? "undefined").join(" \u00d7 ");
}

// What a step takes from the hardware.
function resourceFigures(step, tag) {
  const { registers, spilled, shared, programs, percent, limits, workspace, isInOrder } = step.resources;
  const figure = (number, label, title, isBad) =>
    titled(element(tag, isBad ? "warning" : "", element("b", "", grouped(number)), ` ${label}`), title);
  if (workspace !== undefined) {
    return [
      figure(workspace, "bytes of workspace", "Memory that each thread has for its tiles"),
      element(tag, "", isInOrder ? "runs in order, on one thread" : "runs on any number of threads"),
    ];
  }
  const room = `${counted(programs, "program")} per SM, limited by ${listed(limits)}`;
  return [
    figure(step.warps, step.warps === 1 ? "warp" : "warps", "For each program"),
    figure(step.stages, step.stages === 1 ? "stage" : "stages", "Of a loop's software pipeline"),
    figure(registers, "registers", "For each thread"),
    figure(spilled, "bytes spilled", "Registers that did not fit, and went to memory", spilled),
    figure(shared, "bytes shared", "Shared memory for each program"),
    figure(`${percent}%`, `occupancy: ${room}`, "The most warps that can be resident, over the most that an SM holds", !programs),
  ];
}

const stepName = (step, place, steps) => [
  steps.length > 1 ? `Step ${place + 1} writes ` : "Writes ",
  prose(listed(step.writes.map((name) => `\`${name}\``)) || "nothing"),
];
