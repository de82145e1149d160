// Polls the server, and draws the page. `draw` shows whatever the view and the data are now, and
// is called again when either changes. Each part of the page skips its work if its inputs have not.

const POLL_MS = 2000;
const ANSWER_MS = 5000; // a server that takes longer is reported, and asked again
const server = { runs: null, answeredAt: Date.now() / 1000, isLost: false };

// Fills the header's menus, and returns what they choose, for the parts of the page to draw.
function chosenScene() {
  const { runs } = server, names = runs.map(({ name }) => name);
  const run = runs[offer($("run"), [...names.entries()], String(names.indexOf(view.run)))];
  const sets = [...new Set(runs.flatMap((each) => each.sets.map(({ name }) => name)))];
  const set = offer($("set"), sets.map((name) => [name, name]), view.set, run.sets[0]?.name ?? sets[0]);
  offer($("axis"), [["step", "step"], ["wall", "wall time"]], view.axis);
  const seeds = offer($("seeds"), [["mean", "as a mean"], ["apart", "apart"]], view.seeds);
  const { lines, differences = [] } = load("curves", `curves?seeds=${seeds}`, runs.map(({ stamp }) => stamp).join()) ?? {};
  $("run").parentNode.hidden = runs.length < 2;
  $("set").parentNode.hidden = sets.length < 2;
  if (lines) $("seeds").parentNode.hidden = seeds === "mean" && lines.length === runs.length;
  return { runs, run, sets, set, lines, differences, isLive: !saved && !server.isLost };
}

function drawConnection(isBroken) {
  const since = moment(server.answeredAt, "medium");
  const state = isBroken ? "cannot show this run" : saved ? `saved ${moment(saved.time)}` : server.isLost ? "no connection" : server.runs ? "live" : "loading";
  fill($("link"), state);
  $("link").className = isBroken || server.isLost ? "lost" : "";
  $("offline").hidden = !server.isLost;
  fill($("offline"), server.isLost && [
    `The server has not answered since ${since}, so this page may be out of date. `,
    "Check that `xdapo dashboard` still runs and is not suspended, and that any SSH tunnel is open. The page keeps trying.",
  ]);
}

function draw() {
  let isBroken = false;
  if (server.runs) {
    const scene = chosenScene();
    for (const part of [drawRuns, drawHeadline, drawDifferences, drawCharts, drawGrid, drawComparison, drawSamples, drawSettings]) {
      try {
        part(scene);
      } catch (error) {
        console.error(error); // the other parts still show
        isBroken = true;
      }
    }
    restorePlace();
  }
  drawConnection(isBroken);
}

async function poll() {
  const runs = await get("states", AbortSignal.timeout(ANSWER_MS)).catch(() => null);
  server.isLost = !runs;
  if (runs) Object.assign(server, { runs: runs.map((run, index) => ({ ...run, index })), answeredAt: Date.now() / 1000 });
  if (!saved) setTimeout(poll, POLL_MS);
  draw();
}

$("run").onchange = () => choose({ run: server.runs[$("run").value].name, step: "", from: "", to: "", ...NO_SAMPLE, ...NO_PAIR });
$("set").onchange = () => choose({ set: $("set").value, sets: "", ...NO_PAIR, ...(view.kind === "eval" && NO_SAMPLE) });
$("axis").onchange = () => choose({ axis: $("axis").value });
$("seeds").onchange = () => choose({ seeds: $("seeds").value });
isDark.onchange = isNarrow.onchange = draw;
poll();
