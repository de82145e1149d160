// Draws one chart with Plotly, and only while it is in view, which keeps a long run quick to open.

const isNarrow = matchMedia("(max-width: 820px)");
const isDark = matchMedia("(prefers-color-scheme: dark)");
const theme = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const colour = (index) => getComputedStyle(document.body).getPropertyValue(colourVariable(index)).trim();

const hasPlotly = new Promise((resolve) => addEventListener("DOMContentLoaded", resolve));
const inView = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    target.isInView = isIntersecting;
    paint(target);
  }
});

function paint(plot) {
  if (!plot.isInView || !plot.wanted) return;
  const { traces, layout, isShare } = plot.wanted;
  plot.wanted = null;
  // A task each, so that the page answers between two charts.
  const draw = () => {
    const data = traces();
    fitAxes(layout, data, isShare);
    Plotly.react(plot, data, layout, { displayModeBar: false, responsive: true });
  };
  hasPlotly.then(() => setTimeout(draw));
}

function fitAxes(layout, data, isShare) {
  const [xs, ys] = ["x", "y"].map((axis) => data.flatMap((trace) => trace[axis]));
  // Plotly would centre a flat curve, and show shares below 0 or above 100%.
  if (ys.every((y) => y === (isShare ? ys[0] : 0))) layout.yaxis.range = [-0.05, 1.05];
  const isBySteps = !layout.xaxis.ticksuffix;
  if (isBySteps && xs.every((x) => Math.abs(x - xs[0]) < 5)) layout.xaxis.dtick = 1;
}

function chart(box, title, legend, traces, { isShare, timeUnit }) {
  if (!box.plot) {
    box.append((box.head = make("div", { className: "title" })), (box.plot = make("div", { className: "plot" })));
    inView.observe(box.plot);
    // Plotly would take a swipe for a zoom. Kept from it, a swipe scrolls, and a tap still hovers.
    box.plot.addEventListener("touchstart", (event) => event.stopPropagation(), { capture: true, passive: true });
  }
  fill(box.head, title && make("h3", {}, title), make("span", { className: "legend" }, legend));
  const axis = { gridcolor: theme("rule"), zeroline: false, automargin: true, ticklabelstandoff: 4 };
  const layout = {
    margin: { l: 8, r: 10, t: 8, b: 8 },
    font: { color: theme("quiet"), size: 11, family: "system-ui, sans-serif" },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    showlegend: false,
    hovermode: "x unified",
    hoverdistance: -1,
    hoverlabel: { namelength: -1, bgcolor: theme("card"), bordercolor: theme("rule"), font: { color: theme("ink") } },
    dragmode: isNarrow.matches ? false : "zoom",
    uirevision: [view.axis, view.set, view.figure].join(), // a zoom outlives new steps
    xaxis: { ...axis, showgrid: false, ticksuffix: timeUnit?.name ?? "" },
    yaxis: { ...axis, nticks: 5, tickformat: isShare ? ".3~%" : "", exponentformat: "SI" },
  };
  box.plot.wanted = { traces, layout, isShare };
  paint(box.plot);
}
