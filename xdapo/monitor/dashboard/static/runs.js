// Each run's state and progress, and the warnings.

const STATE_NAMES = { silent: "no sign of life", waiting: "waiting for the run" };
const RESUME = "To resume it, run the same command again.";

function runCard(run, { runs, lines, isLive }) {
  const isOneOfSeveral = runs.length > 1;
  // A saved copy, or a page that has lost its server, cannot know whether its run is still alive.
  const isPast = !isLive && run.state === "running";
  const state = isPast ? `running when ${saved ? "saved" : "last seen"}` : STATE_NAMES[run.state] ?? run.state;
  const dueToEnd = saved && run.left_s != null ? moment(saved.time + run.left_s) : null;
  const progress = [
    ["Step", run.total_steps ? `${run.step} of ${run.total_steps}` : run.step],
    ["A step takes", duration(run.step_s)],
    isPast ? ["Was due to end", dueToEnd] : ["Time left", duration(run.left_s)],
  ];
  const more = [["Trained tokens/s", amount(run.tokens_per_s)], ["Time so far", duration(run.wall_s)], ["Warnings", run.warnings.length || "none"]];
  const line = lines?.findIndex((each) => each.runs.includes(run.index));
  return make("div", { className: "card" },
    make("div", { className: "title" },
      make("h3", {}, isOneOfSeveral && line != null && swatch(line), run.name),
      make("span", { className: `state ${isPast ? "quiet" : run.state}` }, state)),
    quiet(!isPast && run.detail),
    make("p", { className: `advice ${run.state}` }, adviceFor(run)),
    run.total_steps ? make("progress", { value: run.step, max: run.total_steps }) : null,
    facts(isOneOfSeveral ? progress : [...progress, ...more]),
    !isOneOfSeveral && summaryOf(run));
}

function adviceFor({ state, updated }) {
  const since = updated == null ? "" : ` since ${moment(updated, "medium")}`;
  return {
    silent: `The launcher has been silent${since}. It was killed or suspended, or its machine is down: check its terminal or its job. ${RESUME}`,
    stopped: `Stopped${since}. ${RESUME}`,
    failed: `Down${since}. Mend the cause. ${RESUME}`,
    waiting: "The folder has no run yet. A launcher writes to it once it has read the data; if none is starting, check the path.",
  }[state];
}

function drawRuns(scene) {
  const { runs, run } = scene;
  fill($("runs"), runs.map((each) => runCard(each, scene)));
  fill($("warnings"), runs.map(({ name, warnings }) =>
    warnings.map((text) => make("p", { className: "note" }, runs.length > 1 && make("b", {}, `${name}: `), `${text}.`))));
  document.title = visible(`${run.name}, step ${run.step} · xdapo`);
}
