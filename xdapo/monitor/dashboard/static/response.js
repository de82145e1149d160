// One response in full: its verdict and its text, by weight version or turn by turn.

const MAX_MARKS = 500; // in one text
const ONLY_ON_SERVER = "This file holds only some samples. `xdapo dashboard` shows them all.";
// A response may have several, such as one that was cut off and judged all the same.
const VERDICTS = {
  right: (sample) => sample.correct === true,
  wrong: (sample) => sample.correct === false,
  "cut off": (sample) => sample.finish === "length",
  "no answer": (sample) => sample.answer === "",
  error: (sample) => sample.failed === true || sample.error != null,
  none: (sample) => sample.correct == null && !VERDICTS.error(sample),
};

function verdictsOf(sample) {
  const names = Object.keys(VERDICTS).filter((name) => VERDICTS[name](sample));
  return names.length > 1 ? names.filter((name) => name !== "none") : names;
}

// The stamp is in the address because an offset means nothing in a file that was written again.
function loadSample(slot, file, listing, entry) {
  return load(slot, `sample/${file}/${entry.offset}?${new URLSearchParams({ stamp: listing.stamp })}`);
}

// Returns the nodes of each of a text's pieces, with `search` marked even where it spans two.
function marked(pieces, search) {
  const text = pieces.join("");
  const pattern = new RegExp(search.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&").replaceAll(" ", "[ \\n]"), "giu");
  const matches = search ? [...text.matchAll(pattern)].slice(0, MAX_MARKS) : [];
  let end = 0;
  return pieces.map((piece) => {
    const nodes = [];
    let at = end;
    end += piece.length;
    for (const match of matches) {
      const from = Math.max(match.index, at), to = Math.min(match.index + match[0].length, end);
      if (from >= to) continue;
      nodes.push(text.slice(at, from), make("mark", {}, text.slice(from, to)));
      at = to;
    }
    return [...nodes, text.slice(at, end)];
  });
}

function sampleFacts(sample) {
  const list = facts([
    ["Verdict", verdictsOf(sample).join(", ")],
    ["Extracted answer", sample.answer === "" ? "none found" : sample.answer],
    ["Gold", sample.gold || null],
    ["Reward", amount(sample.reward)],
    ...Object.entries(sample.parts ?? {}).map(([name, value]) => [`Reward part: ${name}`, amount(value)]),
    ["Fate", sample.fate === "evaluated" ? null : sample.fate],
  ]);
  return [list, sample.error != null && [make("h3", {}, "Error"), make("pre", { className: "failure" }, sample.error)]];
}

function stretchesOf({ stretches }, search) {
  const label = ({ versions }) => versions.map(([version, tokens]) => `weights of step ${version}: ${tokens} tokens`).join(", ");
  const tint = (n) => (stretches.length > 1 ? `background: color-mix(in srgb, var(${colourVariable(n)}) 20%, transparent)` : "");
  const texts = marked(stretches.map((part) => part.text), search);
  const legend = stretches.map((part, n) => make("span", {}, stretches.length > 1 && swatch(n), label(part)));
  return [
    make("div", { className: "title" }, make("h3", {}, "Response"), make("span", { className: "legend" }, legend)),
    stretches.every((part) => !part.text)
      ? quiet("The response is empty.")
      : make("pre", { className: "response" }, stretches.map((part, n) => make("span", { style: tint(n), title: label(part) }, texts[n]))),
  ];
}

function turnsOf({ turns }, search) {
  const block = (turn, n) => [
    turn.sequence !== (turns[n - 1]?.sequence ?? 0) &&
      make("p", { className: "sequence" }, "A new sequence starts: the model sees only what follows"),
    make("div", { className: turn.role === "assistant" ? "turn own" : "turn" },
      make("div", { className: "title" }, make("b", {}, turn.role), turn.reward != null && make("span", { className: "reward" }, `reward ${amount(turn.reward)}`)),
      make("pre", {}, marked([turn.text], search))),
  ];
  return [make("h3", {}, "Episode"), turns.map(block)];
}

function problemOf(sample, search) {
  return sample.problem ? [make("h3", {}, "Problem"), make("pre", {}, marked([String(sample.problem)], search))] : [];
}

function responseOf(sample, search) {
  return [
    sample.turns ? turnsOf(sample, search) : stretchesOf(sample, search),
    sample.is_shortened && quiet("Long texts are shortened in this file. `xdapo dashboard` shows them whole."),
  ];
}

// Returns what to say in place of a sample that `loadSample` has not given.
const whyNoSample = (sample) => quiet(sample === undefined ? "Loading…" : saved ? ONLY_ON_SERVER : "That file has changed.");
