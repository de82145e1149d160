// What a run is: its model, data and settings, and how they differ between runs.

const loadSettings = (run) => load("settings", `settings/${run.index}`, run.stamp);

function summaryOf(run) {
  return make("div", { className: "summary" }, facts(Object.entries(loadSettings(run)?.summary ?? {})));
}

function drawDifferences({ runs, differences }) {
  const rows = differences.map(({ field, values }) => make("tr", {}, [field, ...values].map((value) => make("td", {}, value ?? "–"))));
  const headings = ["Settings that differ", ...runs.map((run) => run.name)];
  fill($("differences"), rows.length > 0 && make("div", { className: "card scroll" }, table(headings, rows)));
}

function drawSettings({ runs, run }) {
  const described = loadSettings(run), wanted = view.settings.trim().toLowerCase();
  if (!hasChanged("settings", described, wanted)) return;
  const { settings = {}, versions = {} } = described ?? {};
  const all = [...Object.entries(settings), ...Object.entries(versions).map(([name, value]) => [`versions.${name}`, value])];
  const sections = new Map();
  for (const [field, value] of all.filter((pair) => pair.join(" ").toLowerCase().includes(wanted))) {
    const section = field.includes(".") ? field.split(".")[0] : "";
    sections.set(section, [...(sections.get(section) ?? []), make("tr", {}, make("td", {}, field), make("td", {}, value))]);
  }
  const tables = [...sections.values()].map((rows) => make("table", {}, make("tbody", {}, rows)));
  fill($("setting-list"),
    runs.length > 1 && summaryOf(run),
    tables.length ? make("div", { className: "columns" }, tables) : quiet("No setting to show."));
}

$("setting-filter").value = view.settings;
$("setting-filter").oninput = () => choose({ settings: $("setting-filter").value });
