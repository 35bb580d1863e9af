// The line charts. Each is drawn when it comes into view, and a click on one chooses a step.

// Each chart's title, the rows that it reads, and the metrics that it shows if a run has them.
const CHARTS = [
  ["Reward", "training", /^reward\/(.+\/)?mean$/],
  ["Validation", "validation", /^(reward\/(.+\/)?mean|pass@\d+)$/],
  ["Validation, by set", "validation", /^(sets|datasets)\/.+\/(reward\/mean|loss)$/],
  ["Highest and lowest single reward", "training", /^reward\/(max|min)$/],
  ["Reward, by dataset", "training", /^datasets\/.+\/reward\/mean$/],
  ["Reward, by role", "training", /^roles\/.+\/reward\/mean$/],
  ["Loss", "training", /^loss$/],
  ["Held-out loss", "validation", /^loss$/],
  ["Response length, in tokens", "training", /^response\/length$/],
  ["Entropy", "training", /^entropy$/],
  ["Gradient norm", "training", /^grad_norm$/],
  ["Shares", "training", /^(response\/truncated|groups\/equal_rewards|tools\/used)$/],
  ["Staleness, in steps", "training", /^staleness\/(max|mean)$/],
  ["Gap between rollout and trainer log-probabilities", "training", /^logprob_gap\/mean$/],
  ["Seconds a step", "training", /^(time\/(trainer_wait|train|publish)|update\/pause)$/],
];
const DASHES = ["solid", "dash", "dot", "dashdot", "longdash"];
const NUMBER_FORMAT = ",.7~g";
const PLOT_CONFIG = { responsive: true, displaylogo: false, modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]] };

function plotLayout(changes) {
  const axis = { gridcolor: "#8883", zeroline: false, automargin: true };
  const card = getComputedStyle(byId("summary"));
  return {
    margin: { t: 24, r: 10, b: 10, l: 10 },
    paper_bgcolor: card.backgroundColor,
    plot_bgcolor: card.backgroundColor,
    font: { color: card.color, family: card.fontFamily, size: 11 },
    hoverlabel: { namelength: -1 },
    showlegend: true,
    legend: { orientation: "h", yref: "container", y: 0, yanchor: "bottom" },
    uirevision: "kept", // The zoom stays when new steps come.
    ...changes,
    xaxis: { ...axis, ...changes.xaxis },
    yaxis: { ...axis, ...changes.yaxis },
  };
}

// Lines differ in dash as well as in colour, so that equal ones do not hide each other.
function linesOf(runs, kind, isShown) {
  const keys = [...new Set(runs.flatMap((run) => Object.keys(run[kind])))].filter(isShown);
  keys.sort((first, second) => first.length - second.length || first.localeCompare(second));
  const lines = [];
  runs.forEach((run, runIndex) => {
    keys.forEach((key, keyIndex) => {
      if (!Object.hasOwn(run[kind], key)) return;
      const names = runs.length === 1 ? [key] : keys.length === 1 ? [run.name] : [run.name, key];
      lines.push({
        x: run[kind].step,
        y: run[kind][key],
        name: chartLabel(names.join(": ")),
        meta: runIndex,
        mode: run[kind].step.length <= 40 ? "lines+markers" : "lines",
        connectgaps: true,
        marker: { size: 5 },
        line: { width: 1.8, color: colourOf(runs.length === 1 ? keyIndex : runIndex), dash: DASHES[(runIndex + keyIndex) % DASHES.length] },
      });
    });
  });
  return lines;
}

class Chart {
  constructor(section) {
    this.section = section;
    this.plot = section.appendChild(make("div", { className: "chart" }));
    new IntersectionObserver((entries) => {
      this.isInView = entries.at(-1).isIntersecting;
      this.draw();
    }).observe(this.plot);
  }

  show(kind, lines, zoomName = "kept") {
    this.kind = kind;
    this.undrawn = lines;
    this.zoomName = zoomName;
    this.draw();
  }

  draw() {
    if (!this.isInView || !this.undrawn) return;
    const isNew = !this.plot.data;
    const hasFewSteps = this.undrawn.every((line) => line.x.at(-1) < 10);
    const layout = plotLayout({
      hovermode: "x unified",
      hoverdistance: -1,
      uirevision: this.zoomName,
      xaxis: { hoverformat: ",d", tickformat: ",d", dtick: hasFewSteps ? 1 : undefined, unifiedhovertitle: { text: "step %{x}" } },
      yaxis: { hoverformat: NUMBER_FORMAT, tickformat: NUMBER_FORMAT },
    });
    Plotly.react(this.plot, this.undrawn, layout, PLOT_CONFIG);
    this.undrawn = null;
    if (isNew) this.plot.on("plotly_click", ({ points }) => this.choose(points));
  }

  choose(points) {
    const point = points.find((point) => point.data.meta === chosenPlace().run) ?? points[0];
    goTo({ run: point.data.meta, kind: this.kind, step: point.x });
  }
}

const charts = CHARTS.map(([title]) => new Chart(byId("charts").appendChild(make("section", { hidden: true }, make("h2", {}, title)))));
const anyChart = new Chart(byId("any"));

function showCharts(runs) {
  CHARTS.forEach(([, kind, pattern], index) => {
    const lines = linesOf(runs, kind, (key) => pattern.test(key));
    charts[index].section.hidden = !lines.length;
    charts[index].show(kind, lines);
  });
  listMetrics(runs);
  showAnyMetric(runs);
}

function listMetrics(runs) {
  const chosen = byId("metric").value;
  const options = ["training", "validation"].flatMap((kind) => {
    const keys = new Set(runs.flatMap((run) => Object.keys(run[kind])));
    keys.delete("step");
    return [...keys].sort().map((key) => make("option", { value: JSON.stringify([kind, key]) }, `${kind}: ${key}`));
  });
  if (options.length + 1 === byId("metric").length) return; // Replacing the options would close an open list.
  byId("metric").replaceChildren(make("option", { value: "" }), ...options);
  byId("metric").value = chosen;
}

function showAnyMetric(runs) {
  const chosen = byId("metric").value;
  anyChart.plot.hidden = !chosen;
  if (!chosen) return;
  const [kind, name] = JSON.parse(chosen);
  anyChart.show(kind, linesOf(runs, kind, (key) => key === name), chosen);
}
