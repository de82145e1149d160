// The evaluation at the top of the page: its latest figure, and its curve.

const FIGURES = { accuracy: "accuracy", reward: "reward", mean_tokens: "length", cut_off: "cut off", no_answer: "no answer" };

function drawHeadline({ runs, run, set, lines }) {
  const setOf = (each) => each.sets.find(({ name }) => name === set);
  const own = setOf(run), shown = own ?? runs.map(setOf).find(Boolean);
  const keys = Object.keys(shown?.last ?? {}).filter((key) => (shown.last[key] ?? shown.first[key]) != null);
  const figures = [...Object.keys(FIGURES).filter((key) => keys.includes(key)), ...keys.filter((key) => /^((pass|maj)@\d+|custom\/.*)$/.test(key))];
  const figure = offer($("figure"), figures.map((key) => [key, FIGURES[key] ?? key]), view.figure);
  $("figure").hidden = !figures.length;
  const isShare = !/^(reward|mean_tokens|custom\/.*)$/.test(figure), format = isShare ? percent : amount;
  if (own) {
    const { first, last } = own, notes = [];
    if (last[`${figure}_low`] != null) notes.push(`95% interval ${format(last[`${figure}_low`])} to ${format(last[`${figure}_high`])}`);
    if (last.problems) notes.push(`${last.problems} problems` + (last.samples > 1 ? ` × ${last.samples}` : ""));
    notes.push(`step ${last.step}` + (runs.length > 1 ? ` of ${run.name}` : ""));
    if (first.step < last.step && first[figure] != null) notes.push(`from ${format(first[figure])} at step ${first.step}`);
    fill($("headline"), make("b", {}, format(last[figure])), notes.join(" · "));
  } else {
    fill($("headline"), runs.length > 1 ? `${run.name} has no such evaluation yet.` : "No evaluation yet.");
  }
  const keyOf = (line) => `${line.runs.map((index) => setOf(runs[index])).find(Boolean)?.prefix}${figure}`;
  if (lines && hasChanged("headline", lines, lines.map(keyOf).join(), view.axis, isDark.matches, isNarrow.matches)) {
    drawEvaluation(lines, keyOf, isShare);
  }
}

$("figure").onchange = () => choose({ figure: $("figure").value });
