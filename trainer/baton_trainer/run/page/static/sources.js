// Where the page gets its data: from `baton view`, or from what `baton report` wrote into the file.

class ServerSource {
  isLive = true;

  async ask(path, parameters = {}) {
    const given = Object.entries(parameters).filter(([, value]) => value !== null);
    const reply = await fetch(`${path}?${new URLSearchParams(given)}`, { signal: AbortSignal.timeout(60_000) });
    const answer = await reply.json();
    if (!reply.ok) throw new Error(answer.error.message);
    return answer;
  }

  stamp() { return this.ask("stamp"); }
  overview() { return this.ask("overview"); }
  timeline(run) { return this.ask("timeline", { run }); }
  step({ run, kind, step }) { return this.ask("step", { run, kind, step }); }
  group({ run, kind, step }, group) { return this.ask("group", { run, kind, step, group }); }
  search({ run, kind }, text, before) { return this.ask("search", { run, kind, text, before }); }
}

class FileSource {
  isLive = false;

  constructor(content) {
    this.content = content;
  }

  async overview() { return this.content.overview; }
  async timeline(run) { return this.content.timelines[run]; }
  includedSteps({ run, kind }) { return Object.keys(this.content.steps[run][kind]).map(Number); }

  async step({ run, kind, step }) {
    const listed = this.content.steps[run][kind][step];
    if (!listed) throw new Error(`this file holds no groups of step ${step}`);
    if (listed.error) throw new Error(listed.error);
    return listed;
  }

  async group(place, group) {
    return (await this.step(place)).groups.find((line) => line.group === group).opened;
  }

  async search({ run, kind }, text, before) {
    const pattern = new RegExp(text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "iu");
    const hits = [];
    for (const step of this.includedSteps({ run, kind }).reverse()) {
      if (before !== null && step >= before) continue;
      for (const { group, opened } of this.content.steps[run][kind][step].groups ?? []) {
        for (const { sample, reward, turns } of opened) {
          const response = (turns ?? []).map((turn) => turn.text).join("");
          const found = pattern.exec(response) ?? pattern.exec(opened[0].question ?? "");
          if (!found) continue;
          const excerpt = found.input.slice(Math.max(found.index - 80, 0), found.index + text.length + 80);
          hits.push({ step, group, sample, reward, excerpt });
        }
      }
      if (hits.length >= 50) return { hits, count: hits.length, before: step };
    }
    return { hits, count: hits.length, before: null };
  }
}

const content = JSON.parse(byId("content").textContent);
const source = content ? new FileSource(content) : new ServerSource();
const firstOverview = source.overview();
