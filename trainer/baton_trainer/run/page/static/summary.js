// The table at the top: each run's results, its extremes, and the settings that differ.

const TIMES = { "time/trainer_wait": "waiting", "time/train": "training", "time/publish": "updating weights" };

const numbersOf = (columns, key) => (columns[key] ?? []).filter((value) => value !== null);
const totalOf = (run, key) => numbersOf(run.training, key).reduce((sum, value) => sum + value, 0);

function firstAndLast(columns, key) {
  const values = numbersOf(columns, key);
  return values.length ? `${figure(values[0])} → ${figure(values.at(-1))}` : "";
}

function trainersTime(run) {
  const total = Object.keys(TIMES).reduce((sum, key) => sum + totalOf(run, key), 0);
  if (!total) return "";
  const shares = Object.entries(TIMES).map(([key, name]) => `${name} ${Math.round((100 * totalOf(run, key)) / total)}%`);
  return `${duration(total)}: ${shares.join(", ")}`;
}

function extremeOf(run, index, title) {
  const extreme = run.extremes.find((extreme) => extreme.title === title);
  return extreme && make("span", {}, `${figure(extreme.value)} in `, placeLink({ run: index, kind: "training", step: extreme.step }, `step ${extreme.step}`));
}

function showSummary({ runs, differences }) {
  const rows = [];
  function add(title, cellOf) {
    const cells = runs.map(cellOf);
    if (cells.some(Boolean)) rows.push(tableRow(title, cells));
  }
  if (runs.length > 1) add("", (run, index) => coloured(make("b", { className: "key" }, run.name), colourOf(index)));
  add("steps", (run) => figure(run.training.step.at(-1) ?? 0));
  add("reward, first and last", (run) => firstAndLast(run.training, "reward/mean"));
  add("held-out reward, first and last", (run) => firstAndLast(run.validation, "reward/mean"));
  add("loss, first and last", (run) => !run.training["reward/mean"] && firstAndLast(run.training, "loss"));
  add("held-out loss, first and last", (run) => firstAndLast(run.validation, "loss"));
  add("time in steps", trainersTime);
  for (const title of new Set(runs.flatMap((run) => run.extremes.map((extreme) => extreme.title)))) {
    add(title, (run, index) => extremeOf(run, index, title));
  }
  rows.push(...differences.map(([key, ...values]) => tableRow(key, values)));
  byId("summary").firstElementChild.replaceChildren(...rows);
  byId("name").replaceChildren(visible(runs.map((run) => run.name).join(" and ")));
}
