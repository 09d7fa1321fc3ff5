// Elements, tables and plots. Text enters the page only as text nodes, never as markup.

const SVG = new Set(["svg", "polyline", "line", "text"]);

export function element(name, attributes, ...children) {
  const node = SVG.has(name)
    ? document.createElementNS("http://www.w3.org/2000/svg", name)
    : document.createElement(name);
  for (const [attribute, value] of Object.entries(attributes)) {
    if (value !== undefined) node.setAttribute(attribute, value);
  }
  node.append(...children.flat().filter((child) => child != null));
  return node;
}

/** Users' text, with what would hide or reorder it made visible. */
export function quoted(text) {
  const escape = (c) => `\\u{${c.codePointAt(0).toString(16)}}`;
  return element("bdi", {}, text.replace(/[\p{Cc}\p{Bidi_Control}\u2028\u2029]/gu, escape));
}

export const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;
export const brief = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;

export function duration(seconds) {
  if (seconds === 0) return "0s";
  if (seconds < 1) return `${Math.round(seconds * 1000)}ms`;
  const units = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]];
  const [size, unit] = units.find(([size]) => seconds >= size);
  return `${+(seconds / size).toFixed(1)}${unit}`;
}

export const card = (title, ...content) => element("section", {}, title && element("h2", {}, title), ...content);
export const row = (...cards) => element("div", { class: "row" }, cards);
export const note = (text) => element("p", { class: "faint" }, text);

export function facts(pairs, kind) {
  const pair = ([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value));
  return element("dl", { class: kind }, pairs.map(pair));
}

/** Each column is `[heading, cell, class]`, where `cell` makes the content from an item. */
export function table(items, columns, ifEmpty) {
  if (items.length === 0) return note(ifEmpty);
  const head = columns.map(([heading, , kind]) => element("th", { class: kind }, heading));
  const cells = (item) => columns.map(([, cell, kind]) => element("td", { class: kind }, cell(item)));
  return element("table", {}, element("tr", {}, head), items.map((item) => element("tr", {}, cells(item))));
}

/** A card that plots `fields` of `points` against their `time`. */
export function plot(title, points, fields, format) {
  const latest = (field, index) =>
    element("span", { class: `series-${index}` }, fields.length > 1 ? `${field} ` : "", format(points.at(-1)[field]));
  if (points.length < 2) return card(title, note("Measuring…"));

  const [left, right, top, bottom] = [52, 376, 8, 122];
  const [start, end] = [points[0].time, points.at(-1).time];
  const most = 2 * Math.ceil(Math.max(1, ...points.flatMap((point) => fields.map((field) => point[field]))) / 2);
  const x = (time) => left + ((right - left) * (time - start)) / (end - start || 1);
  const y = (value) => bottom - ((bottom - top) * value) / most;
  const label = (x, y, anchor, text) => element("text", { x, y, "text-anchor": anchor }, text);
  const level = (value) => [
    element("line", { x1: left, x2: right, y1: y(value), y2: y(value) }),
    label(left - 6, y(value) + 4, "end", format(value)),
  ];
  const line = (field, index) =>
    element("polyline", { class: `series-${index}`, points: points.map((p) => `${x(p.time)},${y(p[field])}`).join(" ") });

  const svg = element("svg", { viewBox: "0 0 380 142", role: "img", "aria-label": title },
    [0, most / 2, most].flatMap(level),
    label(left, 138, "start", `${duration((end - start) / 1000)} ago`),
    label(right, 138, "end", "now"),
    fields.map(line));
  return card([title, ...fields.map(latest)], svg);
}
