// The charts: which metrics each one shows, and how the runs' lines become Plotly's traces.

const TRAINING = [
  ["Reward", { "rollout/reward": "" }],
  ["Sampled accuracy", { "rollout/accuracy": "" }, "share"],
  ["Response length", { "rollout/mean_tokens": "" }],
  ["Entropy", { "train/entropy": "" }],
  ["Clip fraction, by update", { clip_fraction: "" }, "share"],
  ["Gradient norm, by update", { grad_norm: "" }],
  ["Largest log-ratio, by update", { max_log_ratio: "" }],
  ["Share that TIS caps", { "train/tis_capped_fraction": "" }, "share"],
  ["Engine mismatch", { "mismatch/abs_mean": "all tokens", "mismatch/fresh_abs_mean": "fresh" }],
  ["Staleness", { "staleness/mean": "mean", "staleness/max": "oldest" }],
  ["Responses", { "rollout/cut_off": "cut off", "rollout/no_answer": "no answer" }, "share"],
  ["Groups kept", { "rollout/kept": "" }, "share"],
  ["Turns rested", { "rollout/rested": "" }],
  ["Times fewer tokens by resting, estimated", { "rollout/rest_saving": "" }],
  ["KL to the teacher", { "train/teacher_kl": "" }],
];
// Their charts are hidden if no run has them.
const OPTIONAL = ["rollout/reward", "rollout/accuracy", "rollout/rested", "rollout/rest_saving", "train/teacher_kl"];
const PARTS = "rollout/parts/";
const TIMES = { rollout: "generating", train: "training", load: "loading weights", eval: "evaluating", other: "starting and saving" };
const FATES = ["trained", "filtered", "expired", "failed", "pending"];

function points(axes, values, timeUnit) {
  const xs = timeUnit ? axes.wall.map((seconds) => seconds / timeUnit.seconds) : axes.step;
  const has = (_, index) => values[index] != null;
  return { x: xs.filter(has), y: values.filter(has) };
}

