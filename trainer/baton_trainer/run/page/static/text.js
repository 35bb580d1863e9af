// All text enters the page through `make`, as text nodes and never as markup.

const COLOURS = ["#3b82d6", "#e08a1e", "#2fa36b", "#c257b0", "#d6544a", "#2aa7b5", "#8a6fd1", "#8c8c3a"];
// These characters are unseen, or reorder the text around them.
const CONTROLS = /[\0-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u202a-\u202e\u2066-\u2069\ufeff]/g;

const byId = (id) => document.getElementById(id);
const colourOf = (index) => COLOURS[index % COLOURS.length];

function visible(text) {
  const code = (character) => character.charCodeAt(0).toString(16).toUpperCase().padStart(4, "0");
  return text.replace(CONTROLS, (character) => `⟨U+${code(character)}⟩`);
}

// The charts read some HTML in their labels.
function chartLabel(text) {
  return visible(text).replace(/[&<>%$]/g, (character) => `&#${character.charCodeAt(0)};`);
}

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  const present = children.filter((child) => child || child === 0);
  element.append(...present.map((child) => (child instanceof Node ? child : visible(String(child)))));
  return element;
}

function coloured(element, colour) {
  element.style.setProperty("--colour", colour);
  return element;
}

function tableRow(head, cells) {
  return make("tr", {}, make("th", {}, head), ...cells.map((cell) => make("td", {}, cell)));
}

function figure(value) {
  if (value === null || value === undefined) return "none";
  const digits = Math.abs(value) >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 4 };
  return value.toLocaleString("en", digits);
}

function duration(seconds) {
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

// A place is a run's index, a kind and a step, and perhaps a group and a sample. The address holds the chosen one.
const linkTo = (place) => `#${new URLSearchParams(place)}`;

function chosenPlace() {
  const given = new URLSearchParams(location.hash.slice(1));
  const number = (name) => (/^\d+$/.test(given.get(name)) ? Number(given.get(name)) : null);
  const kind = given.get("kind") === "validation" ? "validation" : "training";
  return { run: number("run") ?? 0, kind, step: number("step"), group: number("group"), sample: number("sample") };
}
