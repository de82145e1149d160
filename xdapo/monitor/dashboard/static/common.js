"use strict";
// What all parts of the page share. Text from a run enters the page only through `make`.

const $ = (id) => document.getElementById(id);
const saved = JSON.parse($("saved").textContent); // null on the live page

async function get(address) {
  if (saved) return saved[address] ?? null;
  const response = await fetch(`api/${address}`);
  return response.ok ? response.json() : null;
}

// Terminal codes, and marks that would reorder the text, are shown and not obeyed.
function visible(text) {
  return String(text).replace(/[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g, (mark) => {
    const code = mark.charCodeAt(0);
    return code < 32 ? String.fromCharCode(0x2400 + code) : `\\u${code.toString(16).padStart(4, "0")}`;
  });
}

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  const present = children.flat().filter((child) => child != null && child !== false);
  element.append(...present.map((child) => (child instanceof Node ? child : visible(child))));
  return element;
}

function table(headings, rows) {
  const head = headings.map((item) => (item instanceof Node ? item : make("th", {}, item)));
  return make("table", {}, make("thead", {}, make("tr", {}, head)), make("tbody", {}, rows));
}

function facts(pairs) {
  const known = pairs.filter(([, value]) => value != null);
  return make("dl", {}, known.map(([k, v]) => make("div", {}, make("dt", {}, k), make("dd", {}, v))));
}

// Keeps the choice where it still exists, and an open menu where nothing has changed.
function offer(select, options) {
  const key = JSON.stringify(options), chosen = select.value;
  if (select.dataset.key === key) return;
  select.dataset.key = key;
  select.replaceChildren(...options.map(([value, label]) => make("option", { value }, label)));
  if (options.some(([value]) => String(value) === chosen)) select.value = chosen;
}

const theme = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const colour = (index) => theme(`c${index % 6}`);
const swatch = (index) => make("i", { className: "swatch", style: `background: var(--c${index % 6})` });

const percent = (share) => (share == null ? null : `${(100 * share).toFixed(1)}%`);
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const amount = (value) => (value == null ? null : compact.format(value));
const moment = (seconds) => new Date(1000 * seconds).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" });

function duration(seconds) {
  if (seconds == null) return null;
  if (seconds < 100) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  if (seconds < 6000) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${(seconds / 3600).toFixed(1)} h` : `${(seconds / 86400).toFixed(1)} days`;
}
