// One step's groups, the best and the worst first, and each group's conversations.

let latestStepRequest = 0;

const textBlock = (className, ...children) => make("p", { className: `text ${className}`, dir: "auto" }, ...children);
const highestFirst = (first, second) => (second ?? -Infinity) - (first ?? -Infinity) || 0;

function promptBlock(title, prompt) {
  return make("details", {}, make("summary", { className: "faint" }, title), textBlock("prompt", prompt));
}

// What the policy wrote has the colour of its weights' step. What the environment added is grey.
function turnElement({ text, version, step, replica }) {
  if (version === null || version === undefined) return make("span", { className: "faint" }, text);
  return coloured(make("mark", { title: visible(`weights of step ${step}, version ${version}, on ${replica}`) }, text), colourOf(step));
}

function sampleElement(sample, rank, isFirst, isChosen) {
  const facts = [
    `sample ${sample.sample}`,
    sample.role && `role ${sample.role}`,
    ...Object.entries(sample.reward_parts ?? {}).map(([name, value]) => `${name} ${figure(value)}`),
    sample.advantage !== null && `advantage ${figure(sample.advantage)}`,
    sample.length !== null && `${figure(sample.length)} tokens`,
    sample.seconds !== null && duration(sample.seconds),
    sample.stop_reason && `ended by ${sample.stop_reason}`,
  ].filter(Boolean);
  return make(
    "div",
    { className: isChosen ? "sample chosen" : "sample" },
    make("b", {}, `${rank}reward ${figure(sample.reward)} `),
    make("small", {}, ...facts.flatMap((fact, index) => [index ? ", " : "", make("bdi", {}, fact)])),
    sample.failure && textBlock("failure", sample.failure),
    !isFirst && sample.prompt && promptBlock("Its own prompt", sample.prompt),
    textBlock("response", ...(sample.turns ?? []).map(turnElement)),
  );
}

function groupBody(samples, chosenSample) {
  const [first] = samples;
  const ordered = samples.toSorted((one, other) => highestFirst(one.reward, other.reward));
  const worst = ordered.findLast((sample) => sample.reward !== null);
  const hasSpread = worst && worst.reward < ordered[0].reward;
  if (hasSpread) ordered.splice(1, 0, ...ordered.splice(ordered.indexOf(worst), 1));
  const ranks = hasSpread ? ["best: ", "worst: "] : [];
  const turns = samples.flatMap((sample) => sample.turns ?? []);
  const steps = [...new Set(turns.map((turn) => turn.step))].filter(Number.isInteger).sort((one, other) => one - other);
  const elements = ordered.map((sample, index) => sampleElement(sample, ranks[index] ?? "", sample === first, sample.sample === chosenSample));
  return make(
    "div",
    {},
    first.question && textBlock("question", first.question),
    first.ground_truth && textBlock("question", make("small", {}, "Ground truth: "), make("bdi", {}, first.ground_truth)),
    first.prompt && promptBlock("The whole prompt", first.prompt),
    make("small", {}, ...steps.map((step) => coloured(make("span", { className: "key" }, `weights of step ${step}`), colourOf(step)))),
    make("div", { className: "samples" }, ...elements),
  );
}

function groupElement(place, line, rank) {
  const facts = [
    `group ${line.group}`,
    line.dataset,
    line.row !== null && `row ${line.row}`,
    line.failed && `${line.failed} of ${line.samples} failed`,
    line.dropped && `dropped: ${line.dropped}`,
  ].filter(Boolean);
  const summary = make(
    "summary",
    {},
    make("b", {}, line.mean === null ? "no reward" : `${rank}mean ${figure(line.mean)}, ${figure(line.min)} to ${figure(line.max)}`),
    make("bdi", { className: "faint" }, facts.join(", ")),
    make("bdi", {}, line.question),
  );
  const element = make("details", { className: "group" }, summary);
  const isChosen = line.group === place.group;
  async function fill() {
    try {
      element.append(groupBody(await source.group(place, line.group), isChosen ? place.sample : null));
    } catch (error) {
      element.append(textBlock("failure", error.message));
    }
    // A long question has its point at the end.
    const question = element.querySelector(".question");
    if (question) question.scrollTop = question.scrollHeight;
    if (isChosen) (element.querySelector(".chosen") ?? element).scrollIntoView({ block: "center" });
  }
  element.addEventListener("toggle", fill, { once: true });
  return element;
}

function groupElements(place, { groups, count, has_text }) {
  const lines = [...groups.slice(0, 2), ...groups.slice(2).sort((one, other) => highestFirst(one.mean, other.mean))];
  const ranks = count > 1 ? ["best: ", "worst: "] : [];
  const elements = lines.map((line, index) => {
    const element = groupElement(place, line, ranks[index] ?? "");
    element.open = place.group === null ? index < 2 : line.group === place.group;
    return element;
  });
  const notes = [
    groups.length < count ? `${groups.length} of its ${count} groups are in this file.` : `Groups: ${count}.`,
    !has_text && "They have no text: see logging.rollouts_gigabytes and logging.samples.",
  ];
  return [make("p", {}, make("b", {}, `Step ${place.step}. `), notes.filter(Boolean).join(" ")), ...elements];
}

async function showStep(place) {
  const request = ++latestStepRequest;
  let elements;
  try {
    elements = place.step === null ? [] : groupElements(place, await source.step(place));
  } catch (error) {
    elements = [textBlock("failure", error.message)];
  }
  if (request === latestStepRequest) byId("groups").replaceChildren(...elements);
}

function showCoverage(run, place) {
  const kept = run.kept[place.kind];
  const notes = [];
  if (!kept.length) notes.push(`The run has kept no rollouts of its ${place.kind}.`);
  else if (source.isLive) notes.push("Click on a chart to open that step.");
  else notes.push(`This file has the best and worst groups of ${source.includedSteps(place).length} of ${kept.length} steps; baton view has all groups of all.`);
  if (run.without_text_up_to !== null) {
    notes.push(`Steps up to ${run.without_text_up_to} have no text: see logging.rollouts_gigabytes and logging.samples.`);
  }
  byId("coverage").textContent = notes.join(" ");
}
