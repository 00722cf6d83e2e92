// From what the reader entered to the variant that a package would run, as `teenyc.explain` finds it.

class BadField extends Error {
  constructor(key, message) {
    super(message);
    this.key = key;
  }
}

const MOST_ELEMENTS = 2n ** 40n;

// Each field by its key in the address, with the expression that stands for it while it is blank.
function fieldsOf(form) {
  const fields = new Map();
  const add = (key, blank, least, most) => fields.set(key, { blank, least: BigInt(least), most: BigInt(most) });
  for (const each of form.integers) add(`arg.${each.name}`, each.default, each.least, each.most);
  form.axes.forEach((axis, number) => add(`grid.${"xyz"[number]}`, axis.default, 0, axis.most));
  for (const { name, reach } of form.pointers) {
    add(`offset.${name}`, "0", 0, MOST_ELEMENTS);
    add(`length.${name}`, ["min", ["max", reach, "1"], "2147483647"], 0, MOST_ELEMENTS);
  }
  add("sms", form.sms, 1, 4095);
  return fields;
}

// `entered` maps a field's key to its text. Fields may refer to one another, so each is worked out on demand.
function launchOf(form, entered) {
  const fields = fieldsOf(form);
  const values = new Map();
  const pointer = (name) => form.pointers.find((each) => each.name === name);

  function field(key) {
    if (values.get(key) === null) throw new BadInput("it depends on itself");
    if (values.has(key)) return values.get(key);
    const { blank, least, most } = fields.get(key);
    const text = entered.get(key)?.trim();
    values.set(key, null);
    try {
      const isGuess = !text && key.startsWith("length.");
      const value = isGuess ? (valueOf(blank, leaves) ?? 1n) : evaluate(text ? parseExpr(text) : blank, leaves);
      if (value < least || value > most) throw new BadInput(`${value} is not from ${least} to ${most}`);
      values.set(key, value);
      return value;
    } catch (failure) {
      values.delete(key);
      throw failure instanceof BadInput || failure instanceof Undefined ? new BadField(key, failure.message) : failure;
    }
  }

  function leaves(head, name) {
    if (head === "grid") return field(`grid.${"xyz"[name]}`);
    if (head === "device") return field("sms");
    const presence = head !== "arg" && pointer(name).presence;
    if (head === "before" || (presence && !field(`arg.${presence}`))) return 0n;
    if (head === "extent") return field(`length.${name}`);
    if (head === "address") {
      const buffer = pointer(entered.get(`buffer.${name}`)) ?? pointer(name);
      return BigInt(buffer.base) + field(`offset.${name}`) * BigInt(pointer(name).bytes);
    }
    if (Object.hasOwn(form.consts, name)) return BigInt(form.consts[name]);
    if (!fields.has(`arg.${name}`)) throw new BadInput(`there is no integer argument or const \`${name}\``);
    return field(`arg.${name}`);
  }

  const errors = new Map();
  for (const key of fields.keys()) {
    try {
      field(key);
    } catch (failure) {
      if (!(failure instanceof BadField)) throw failure;
      errors.set(failure.key, failure.message);
    }
  }
  return { leaves, values, errors };
}

const describeMissed = (fact, leaves) =>
  fact.missed.replace("{value}", valueOf(fact.value, leaves)).replace("{leaves}", () => showLeaves(fact.test, leaves));

// It has `chosen`, the variant's place in the ladder, or else a `refusal`.
function outcomeOf({ form, variants }, entered) {
  const launch = launchOf(form, entered);
  const { leaves } = launch;
  if (launch.errors.size) return { ...launch, refusal: "Correct the marked field to see which variant runs." };
  const grid = [0, 1, 2].map((axis) => leaves("grid", axis));
  if (grid.includes(0n)) return { ...launch, grid, refusal: "The grid is empty, so nothing would run." };
  const broken = form.requirements.find(({ test }) => !holds(test, leaves));
  if (broken) {
    return { ...launch, grid, refusal: `This launch is refused: ${broken.message} (${showLeaves(broken.test, leaves)}).` };
  }
  const failed = variants.map(({ guard }) => guard.filter((fact) => !holds(form.facts[fact].test, leaves)));
  const chosen = failed.findIndex((facts) => !facts.length);
  if (chosen < 0) return { ...launch, grid, failed, refusal: "No variant takes this launch." };
  const wantedBy = new Map();
  // A variant for other optional arguments does other work, and is no better.
  const isForThese = (rival) => !failed[rival].some((fact) => form.facts[fact].isAboutPresence);
  for (const rival of variants[chosen].rivals.filter(isForThese)) {
    for (const fact of new Set(failed[rival])) wantedBy.set(fact, [...(wantedBy.get(fact) ?? []), rival + 1]);
  }
  const missed = [...wantedBy].map(([fact, numbers]) => ({ text: describeMissed(form.facts[fact], leaves), numbers }));
  return { ...launch, grid, failed, chosen, missed };
}
