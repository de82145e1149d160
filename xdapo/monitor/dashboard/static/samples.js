// The samples of one step: their list with its filters and search, and the one that is open.

const TYPING_MS = 100; // a search waits this long for the next key
const listed = { file: null, step: null, listing: null }; // what the list shows

const loadFiles = (run) => load(`files ${run.index}`, `files/${run.index}`, run.stamp);
const searchable = (text) => text.toLowerCase().replaceAll("\n", " "); // as in search.py

function openProblem(id, step) {
  $("search").value = "";
  choose({ kind: "eval", step, problem: id, response: "first", sets: "", verdict: "", fate: "", search: "" });
  $("samples").scrollIntoView();
}

// Returns the chosen step. Without a choice it is the newest, whichever that becomes.
function offerSteps(run, kind, steps) {
  const isUnfinished = (step) => kind === "step" && step > run.step;
  // A finished run may have saved what it had begun of a step that never came.
  const newest = steps.findLast((step) => run.state !== "finished" || step !== run.step + 1) ?? steps.at(-1);
  const all = /^\d+$/.test(view.step) ? [...new Set([...steps, Number(view.step)])] : [...steps];
  const label = (step) => (isUnfinished(step) ? `${step} (unfinished)` : step);
  const options = all.sort((a, b) => b - a).map((step) => [step, label(step)]);
  const chosen = offer($("step"), [["", newest == null ? "newest" : `newest: ${label(newest)}`], ...options], view.step);
  const step = chosen ? Number(chosen) : newest;
  $("unfinished").hidden = !isUnfinished(step);
  fill($("unfinished"), isUnfinished(step) && `Step ${step} is unfinished: these are the samples that it has saved so far.`);
  return step;
}

// Returns the offsets of the samples that hold the text, or undefined while the server looks.
function loadMatches(file, listing, text) {
  if (!saved) return load("search", `search/${file}?${new URLSearchParams({ text, stamp: listing.stamp })}`);
  const holdsText = ({ offset }) => {
    const { problem, turns, stretches } = saved[`sample/${file}/${offset}`];
    const response = turns?.map((turn) => turn.text) ?? [stretches.map((part) => part.text).join("")];
    return [String(problem ?? ""), ...response].some((each) => searchable(each).includes(searchable(text)));
  };
  if (hasChanged("saved search", file, text)) listed.matches = listing.rows.filter(holdsText).map(({ offset }) => offset);
  return listed.matches;
}

// A resume writes a step's file again. The open response may then be elsewhere in it, or gone.
function followOpenResponse(file, listing) {
  const isRewritten = file === listed.file && listing && listed.listing && listing.stamp !== listed.listing.stamp;
  const old = isRewritten && listed.listing.rows.find(({ offset }) => String(offset) === view.response);
  if (!old) return;
  const alike = listing.rows.filter((entry) => ["problem_id", "group", "tokens", "response"].every((key) => entry[key] === old[key]));
  remember({ response: (alike.find(({ offset }) => offset === old.offset) ?? alike[0])?.offset ?? "" });
}

function sampleRow(entry, isOpen) {
  const verdicts = verdictsOf(entry);
  const open = () => {
    choose({ step: listed.step, response: entry.offset });
    $("sample").scrollIntoView({ block: "nearest" });
  };
  return choosableRow(`${listed.file} ${entry.offset}`, isOpen, open,
    make("td", { className: "text" }, make("div", { className: "quiet" }, entry.problem), make("div", { className: "start" }, entry.response || "(empty)")),
    make("td", { className: "short wide-only" }, entry.answer),
    make("td", {}, verdicts.map((name, n) => make("div", { className: n ? "quiet" : name }, name))),
    make("td", {}, amount(entry.reward)),
    make("td", { className: "wide-only" }, entry.tokens),
    entry.fate !== "evaluated" && make("td", { className: "wide-only" }, entry.fate));
}

