// What the trainer and each replica did around the chosen step, and their shares of the whole run.

const STEPS_IN_VIEW = 8;
const ACTIVITY_COLOURS = {
  "generating": "#2fa36b",
  "training": "#3b82d6",
  "loading weights": "#e08a1e",
  "sending weights": "#d6544a",
  "checking the replicas": "#c257b0",
  "validating": "#8a6fd1",
  "saving": "#2aa7b5",
};
const WAITING_COLOURS = ["#9aa4b5", "#d3d8e0", "#6b7586", "#c9b9a0", "#b5a0b8", "#a0b8b0"];

let isTimelineInView = false;
let undrawnTimeline = null;

function activityColours(activities) {
  const waits = activities.filter((activity) => !ACTIVITY_COLOURS[activity]);
  return activities.map((activity) => ACTIVITY_COLOURS[activity] ?? WAITING_COLOURS[waits.indexOf(activity) % WAITING_COLOURS.length]);
}

function drawLanes({ activities, lanes, ends }, step) {
  const chosen = ends.findIndex(([number]) => number >= (step ?? Infinity));
  const stop = chosen < 0 ? ends.length : Math.min(Math.max(chosen + STEPS_IN_VIEW / 2, STEPS_IN_VIEW), ends.length);
  const start = Math.max(stop - STEPS_IN_VIEW, 0);
  const from = start ? ends[start - 1][1] : lanes[0].stretches[0][1];
  const to = ends[stop - 1][1];
  const colours = activityColours(activities);
  const bars = activities.map((name, index) => ({
    type: "bar", orientation: "h", name, marker: { color: colours[index] }, base: [], x: [], y: [], customdata: [],
    hovertemplate: `${name}: %{customdata}<extra></extra>`,
  }));
  lanes.forEach(({ stretches }, lane) => {
    for (const [activity, began, ended] of stretches) {
      if (ended <= from || began >= to) continue;
      bars[activity].base.push(began - from);
      bars[activity].x.push(ended - began);
      bars[activity].y.push(lane);
      bars[activity].customdata.push(`${figure(ended - began)} s`);
    }
  });
  const shown = ends.slice(start, stop);
  const layout = plotLayout({
    height: 60 + 26 * lanes.length,
    showlegend: false, // The table of shares names the colours.
    barmode: "overlay",
    uirevision: shown[0][0],
    xaxis: { range: [0, to - from], ticksuffix: " s", showgrid: false },
    yaxis: { tickvals: lanes.map((_, lane) => lane), ticktext: lanes.map(({ name }) => chartLabel(name)), autorange: "reversed", showgrid: false },
    shapes: shown.map(([, end]) => ({ type: "line", x0: end - from, x1: end - from, yref: "paper", y0: 0, y1: 1, line: { width: 1, color: "#888" } })),
    annotations: shown.map(([number, end]) => ({ text: `step ${number}`, x: end - from, xanchor: "right", yref: "paper", y: 1, yanchor: "bottom", showarrow: false })),
  });
  Plotly.react(byId("lanes"), bars.filter((bar) => bar.x.length), layout, PLOT_CONFIG);
  byId("window").textContent = `steps ${shown[0][0]} to ${shown.at(-1)[0]}; the shares below are of the whole run`;
}

function sharesRow({ name, stretches }, activities) {
  const seconds = activities.map(() => 0);
  for (const [activity, began, ended] of stretches) seconds[activity] += ended - began;
  const total = seconds.reduce((sum, own) => sum + own, 0);
  const colours = activityColours(activities);
  const order = [...seconds.keys()].filter((index) => seconds[index] > total / 200).sort((one, other) => seconds[other] - seconds[one]);
  const shares = order.map((index) => coloured(make("span", { className: "key" }, `${activities[index]} ${Math.round((100 * seconds[index]) / total)}%`), colours[index]));
  return tableRow(name, [make("span", {}, ...shares)]);
}

async function drawTimeline() {
  if (!isTimelineInView || !undrawnTimeline) return;
  const { run, step } = undrawnTimeline;
  undrawnTimeline = null;
  const timeline = await source.timeline(run).catch((error) => ({ ends: [], error: error.message }));
  const isEmpty = !timeline.ends.length;
  byId("lanes").hidden = isEmpty;
  byId("shares").replaceChildren(...(isEmpty ? [] : timeline.lanes.map((lane) => sharesRow(lane, timeline.activities))));
  if (isEmpty) byId("window").textContent = visible(timeline.error ?? "the run has recorded none");
  else drawLanes(timeline, step);
}

function showTimeline(place) {
  undrawnTimeline = place;
  drawTimeline();
}

new IntersectionObserver((entries) => {
  isTimelineInView = entries.at(-1).isIntersecting;
  drawTimeline();
}).observe(byId("time"));
