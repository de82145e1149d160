// The grid of evaluation problems by step. A cell opens its responses among the samples.

const loadGrid = (run) => load("grid", `grid/${run.index}`, run.stamp);
const setIn = (grid, name) => (grid && Object.hasOwn(grid.sets, name) ? grid.sets[name] : null);
const totalOf = (counts) => Object.values(counts).reduce((sum, count) => sum + count, 0);

function gridRow(problem, steps) {
  const cell = (score, n) => make("td", { className: "cell" }, make("button", {
    key: `${problem.id} ${steps[n]}`,
    title: `step ${steps[n]}: ${score == null ? "no verdict" : `${percent(score)} right`}`,
    style: `background: color-mix(in srgb, var(--c0) ${100 * (score ?? 0)}%, var(--${score == null ? "page" : "rule"}))`,
    onclick: () => openProblem(problem.id, steps[n]),
  }));
  return make("tr", {}, make("td", { className: "text" }, problem.problem), problem.scores.map(cell), make("td", { className: problem.kind }, problem.kind));
}

function drawGrid({ run, set }) {
  const grid = loadGrid(run), box = $("grid");
  if (!hasChanged("grid", grid, set, view.label)) return;
  const { counts = {}, problems = [] } = setIn(grid, set) ?? {}, steps = grid?.steps ?? [];
  const hasScores = problems.some((problem) => problem.scores.some((score) => score != null));
  const label = hasScores && Object.hasOwn(counts, view.label) ? view.label : "";
  const button = ([kind, count]) => toggle(kind, kind === label, () => choose({ label: kind === label ? "" : kind }), `${count} ${kind}`);
  fill($("kinds"),
    hasScores && Object.entries(counts).map(button),
    problems.length < totalOf(counts) && quiet(`This file holds ${problems.length} of them.`));

  const wasAtNewest = box.scrollLeft + box.clientWidth >= box.scrollWidth - 2;
  const focused = focusedKey(box);
  fillTable(box, {
    subject: [run.index, set, label].join(),
    headings: [hasScores ? "Problem (filled means right)" : "Problem", ...steps.map((step) => make("th", { className: "cell" }, step)), ""],
    items: problems.filter((problem) => !label || problem.kind === label),
    row: (problem) => gridRow(problem, steps),
    empty: grid === undefined ? "Loading…" : "No evaluated problem to show.",
    isInUse: (problem) => focused?.startsWith(`${problem.id} `),
  });
  if (wasAtNewest) box.scrollLeft = box.scrollWidth;
}

// A narrower window, or a phone that is turned, would push the newest column out of view.
new ResizeObserver(() => {
  if (hasChanged("grid width", $("grid").offsetWidth)) $("grid").scrollLeft = $("grid").scrollWidth;
}).observe($("grid"));
