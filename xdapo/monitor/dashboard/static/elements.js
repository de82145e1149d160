"use strict";
// Builds the page's elements. Text from a run enters the page only through `make` and `fill`.

const PAGE_ROWS = 100; // of a table, until more are asked for

const $ = (id) => document.getElementById(id);

// Terminal codes, and marks that would reorder the text, are shown and not obeyed.
function visible(text) {
  return String(text).replace(/[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g, (mark) => {
    const code = mark.charCodeAt(0);
    return code < 32 ? String.fromCharCode(0x2400 + code) : `\\u${code.toString(16).padStart(4, "0")}`;
  });
}

function asNodes(children) {
  const present = children.flat(Infinity).filter((child) => child != null && child !== false);
  return present.map((child) => (child instanceof Node ? child : new Text(visible(child))));
}

// A `key` names an element that can have the focus, so that `fill` finds it again.
function make(tag, { key, ...properties }, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  if (key != null) element.dataset.key = key;
  for (const node of asNodes(children)) element.append(node);
  return element;
}

// Replaces a box's content, and keeps the focus. Equal content stays, with any selected text.
function fill(box, ...children) {
  const nodes = asNodes(children), old = box.childNodes;
  if (nodes.length === old.length && nodes.every((node, n) => node.isEqualNode(old[n]))) return;
  const key = focusedKey(box);
  box.replaceChildren(...nodes);
  if (key != null) box.querySelector(`[data-key="${CSS.escape(key)}"]`)?.focus({ preventScroll: true });
}

const focusedKey = (box) => (box.contains(document.activeElement) ? document.activeElement.dataset.key : undefined);
const quiet = (...children) => make("p", { className: "quiet" }, children);
const swatch = (index) => make("i", { className: "swatch", style: `background: var(${colourVariable(index)})` });
const colourVariable = (index) => `--c${index % 10}`;

function toggle(key, isPressed, onclick, ...children) {
  return make("button", { key, onclick, ariaPressed: String(isPressed) }, children);
}

function table(headings, rows) {
  const head = headings.map((item) => (item instanceof Node ? item : make("th", {}, item)));
  return make("table", {}, make("thead", {}, make("tr", {}, head)), make("tbody", {}, rows));
}

function choosableRow(key, isOpen, open, ...cells) {
  const onkeydown = (event) => event.key === "Enter" && open();
  return make("tr", { key, tabIndex: 0, className: isOpen ? "choosable open" : "choosable", onclick: open, onkeydown }, cells);
}

// Shows a long table a page at a time, and always as far as the last item that `isInUse`.
// It starts again at the top when `subject` changes.
function fillTable(box, { subject, headings, items, row, empty, isInUse }) {
  if (box.subject !== subject) Object.assign(box, { subject, shown: PAGE_ROWS, scrollTop: 0 });
  box.shown = Math.max(box.shown, items.findLastIndex(isInUse) + 1);
  if (!items.length) return fill(box, quiet(empty));
  const more = () => {
    box.shown += 5 * PAGE_ROWS;
    fillTable(box, box.content);
  };
  box.content = { subject, headings, items, row, empty, isInUse };
  const button = make("button", { key: "more", onclick: more }, `Show more of the ${items.length}`);
  fill(box, table(headings, items.slice(0, box.shown).map(row)), items.length > box.shown && make("p", {}, button));
}

function facts(pairs) {
  const known = pairs.filter(([, value]) => value != null);
  return make("dl", {}, known.map(([name, value]) => make("div", {}, make("dt", {}, name), make("dd", {}, value))));
}

// Gives a menu its [value, label] options. Returns `wanted` if it is one, or else the default.
function offer(select, options, wanted, fallback = options[0]?.[0]) {
  fill(select, options.map(([value, label]) => make("option", { value }, label)));
  const chosen = String(options.some(([value]) => String(value) === wanted) ? wanted : fallback ?? "");
  if (select.value !== chosen) select.value = chosen; // setting it would disturb an open menu
  return chosen;
}
