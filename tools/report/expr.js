// The integer expressions of ir/expr.py. Numbers are BigInt here, and strings in the page's data.

class Undefined extends Error {}
class BadInput extends Error {}

const LEAVES = new Set(["arg", "address", "extent", "before", "grid", "device"]);
const leafKey = (head, name) => `${head}:${name}`;

function ceilingDivision(a, b) {
  const quotient = a / b;
  return a % b !== 0n && a < 0n === b < 0n ? quotient + 1n : quotient;
}

const STRICT_OPERATORS = {
  "+": (a, b) => a + b,
  "-": (a, b) => a - b,
  "*": (a, b) => a * b,
  "/": (a, b) => a / b,
  "%": (a, b) => a % b,
  cdiv: ceilingDivision,
  min: (...all) => all.reduce((a, b) => (b < a ? b : a)),
  max: (...all) => all.reduce((a, b) => (b > a ? b : a)),
  "==": (a, b) => a === b,
  "!=": (a, b) => a !== b,
  "<": (a, b) => a < b,
  "<=": (a, b) => a <= b,
  not: (a) => a === 0n,
  abs: (a) => (a < 0n ? -a : a),
  disjoint: (aStart, aEnd, bStart, bEnd) => aEnd <= bStart || bEnd <= aStart,
  i32: (a) => BigInt.asIntN(32, a),
};

// `leaves` is a function from a leaf's head and name to its value.
function evaluate(expr, leaves) {
  if (typeof expr === "string") return BigInt(expr);
  const [head, ...operands] = expr;
  const value = (operand) => evaluate(operand, leaves);
  let result;
  if (LEAVES.has(head)) result = leaves(head, operands[0]);
  else if (head === "and") result = operands.every(value);
  else if (head === "or") result = operands.some(value);
  else if (head === "if") result = value(operands[value(operands[0]) ? 1 : 2]);
  else {
    const values = operands.map(value);
    if (["/", "%", "cdiv"].includes(head) && values[1] === 0n) throw new Undefined("it divides by zero");
    result = STRICT_OPERATORS[head](...values);
  }
  result = BigInt(result);
  if (BigInt.asIntN(64, result) !== result) throw new Undefined("it overflows");
  return result;
}

// Null where the expression is undefined.
function valueOf(expr, leaves) {
  try {
    return evaluate(expr, leaves);
  } catch (failure) {
    if (failure instanceof Undefined) return null;
    throw failure;
  }
}

const holds = (condition, leaves) => Boolean(valueOf(condition, leaves));

function leavesOf(expr) {
  if (typeof expr === "string") return [];
  return LEAVES.has(expr[0]) ? [expr] : expr.slice(1).flatMap(leavesOf);
}

function showLeaves(expr, leaves) {
  const shown = leavesOf(expr).map(([head, name]) => {
    const value = leaves(head, name);
    if (head === "before" && !value) return "";
    const label = head === "grid" ? `grid.${"xyz"[name]}` : ["arg", "device"].includes(head) ? name : `${head}(${name})`;
    return `${label} = ${head === "address" ? `0x${value.toString(16)}` : value}`;
  });
  return [...new Set(shown)].filter(Boolean).join(", ");
}

// What a reader types, such as `cdiv(M, 64) * 2`. Each name becomes an `arg` leaf.
function parseExpr(text) {
  const tokens = text.match(/\d[\w]*|[\p{ID_Start}_][\p{ID_Continue}.]*|\S/gu) ?? [];
  const expect = (wanted) => {
    if (tokens.shift() !== wanted) throw new BadInput(`expected \`${wanted}\``);
  };
  const chain = (signs, part) => {
    let left = part();
    while (signs.includes(tokens[0])) left = [tokens.shift(), left, part()];
    return left;
  };
  const sum = () => chain(["+", "-"], () => chain(["*", "/", "%"], factor));
  const closed = (inner) => (expect(")"), inner);

  function factor() {
    const token = tokens.shift() ?? "";
    if (token === "-") return ["-", "0", factor()];
    if (token === "(") return closed(sum());
    if (/^(\d[\d_]*|0x[\da-f]+)$/i.test(token)) return token.replaceAll("_", "");
    if (["true", "false"].includes(token)) return token === "true" ? "1" : "0";
    if (!/^[\p{ID_Start}_]/u.test(token)) throw new BadInput("expected a whole number or a name");
    if (tokens[0] !== "(") return ["arg", token];
    if (!["cdiv", "min", "max"].includes(token)) throw new BadInput("the functions are `cdiv`, `min` and `max`");
    expect("(");
    const first = sum();
    expect(",");
    return closed([token, first, sum()]);
  }

  const expr = sum();
  if (tokens.length) throw new BadInput(`unexpected \`${tokens[0]}\``);
  return expr;
}
