// The grid of evaluation problems, and the sample browser that it opens.

const PAGE = 100; // rows, until more are asked for
const browser = { files: null, file: null, listing: null, problem: null, isFollowing: true, turn: 0 };
const grid = { data: null, kind: null };

function paged(box, headings, items, row, empty) {
  const shown = Math.max(PAGE, box.shown ?? 0);
  const more = () => {
    box.shown = shown + 5 * PAGE;
    paged(box, headings, items, row, empty);
  };
  box.replaceChildren(items.length ? table(headings, items.slice(0, shown).map(row)) : make("p", { className: "quiet" }, empty));
  if (items.length > shown) box.append(make("p", {}, make("button", { onclick: more }, `Show more of the ${items.length}`)));
}

async function loadGrid() {
  const run = $("run").value, data = await get(`grid/${run}`);
  if (run !== $("run").value) return;
  grid.data = data;
  drawGrid();
}

function drawGrid() {
  const set = $("set").value, { steps = [], sets = {} } = grid.data ?? {};
  const { counts = {}, problems = [] } = Object.hasOwn(sets, set) ? sets[set] : {};
  const hasScores = problems.some((problem) => problem.scores.some((score) => score != null));
  if (!hasScores) grid.kind = null;
  $("kinds").replaceChildren(...Object.entries(hasScores ? counts : {}).map(([kind, count]) => {
    const onclick = () => {
      grid.kind = grid.kind === kind ? null : kind;
      drawGrid();
    };
    return make("button", { onclick, ariaPressed: String(grid.kind === kind) }, `${count} ${kind}`);
  }));
  const cell = (problem, score, step) => make("td", { className: "cell" }, make("button", {
    title: `step ${step}: ${score == null ? "no verdict" : `${percent(score)} right`}`,
    style: `background: color-mix(in srgb, var(--c0) ${100 * (score ?? 0)}%, var(--${score == null ? "page" : "rule"}))`,
    onclick: () => openProblem(set, problem.id, step),
  }));
  const row = (problem) => make("tr", {},
    make("td", { className: "text" }, problem.problem),
    make("td", { className: problem.kind }, problem.kind),
    problem.scores.map((score, n) => cell(problem, score, steps[n])));
  const headings = [hasScores ? "Problem (filled means right)" : "Problem", "", ...steps.map((step) => make("th", { className: "cell" }, step))];
  paged($("grid"), headings, problems.filter((p) => !grid.kind || p.kind === grid.kind), row, "No evaluated problem to show.");
}

async function openProblem(set, id, step) {
  $("kind").value = "eval";
  $("verdict").value = $("fate").value = "";
  Object.assign(browser, { problem: { set, id }, isFollowing: false });
  await loadListing(step);
  $("samples").scrollIntoView();
  $("list").querySelector("tbody tr")?.click();
}

async function loadFiles() {
  browser.files = await get(`files/${$("run").value}`);
  await loadListing();
}

async function loadListing(step) {
  const kind = $("kind").value, steps = new Set(browser.files?.[kind]).add(step ?? null);
  steps.delete(null);
  offer($("step"), [...steps].sort((a, b) => b - a).map((each) => [each, each]));
  if (step != null) $("step").value = step;
  else if (browser.isFollowing) $("step").selectedIndex = 0;
  const file = `${$("run").value}/${kind}-${$("step").value.padStart(6, "0")}`;
  if (file !== browser.file) {
    const turn = ++browser.turn, listing = steps.size ? await get(`samples/${file}`) : null;
    if (turn !== browser.turn) return;
    Object.assign(browser, { file: steps.size ? file : null, listing });
  }
  drawListing();
}

function verdictOf(sample) {
  if (sample.failed || sample.error != null) return "error";
  if (sample.correct) return "right";
  if (sample.finish === "length") return "cut off";
  if (sample.answer === "") return "no answer";
  return sample.correct === false ? "wrong" : "none";
}

function drawListing() {
  const { rows = [], total = 0 } = browser.listing ?? {}, { problem, file } = browser;
  const verdict = $("verdict").value, fate = $("fate").value;
  const chosen = rows.filter((row) =>
    (!verdict || verdictOf(row) === verdict || (verdict === "wrong" && row.correct === false)) &&
    (!fate || row.fate === fate) &&
    (!problem || (row.problem_id === problem.id && row.set === problem.set)));
  const isExcerpt = saved && (rows.length < total || !browser.listing);
  $("one-problem").hidden = !problem;
  $("count").textContent = `${chosen.length} of ${rows.length}` + (isExcerpt && total ? `, from ${total} in the run folder` : "");
  const row = (sample) => {
    const open = () => openSample(line, `${file}/${sample.offset}`);
    const line = make("tr", { tabIndex: 0, onclick: open, onkeydown: (event) => event.key === "Enter" && open() },
      make("td", { className: "text" }, sample.problem),
      make("td", { className: "short" }, sample.answer),
      make("td", { className: verdictOf(sample) }, verdictOf(sample)),
      [amount(sample.reward), sample.tokens, sample.fate].map((value) => make("td", {}, value)));
    return line;
  };
  const empty = isExcerpt ? "None in this file, which holds only some samples. `xdapo dashboard` shows them all." : "No sample matches.";
  paged($("list"), ["Problem", "Answer", "Verdict", "Reward", "Tokens", "Fate"], chosen, row, empty);
}

async function openSample(line, address) {
  browser.isFollowing = false; // a new step must not take the list away from its reader
  $("list").querySelector(".open")?.classList.remove("open");
  line.classList.add("open");
  const sample = await get(`sample/${address}`);
  if (!sample) return $("sample").replaceChildren(make("p", { className: "quiet" }, "That file has changed."));
  const tint = (n) => `background: color-mix(in srgb, var(--c${n % 6}) 20%, transparent)`;
  const label = ({ versions }) => versions.map(([version, tokens]) => `weights of step ${version}: ${tokens} tokens`).join(", ");
  const parts = Object.entries(sample.parts ?? {}).map(([name, value]) => [`Reward part: ${name}`, amount(value)]);
  $("sample").replaceChildren(
    facts([
      ["Verdict", verdictOf(sample)], ["Extracted answer", sample.answer === "" ? "none found" : sample.answer],
      ["Gold", sample.gold], ["Reward", amount(sample.reward)], ...parts, ["Fate", sample.fate], ["Judger's error", sample.error],
    ]),
    make("h3", {}, "Problem"),
    make("pre", {}, sample.problem),
    make("div", { className: "title" }, make("h3", {}, "Response"),
      make("span", { className: "legend" }, sample.stretches.map((part, n) => make("span", {}, swatch(n), label(part))))),
    make("pre", { id: "response" }, sample.stretches.map((part, n) => make("span", { style: tint(n), title: label(part) }, part.text))));
  $("sample").scrollIntoView({ block: "nearest" });
}

$("kind").onchange = () => {
  Object.assign(browser, { problem: null, isFollowing: true });
  loadListing();
};
$("step").onchange = () => {
  browser.isFollowing = $("step").selectedIndex === 0;
  loadListing();
};
$("verdict").onchange = $("fate").onchange = drawListing;
$("one-problem").onclick = () => {
  browser.problem = null;
  drawListing();
};
