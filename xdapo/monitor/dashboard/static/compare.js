// Compares two evaluations: the problems learnt and lost, and one problem's responses side by side.

const MEASURES = {
  accuracy: {
    title: "Accuracy",
    names: { down: "lost", up: "learnt", same: "unchanged", once: "judged only once" },
    level: percent,
    change: (value) => `${signed(100 * value, (points) => points.toFixed(2))} points`,
    result: ({ sum, judged }) => (judged > 1 ? `${sum} of ${judged}` : sum ? "right" : "wrong"),
    rank: (entry) => ((entry.correct ?? entry.reward) == null ? null : Number(entry.correct === true)),
  },
  reward: {
    title: "Mean reward",
    names: { down: "worse", up: "better", same: "unchanged", once: "judged only once" },
    level: amount,
    change: (value) => signed(value, amount),
    result: ({ mean }) => amount(mean),
    rank: (entry) => entry.reward,
  },
};
const CHANGE_STYLES = { down: "lost", up: "learnt", same: "quiet", once: "quiet" };
const comparison = { ends: [], measure: null, problems: [] }; // the one on the page

const sumOf = (values) => values.reduce((sum, value) => sum + value, 0);

function evaluationsOf(runs) {
  return runs.flatMap((run) => {
    const steps = (saved ? loadGrid(run)?.steps : loadFiles(run)?.eval) ?? [];
    return steps.map((step) => ({
      run,
      step,
      key: runs.length > 1 ? `${run.name}/${step}` : String(step),
      title: runs.length > 1 ? `${run.name}, step ${step}` : `step ${step}`,
    }));
  });
}

// Returns a grid that has the evaluation's column.
function loadColumn(slot, { run, step }) {
  return saved ? loadGrid(run) : load(slot, `grid/${fileOf(run, "eval", step)}`, run.stamp);
}

// Returns the result of each problem that has a verdict, by id.
function resultsOf(problems, column) {
  const result = ({ problem, sums, judged }) => ({ problem, sum: sums[column], judged: judged[column], mean: sums[column] / judged[column] });
  return new Map(problems.filter((each) => each.judged[column]).map((each) => [each.id, result(each)]));
}

// Returns each problem's change, and each kind's part in the change of the mean over problems.
// What the problems with two verdicts leave unexplained is due to those with one.
function compare(before, after) {
  const problems = [...new Set([...before.keys(), ...after.keys()])].map((id) => {
    const results = [before.get(id), after.get(id)];
    const rise = results.every(Boolean) ? results[1].mean - results[0].mean : null;
    const kind = rise == null ? "once" : Math.abs(rise) < 1e-9 ? "same" : rise > 0 ? "up" : "down";
    return { id, problem: results.find(Boolean).problem, results, rise, kind };
  });
  const order = Object.keys(CHANGE_STYLES);
  problems.sort((a, b) => order.indexOf(a.kind) - order.indexOf(b.kind) || Math.abs(b.rise) - Math.abs(a.rise));
  const levels = [before, after].map((results) => sumOf([...results.values()].map(({ mean }) => mean)) / results.size);
  const [down, up] = ["down", "up"].map((kind) => sumOf(problems.filter((p) => p.kind === kind).map((p) => p.rise)) / problems.length);
  return { problems, levels, parts: { down, up, once: levels[1] - levels[0] - down - up } };
}

function whyNoComparison(sets) {
  if (sets.includes(null)) return "One of these evaluations does not have this set.";
  if (sets[0].measure !== sets[1].measure) return "One of these evaluations has rewards alone, and the other has verdicts.";
  const isWhole = sets.every(({ problems, counts }) => problems.length === totalOf(counts));
  return isWhole ? null : "This file holds only some of the problems. `xdapo dashboard` compares them all.";
}