function drawList(kind, set, matches) {
  const { file, listing } = listed, box = $("list");
  const rows = listing?.rows.filter((entry) => !set || entry.set === set) ?? [];
  const found = matches && new Set(matches), fate = kind === "step" && $("fate").value, verdict = $("verdict").value;
  const chosen = rows.filter((entry) =>
    (!verdict || VERDICTS[verdict](entry)) &&
    (!fate || entry.fate === fate) &&
    (!found || found.has(entry.offset)) &&
    (!view.problem || String(entry.problem_id) === view.problem));
  chosen.sort((a, b) => (b.fate === "trained") - (a.fate === "trained"));
  listed.open = view.response === "first" ? chosen[0] : chosen.find(({ offset }) => String(offset) === view.response);

  const total = (set ? listing?.totals?.[set] : listing?.total) ?? rows.length;
  const isExcerpt = saved && file && (!listing || rows.length < total);
  fill($("count"), listing && `${chosen.length} of ${rows.length}`, listing && isExcerpt && `, from ${total} in the run folder`);
  const wideOnly = (title) => make("th", { className: "wide-only" }, title);
  const isWaiting = file && listing === undefined;
  fillTable(box, {
    subject: [file, set, verdict, fate, view.search, view.problem].join(),
    headings: ["Problem and response", wideOnly("Answer"), "Verdict", "Reward", wideOnly("Tokens"), ...(kind === "step" ? [wideOnly("Fate")] : [])],
    items: chosen,
    row: (entry) => sampleRow(entry, entry === listed.open),
    empty: isWaiting ? "Loading…" : isExcerpt ? `None here. ${ONLY_ON_SERVER}` : rows.length ? "No sample matches." : "No samples are saved here yet.",
    isInUse: (entry) => entry === listed.open || `${file} ${entry.offset}` === focusedKey(box),
  });
}

function drawOpenSample() {
  const { file, listing, open } = listed, box = $("sample");
  const sample = open && loadSample("sample", file, listing, open);
  if (!hasChanged("sample", Boolean(open), sample, view.search)) return;
  if (!sample) return fill(box, open ? whyNoSample(sample) : quiet("Choose a response to read it."));
  fill(box, sampleFacts(sample), problemOf(sample, view.search), make("div", { id: "response" }, responseOf(sample, view.search)));
  box.scrollTop = 0;
  const mark = box.querySelector("mark");
  if (mark) box.scrollTop = mark.getBoundingClientRect().top - box.getBoundingClientRect().top - box.clientHeight / 2;
}

function drawSamples({ run, set: chosenSet, sets }) {
  const kind = offer($("kind"), [["step", "training"], ["eval", "evaluation"]], view.kind);
  const anyOr = (names) => [["", "any"], ...names.map((name) => [name, name])];
  offer($("verdict"), anyOr(Object.keys(VERDICTS)), view.verdict);
  offer($("fate"), anyOr(FATES.filter((fate) => fate !== "pending")), view.fate);
  $("fate").parentNode.hidden = kind === "eval";
  const set = kind === "eval" && view.sets !== "all" ? chosenSet : "";
  const step = offerSteps(run, kind, loadFiles(run)?.[kind] ?? []);
  const file = step == null ? null : fileOf(run, kind, step);
  const listing = file && load("list", `samples/${file}`, run.stamp);
  $("one-problem").hidden = !view.problem;
  $("one-set").hidden = !set || (sets.length < 2 && !listing?.rows.some((entry) => entry.set !== set));
  fill($("one-set"), `${set} only ✕`);

  const matches = listing && view.search.trim() ? loadMatches(file, listing, view.search) : null;
  if (matches === undefined && file === listed.file && listed.listing) {
    // The last list stays until the answer comes, which spares a flicker at each key.
    lastInputs.delete("list");
    return fill($("count"), "searching…");
  }
  const ready = matches === undefined ? undefined : listing;
  followOpenResponse(file, ready);
  Object.assign(listed, { file, step, listing: ready });
  if (hasChanged("list", file, ready, matches, set, view.verdict, view.fate, view.problem, view.response)) drawList(kind, set, matches);
  drawOpenSample();
}

// A new step must not take the list away from its reader.
const pinnedStep = () => ({ step: listed.step ?? "" });

$("kind").onchange = () => choose({ kind: $("kind").value, step: "", ...NO_SAMPLE });
$("step").onchange = () => choose({ step: $("step").value, response: "" });
$("verdict").onchange = () => choose({ verdict: $("verdict").value });
$("fate").onchange = () => choose({ fate: $("fate").value });
$("one-problem").onclick = () => choose({ problem: "", response: listed.open?.offset ?? "" });
$("one-set").onclick = () => choose({ sets: "all" });
$("list").addEventListener("focusin", () => choose(pinnedStep()));
$("search").value = view.search;
$("search").oninput = () => {
  clearTimeout(listed.typing);
  listed.typing = setTimeout(() => choose({ search: $("search").value, ...pinnedStep() }), TYPING_MS);
};
