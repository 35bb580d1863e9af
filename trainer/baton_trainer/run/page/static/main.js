// Loads the runs, follows them while they go on, and shows the place that the address names.

const POLL_MILLISECONDS = 2000;

let overview = null;

function goTo(place) {
  location.hash = linkTo(place);
  byId("step").scrollIntoView();
}

function placeLink(place, text) {
  return make("a", { href: linkTo(place), onclick: () => byId("step").scrollIntoView() }, text);
}

function showPlace() {
  const place = chosenPlace();
  if (place.run >= overview.runs.length) place.run = 0;
  byId("run").value = place.run;
  byId("kind").value = place.kind;
  byId("number").value = place.step ?? "";
  showCoverage(overview.runs[place.run], place);
  showStep(place);
  showTimeline(place);
}

function showOverview() {
  showSummary(overview);
  showCharts(overview.runs);
  const place = chosenPlace();
  showCoverage(overview.runs[place.run] ?? overview.runs[0], place);
  showTimeline(place);
}

// `pick` chooses among the steps whose groups can be shown.
function moveTo(pick) {
  const place = { run: Number(byId("run").value), kind: byId("kind").value };
  const steps = source.isLive ? overview.runs[place.run].kept[place.kind] : source.includedSteps(place);
  const current = byId("number").value === "" ? Infinity : Number(byId("number").value);
  const step = pick(steps, current);
  location.hash = linkTo(step === undefined ? place : { ...place, step });
}

function listen() {
  const nearest = (steps, current) => steps.findLast((step) => step <= current) ?? steps[0];
  byId("run").onchange = byId("kind").onchange = () => moveTo(nearest);
  byId("earlier").onclick = () => moveTo((steps, current) => nearest(steps, current - 1));
  byId("later").onclick = () => moveTo((steps, current) => steps.find((step) => step > current) ?? steps.at(-1));
  byId("choice").onsubmit = (event) => {
    event.preventDefault();
    moveTo((_, current) => current);
  };
  byId("metric").onchange = () => showAnyMetric(overview.runs);
  for (const button of document.querySelectorAll("nav button")) {
    button.onclick = () => byId(button.dataset.to).scrollIntoView();
  }
  addEventListener("hashchange", showPlace);
}

async function follow() {
  let lastContact = new Date();
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
    if (document.hidden) continue;
    let notice = "";
    try {
      if (JSON.stringify(await source.stamp()) !== JSON.stringify(overview.stamp)) {
        overview = await source.overview();
        showOverview();
      }
      lastContact = new Date();
    } catch (error) {
      notice = `No news from baton view since ${lastContact.toLocaleTimeString("en-GB")}: ${error.message}`;
    }
    byId("notice").textContent = visible(notice);
    document.body.classList.toggle("stale", Boolean(notice));
  }
}

async function start() {
  overview = await firstOverview;
  byId("run").replaceChildren(...overview.runs.map((run, index) => make("option", { value: index }, run.name)));
  byId("run").hidden = overview.runs.length === 1;
  listen();
  showOverview();
  showPlace();
  if (source.isLive) await follow();
}

start().catch((error) => {
  byId("notice").textContent = visible(error.message);
});