function drawChanges(grids, set) {
  const { ends } = comparison;
  const showOnly = (text) => {
    comparison.problems = [];
    fill($("change"), text);
    fill($("changes"));
    $("changed").hidden = true;
  };
  if (!ends.length) return showOnly("This needs two evaluations.");
  if (grids.includes(undefined)) return showOnly("Loading…");
  const sets = grids.map((grid) => setIn(grid, set));
  if (whyNoComparison(sets)) return showOnly(whyNoComparison(sets));
  const results = sets.map(({ problems }, n) => resultsOf(problems, grids[n].steps.indexOf(ends[n].step)));
  if (results.some(({ size }) => !size)) return showOnly("One of these evaluations has no verdict on this set.");

  const measure = MEASURES[sets[0].measure], { problems, levels, parts } = compare(...results);
  Object.assign(comparison, { measure, problems });
  const hasSiblings = problems.some((problem) => problem.results.some((result) => result?.judged > 1));
  fill($("change"),
    `${measure.title} went from ${measure.level(levels[0])} to ${measure.level(levels[1])} on ${problems.length} problems: `,
    make("b", {}, measure.change(levels[1] - levels[0])),
    hasSiblings && quiet("Each problem counts by the change in the mean of its responses."));
  fill($("changes"), Object.entries(measure.names).map(([kind, name]) => {
    const count = problems.filter((problem) => problem.kind === kind).length;
    const onclick = () => choose({ change: view.change === kind ? "" : kind, ...NO_PAIR });
    const part = count > 0 && kind in parts && make("span", { className: CHANGE_STYLES[kind] }, ` ${measure.change(parts[kind])}`);
    return (count > 0 || kind !== "once") && toggle(kind, view.change === kind, onclick, `${count} ${name}`, part);
  }));

  const row = (problem) => choosableRow(problem.id, problem.id === view.pair, () => openPair(problem.id),
    make("td", { className: "text" }, problem.problem),
    problem.results.map((result) => make("td", {}, result ? measure.result(result) : "–")),
    make("td", { className: CHANGE_STYLES[problem.kind] }, measure.names[problem.kind]));
  $("changed").hidden = false;
  fillTable($("changed"), {
    subject: [ends.map(({ key }) => key), set, view.change].join(),
    headings: ["Problem", ...ends.map(({ title }) => title), ""],
    items: problems.filter(({ kind }) => (view.change ? kind === view.change : kind !== "same")),
    row,
    empty: view.change ? "No such problem." : "No problem has changed.",
    isInUse: ({ id }) => id === view.pair || id === focusedKey($("changed")),
  });
}

// A new evaluation must not take the comparison away from its reader.
const pinnedEnds = () => ({ from: comparison.ends[0].key, to: comparison.ends[1].key });

function openPair(id) {
  choose({ ...pinnedEnds(), ...NO_PAIR, pair: id });
  $("pair").scrollIntoView({ block: "nearest" });
}

// Loads one side's responses. It opens one that shows the change: a wrong one before a problem is learnt.
function loadSide(side, { run, step }, problem, set, wantsBest) {
  const file = fileOf(run, "eval", step), { rank } = comparison.measure;
  const listing = load(`${side} list`, `samples/${file}?${new URLSearchParams({ problem: problem.id })}`, run.stamp);
  const entries = listing?.rows.filter((entry) => String(entry.problem_id) === problem.id && entry.set === set) ?? [];
  const ranked = entries.filter((entry) => rank(entry) != null).sort((a, b) => (wantsBest ? rank(b) - rank(a) : rank(a) - rank(b)));
  const entry = entries.find(({ offset }) => String(offset) === view[side]) ?? ranked[0] ?? entries[0];
  const sample = entry ? loadSample(side, file, listing, entry) : listing === undefined ? undefined : null;
  return { side, entries, entry, sample };
}

function drawSide({ side, entries, entry, sample }, title) {
  const sibling = (each, n) =>
    toggle(each.offset, each === entry, () => choose({ [side]: each.offset }), make("span", { className: verdictsOf(each)[0], title: verdictsOf(each).join(", ") }, n + 1));
  const absent = !saved && sample === null && !entry ? quiet("This evaluation does not have the problem.") : whyNoSample(sample);
  fill($(side),
    make("div", { className: "title" }, make("h2", {}, title), entries.length > 1 && make("span", { className: "buttons" }, entries.map(sibling))),
    sample ? [sampleFacts(sample), responseOf(sample, "")] : absent);
}

function drawPair(set) {
  const { ends, problems } = comparison, problem = problems.find(({ id }) => id === view.pair);
  $("pair").hidden = !problem;
  if (!problem) return;
  const hasFallen = problem.kind === "down";
  const sides = [loadSide("before", ends[0], problem, set, hasFallen), loadSide("after", ends[1], problem, set, !hasFallen)];
  if (!hasChanged("pair", problem, ...sides.flatMap(({ entry, sample }) => [entry, sample]))) return;
  const whole = sides.find(({ sample }) => sample?.problem)?.sample;
  fill($("pair-problem"), problemOf(whole ?? problem, ""));
  sides.forEach((side, n) => drawSide(side, ends[n].title));
}

function drawComparison({ runs, run, set }) {
  const all = evaluationsOf(runs), own = all.filter((each) => each.run === run);
  const options = all.map(({ key, title }) => [key, title]), defaults = own.length > 1 ? own : all;
  const newest = defaults.at(-1);
  const keys = [offer($("from"), options, view.from, defaults[0]?.key), offer($("to"), [["", `newest: ${newest?.title}`], ...options], view.to) || newest?.key];
  comparison.ends = all.length > 1 ? keys.map((key) => all.find((each) => each.key === key)) : [];
  $("from").parentNode.hidden = $("to").parentNode.hidden = all.length < 2;
  const grids = comparison.ends.map((end, n) => loadColumn(`column ${n}`, end));
  if (hasChanged("comparison", ...keys, ...grids, set, view.change, view.pair)) drawChanges(grids, set);
  drawPair(set);
}

$("from").onchange = $("to").onchange = () => choose({ from: $("from").value, to: $("to").value, ...NO_PAIR });
for (const box of [$("changes"), $("changed")]) box.addEventListener("focusin", () => choose(pinnedEnds()));
