// The address's fragment is the page's only state. Every control changes it, and the page is drawn from it.

const data = JSON.parse(document.getElementById("data").textContent);
const NOWHERE = -1;
const VIEWS = ["Code", "Launch", "Passes"];
const FIELD = /^(sms$|(arg|grid|offset|length|buffer)\.)/;

// A line of the kernel's own file goes by its number, and one of a module's as `file:number`.
const lineNames = [];
for (let row = 0, file = ""; row < data.source.length; row++) {
  const [number, text] = data.source[row];
  if (!number && row) file = `${text}:`;
  lineNames.push(number ? `${file}${number}` : undefined);
}

const addressFields = () => new URLSearchParams(location.hash.slice(1));

// Whatever the address gets wrong has its default.
function readState() {
  const fields = addressFields();
  const ladder = data.ladders[fields.get("instance") - 1] ?? data.ladders[0];
  const entered = new Map([...fields].filter(([key]) => FIELD.test(key)));
  const outcome = outcomeOf(ladder, entered);
  const variant = ladder.variants[fields.get("variant") - 1] ?? ladder.variants[outcome.chosen ?? 0];
  const phases = variant.phases.map(([name]) => name);
  const listed = phases.filter((name) => fields.get("show")?.split("-").includes(name));
  return {
    ladder,
    entered,
    outcome,
    variant,
    view: VIEWS.find((name) => name === fields.get("view")) ?? VIEWS[0],
    pass: variant.passes.find(({ name }) => name === fields.get("pass")),
    row: lineNames.indexOf(fields.get("line")),
    shown: listed.length ? listed : [phases[0], phases.at(-1)],
  };
}

// A field that is given as null or empty leaves the address.
function addressWith(changes) {
  const fields = addressFields();
  for (const [key, value] of Object.entries(changes)) {
    if (value) fields.set(key, value);
    else fields.delete(key);
  }
  return `#${fields}`;
}

let lastGesture;

// Steps of one `gesture`, such as the letters of a number, make one entry in the browser's history.
// The pane that holds `origin` stays where it is.
function go(changes, { gesture, origin } = {}) {
  const address = addressWith(changes);
  if (address !== (location.hash || "#")) {
    history[gesture && gesture === lastGesture ? "replaceState" : "pushState"](null, "", address);
    lastGesture = gesture;
  }
  draw(origin);
}