// Plotly reads a few HTML tags in names.
const plainName = (text) => visible(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;");

// A seed that is ahead of the others goes on alone, as a faint line.
function lineTraces(line, ...how) {
  const faint = (trace) => ({ ...trace, opacity: 0.45, name: `${trace.name} (one seed)` });
  return [...line.ahead.flatMap((seed) => curveTraces({ ...seed, label: line.label }, ...how).slice(-1).map(faint)), ...curveTraces(line, ...how)];
}

// The band is the range of the seeds or, for one run, the figure's interval.
function curveTraces(line, index, key, note, dash, timeUnit) {
  const part = key.startsWith("eval/") ? line.evaluations : key.startsWith(PARTS) ? line.parts : line;
  const curve = line.updates[key] ?? part.series[key];
  if (!curve) return [];
  const at = (values) => points(line.updates[key] ?? part, values, timeUnit);
  const own = at(curve.y), color = colour(index);
  const [low, high] = ["low", "high"].map((end) => curve[end] ?? part.series[`${key}_${end}`]?.y);
  const edge = { mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
  const band = low && high ? [{ ...edge, ...at(low) }, { ...edge, ...at(high), fill: "tonexty", fillcolor: `${color}2b` }] : [];
  const mode = own.x.length < 30 ? "lines+markers" : "lines";
  const style = { line: { color, dash, width: own.x.length > 500 ? 1 : 2 }, marker: { size: 5 } };
  return [...band, { ...own, ...style, mode, name: plainName(`${line.label} ${note}`) }];
}

const withSeedsAhead = (lines) => lines.flatMap((line) => [line, ...line.ahead]);

function chosenTimeUnit(lines) {
  if (view.axis !== "wall") return null;
  const longest = Math.max(...withSeedsAhead(lines).map((line) => line.wall.at(-1) ?? 0));
  return longest > 7200 ? { name: " h", seconds: 3600 } : longest > 120 ? { name: " min", seconds: 60 } : { name: " s", seconds: 1 };
}

function card(section, index) {
  const charts = $(section).querySelector(".charts");
  return charts.children[index] ?? charts.appendChild(make("div", { className: "card" }));
}

function runsLegend(lines) {
  if (lines.length === 1 && lines[0].runs.length === 1) return [];
  return lines.map((line, n) => make("span", {}, swatch(n), line.label, line.runs.length > 1 && ": mean and range of the seeds"));
}

function drawEvaluation(lines, keyOf, isShare) {
  const timeUnit = chosenTimeUnit(lines);
  const traces = () => lines.flatMap((line, n) => lineTraces(line, n, keyOf(line), "", "solid", timeUnit));
  chart($("evaluation-chart"), null, runsLegend(lines), traces, { isShare, timeUnit });
}

function drawTraining(lines) {
  fill($("legend"), runsLegend(lines));
  const timeUnit = chosenTimeUnit(lines);
  const isAbsent = (key) => !withSeedsAhead(lines).some((line) => line.series[key]?.y.some((value) => value != null));
  TRAINING.forEach(([title, keys, kind], position) => {
    const box = card("training", position);
    box.hidden = OPTIONAL.some((key) => key in keys && isAbsent(key));
    if (box.hidden) return;
    const parts = Object.entries(keys);
    const legend = parts.length > 1
      ? parts.map(([, note], n) => make("span", {}, make("i", { className: "swatch dashed", style: n ? "" : "border-top-style: solid" }), note))
      : [];
    const traces = () => lines.flatMap((line, n) =>
      parts.flatMap(([key, note], part) => lineTraces(line, n, key, note, part ? "dot" : "solid", timeUnit)));
    chart(box, title, legend, traces, { isShare: kind === "share", timeUnit });
  });
}

// Each part has a chart of its own, since their scales differ and the colours stand for runs.
function drawRewardParts(lines) {
  const timeUnit = chosenTimeUnit(lines);
  const keys = [...new Set(withSeedsAhead(lines).flatMap((line) => Object.keys(line.parts.series)))].sort();
  $("parts").hidden = !keys.length;
  keys.forEach((key, position) => {
    const name = key.slice(PARTS.length);
    const traces = () => lines.flatMap((line, n) => lineTraces(line, n, key, name, "solid", timeUnit));
    chart(card("parts", position), name, [], traces, { timeUnit });
  });
  // A resume from an earlier step can take a part away.
  [...$("parts").querySelectorAll(".card")].slice(keys.length).forEach((box) => box.remove());
}

function drawCosts(lines, line, run) {
  const timeUnit = chosenTimeUnit(lines);
  const stacks = [
    ["Where the time went, in seconds a step", Object.entries(TIMES).map(([part, name]) => [`time/${part}_s`, name, run.spent_s[part]])],
    ["Where the tokens went, in all", FATES.map((fate) => [`tokens/${fate}`, fate, run.tokens[fate]])],
  ];
  stacks.forEach(([title, parts], position) => {
    const whole = parts.reduce((sum, [, , total]) => sum + (total ?? 0), 0) || 1;
    const legend = parts.map(([, name, total], n) => make("span", {}, swatch(n), `${name} ${Math.round((100 * (total ?? 0)) / whole)}%`));
    const traces = () => parts.map(([key, name], n) => ({
      ...points(line, line.series[key]?.y ?? [], timeUnit),
      name, mode: "lines", stackgroup: "all", line: { width: 0, color: colour(n) }, fillcolor: `${colour(n)}c0`,
    }));
    chart(card("costs", position), title, legend, traces, { timeUnit });
  });
}

function drawCharts({ run, lines }) {
  if (!lines || !hasChanged("charts", lines, run.index, run.stamp, view.axis, isDark.matches, isNarrow.matches)) return;
  drawTraining(lines);
  drawRewardParts(lines);
  drawCosts(lines, lines.find((line) => line.runs.includes(run.index)), run);
}
