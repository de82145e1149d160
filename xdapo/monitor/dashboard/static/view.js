// The view: all that the reader has chosen. It is kept in the address, so a reload or a link
// brings it back. An empty choice means the default, such as the newest step.

const NO_PAIR = { pair: "", before: "", after: "" };
const NO_SAMPLE = { problem: "", response: "" };
const CHOICES = [
  "run", "set", "axis", "seeds", "figure", "settings", "label",
  "from", "to", "change", ...Object.keys(NO_PAIR),
  "kind", "step", "sets", "verdict", "fate", "search", ...Object.keys(NO_SAMPLE),
];
const view = Object.fromEntries(CHOICES.map((name) => [name, new URLSearchParams(location.search).get(name) ?? ""]));
const lastInputs = new Map();

function remember(changes) {
  for (const [name, value] of Object.entries(changes)) view[name] = String(value);
  const address = new URL(location);
  address.search = new URLSearchParams(Object.entries(view).filter(([, value]) => value));
  history.replaceState(history.state, "", address);
}

function choose(changes) {
  remember(changes);
  draw();
}

// Returns whether a part of the page has other inputs than when it last asked.
function hasChanged(part, ...inputs) {
  const last = lastInputs.get(part);
  lastInputs.set(part, inputs);
  return last?.length !== inputs.length || inputs.some((input, n) => input !== last[n]);
}

// The browser cannot restore the reader's place itself, since the page grows as its data comes.
const place = { top: history.state?.top, isRestored: false };
history.scrollRestoration = "manual";
addEventListener("scrollend", () => place.isRestored && history.replaceState({ top: scrollY }, ""));
for (const event of ["wheel", "touchstart", "keydown", "pointerdown"]) addEventListener(event, () => (place.isRestored = true));

function restorePlace() {
  if (place.isRestored || isLoading()) return;
  place.isRestored = true;
  if (place.top != null) scrollTo(0, place.top);
  else if (location.hash) $(location.hash.slice(1))?.scrollIntoView();
}
