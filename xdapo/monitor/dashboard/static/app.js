// The top of the page, and the loop that keeps all of it current.

const POLL_MS = 2000;
const FIGURES = { accuracy: "accuracy", reward: "reward", mean_tokens: "length", cut_off: "cut off", no_answer: "no answer" };
const page = { runs: [], curves: null, stamp: null };

const chosenRun = () => page.runs[$("run").value];
const lineOf = (run) => page.curves.lines.findIndex((line) => line.runs.includes(run));
const setOf = (run) => run.sets.find((set) => set.name === $("set").value);

function drawRuns() {
  const several = page.runs.length > 1;
  $("runs").replaceChildren(...page.runs.map((run, index) => {
    // A saved copy cannot know whether its run is still alive.
    const isPast = saved && run.state === "running";
    const state = isPast ? "running when saved" : run.state === "silent" ? "no sign of life" : run.state;
    const end = isPast ? ["Was due to end", run.left_s == null ? null : moment(saved.time + run.left_s)] : ["Time left", duration(run.left_s)];
    const speed = [["A step takes", duration(run.step_s)], end];
    const more = [["Trained tokens a second", amount(run.tokens_per_s)], ["Time so far", duration(run.wall_s)]];
    const step = ["Step", run.total_steps ? `${run.step} of ${run.total_steps}` : run.step];
    return make("div", { className: "card" },
      make("div", { className: "title" },
        make("h3", {}, several && swatch(lineOf(index)), run.name),
        make("span", { className: `state ${isPast ? "quiet" : run.state}` }, state)),
      make("p", { className: "quiet" }, !isPast && run.detail),
      run.total_steps ? make("progress", { value: run.step, max: run.total_steps }) : null,
      facts([step, ...speed, ...(several ? [] : [...more, ["Warnings", run.warnings.length || "none"]])]));
  }));
  $("warnings").replaceChildren(...page.runs.flatMap((run) =>
    run.warnings.map((text) => make("p", {}, several && make("b", {}, `${run.name}: `), `${text}.`))));
  document.title = visible(`${chosenRun().name}, step ${chosenRun().step} · xdapo`);
}

function drawHeadline() {
  offer($("set"), [...new Set(page.runs.flatMap((run) => run.sets.map((set) => set.name)))].map((name) => [name, name]));
  $("set").hidden = $("set").options.length < 2;
  const set = setOf(chosenRun()), keys = Object.keys(set?.last ?? {});
  const own = keys.filter((key) => /^((pass|maj)@\d+|custom\/.*)$/.test(key));
  offer($("figure"), [...Object.keys(FIGURES).filter((key) => keys.includes(key)), ...own].map((key) => [key, FIGURES[key] ?? key]));
  $("figure").hidden = !set;
  const figure = $("figure").value, isShare = !/^(reward|mean_tokens|custom\/.*)$/.test(figure);
  const show = isShare ? percent : amount;
  if (set) {
    const { first, last } = set, notes = [];
    if (last[`${figure}_low`] != null) notes.push(`95% interval ${show(last[`${figure}_low`])} to ${show(last[`${figure}_high`])}`);
    if (last.problems) notes.push(`${last.problems} problems` + (last.samples > 1 ? ` × ${last.samples}` : ""));
    notes.push(`step ${last.step}` + (page.runs.length > 1 ? ` of ${chosenRun().name}` : ""));
    if (first.step < last.step && first[figure] != null) notes.push(`from ${show(first[figure])} at step ${first.step}`);
    $("headline").replaceChildren(make("b", {}, show(last[figure])), visible(notes.join(" · ")));
  } else {
    $("headline").textContent = "No evaluation yet.";
  }
  drawEvaluation(page.curves.lines, (line) => setOf(page.runs[line.runs[0]])?.prefix + figure, isShare);
}

function drawDifferences() {
  const rows = page.curves.differences.map(({ field, values }) =>
    make("tr", {}, [field, ...values].map((value) => make("td", {}, value ?? "–"))));
  const content = make("div", { className: "card scroll" }, table(["Settings that differ", ...page.runs.map((run) => run.name)], rows));
  $("differences").replaceChildren(...(rows.length ? [content] : []));
}

function drawCharts() {
  const { lines } = page.curves;
  drawHeadline();
  drawTraining(lines);
  drawRewardParts(lines);
  drawCosts(lines, lines[lineOf(Number($("run").value))], chosenRun());
}

const loadSamples = () => Promise.all([loadFiles(), loadGrid()]);

async function refresh() {
  const [runs, first] = await Promise.all([get("states"), page.stamp === null && get("curves")]);
  const stamp = runs.map((run) => run.stamp).join(), isNew = stamp !== page.stamp;
  // The first curves may be older than the states, so the next look asks for them again.
  if (isNew) page.curves = first || (await get("curves"));
  page.runs = runs;
  offer($("run"), runs.map((run, index) => [index, run.name]));
  $("run-choice").hidden = runs.length < 2;
  drawRuns();
  if (isNew) {
    drawDifferences();
    drawCharts();
    await loadSamples();
    page.stamp = first ? "" : stamp;
  }
}

async function keepCurrent() {
  try {
    await refresh();
    Object.assign($("link"), { textContent: saved ? `saved ${moment(saved.time)}` : "live", className: "" });
  } catch (error) {
    const isOffline = error instanceof TypeError && /fetch|network|load failed/i.test(error.message);
    Object.assign($("link"), { textContent: isOffline ? "no connection; trying again" : "cannot show this run", className: "lost" });
    if (!isOffline) console.error(error);
  }
  if (!saved) setTimeout(keepCurrent, POLL_MS);
}

$("axis").onchange = $("figure").onchange = drawCharts;
matchMedia("(prefers-color-scheme: dark)").onchange = drawCharts;
$("set").onchange = () => {
  drawCharts();
  drawGrid();
};
$("run").onchange = () => {
  browser.problem = null;
  drawRuns();
  drawCharts();
  loadSamples();
};
keepCurrent();
