// Ways to make elements from data, for both pages. Text only ever becomes text nodes.
"use strict";

const report = JSON.parse(document.getElementById("data").textContent);

const byId = (id) => document.getElementById(id);
const sum = (numbers) => numbers.reduce((a, b) => a + (b ?? 0), 0);
const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b ?? 0), 0);
const floorOf = (step) => step.floor?.microseconds ?? null;

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(node.style, value);
    else node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) {
    if (child !== null && child !== undefined && child !== false) node.append(child);
  }
  return node;
}

const html = (tag, attributes = {}, ...children) =>
  filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Control characters and those that reverse the direction of text are spelled out.
const shown = (text) =>
  text.replace(/[\p{Cc}\p{Cf}]/gu, (c) => `\\u{${c.codePointAt(0).toString(16)}}`);

function scaled(number, base, units) {
  let power = 0;
  while (power < units.length - 1 && number >= base ** (power + 1)) power += 1;
  const value = number / base ** power;
  const digits = Number.isInteger(value) || value >= 100 ? 0 : value >= 10 ? 1 : 2;
  return `${value.toFixed(digits)} ${units[power]}`.trim();
}

const duration = (us) =>
  us === null ? "–" : us > 0 && us < 0.01 ? "<0.01 µs" : scaled(us, 1000, ["µs", "ms", "s"]);
const size = (bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
const amount = (number) => scaled(number, 1000, ["", "k", "M", "G", "T"]);
const percent = (share) => `${(100 * share).toFixed(3)}%`;
const typeName = (dtype) => dtype.replace("bfloat", "bf").replace(/^float(\d+)$/, "fp$1");
const shapeOf = (tensor) => `[${tensor.shape.join(", ")}]`;

const counted = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;

// Exporters name a node by its path, whose end says the most, from the number of its layer on.
function lastParts(name) {
  const parts = name.split("/");
  const numbered = parts.slice(0, -1).findIndex((part) => /\d$/.test(part));
  return parts.slice(Math.max(0, Math.min(parts.length - 3, numbered < 0 ? Infinity : numbered))).join("/");
}

const section = (title, ...content) => [html("h3", {}, title), ...content];
const remark = (text) => html("p", { class: "faint" }, text);
const bullets = (items) => html("ul", {}, items.map((item) => html("li", {}, item)));
const cell = (kind, ...content) => html("td", { class: kind }, ...content);
const listed = (items) => items.flatMap((item, i) => (i ? [", ", item] : [item]));
const heads = (...titles) => html("tr", {}, titles.map((title) => html("th", {}, title)));

function facts(pairs) {
  return html("dl", {}, pairs.filter(([, value]) => value && value.length !== 0)
    .map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]));
}

function showInPanel(title, ...content) {
  const panel = byId("details");
  const hadFocus = panel.contains(document.activeElement);
  panel.replaceChildren(html("div", {}, html("h2", {}, title), content));
  panel.scrollTop = 0;
  if (hadFocus) panel.focus({ preventScroll: true });
}

const targetOf = ({ target, architecture }) =>
  architecture && architecture !== target ? `${target} (${architecture})` : target;

function floorText(step) {
  if (!step.floor) return null;
  const cause = {
    loop: "for each trip, as the sum of the steps inside", if: "for the cheaper branch",
  }[step.kind] ?? `set by ${step.floor.bound}`;
  return `${duration(step.floor.microseconds)}, ${cause}`;
}

const KINDS = { matrix: "matmul, conv", attention: "attention, sampling", rows: "reductions", other: "other" };

function kindOf(step) {
  const ops = step.name.split(/\+| #/);
  if (ops.includes("attention") || ops.includes("sample")) return "attention";
  if (step.operand_type) return "matrix";
  return ops.some((op) => /^(reduce_|softmax|normalize|scan|sort)/.test(op)) ? "rows" : "other";
}

function precisionOf(step) {
  const stored = [...new Set(step.outputs.map((tensor) => typeName(tensor.dtype)))].join(", ");
  const multiplied = step.operand_type && typeName(step.operand_type);
  return multiplied && multiplied !== stored ? `${multiplied} → ${stored}` : stored;
}

// A bar for a time, with a mark at its floor.
function meter(time, floor, most) {
  const width = percent((time ?? floor ?? 0) / (most || 1));
  const marked = time !== null && floor !== null;
  return html("div", { class: "meter" },
    html("div", { class: time === null ? "bar unmeasured" : "bar", style: { width } }),
    marked && html("div", { class: "mark", style: { left: percent(floor / (most || 1)) } }));
}
