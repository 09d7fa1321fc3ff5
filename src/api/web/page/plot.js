// Draws a line plot.

import { element } from "./dom.js";
import { duration } from "./format.js";
import { card } from "./widgets.js";

const [WIDTH, HEIGHT] = [380, 142];
const [LEFT, RIGHT, TOP, BOTTOM] = [52, 376, 8, 122];

/**
 * A card that plots `fields` of `points` against time, and gives their latest values.
 * @param {string} title
 * @param {Point[]} points
 * @param {(keyof Point)[]} fields
 * @param {(value: number) => string} format
 */
export function plot(title, points, fields, format) {
  const [first, last] = [points[0], points.at(-1)];
  if (!first || !last || first === last) {
    return card(title, null, canvas(title, label(WIDTH / 2, HEIGHT / 2, "middle", "Measuring…")));
  }
  const most = 2 * Math.ceil(Math.max(1, ...points.flatMap((point) => fields.map((field) => point[field]))) / 2);
  const x = (/** @type {number} */ time) => LEFT + ((RIGHT - LEFT) * (time - first.time)) / (last.time - first.time);
  const y = (/** @type {number} */ value) => BOTTOM - ((BOTTOM - TOP) * value) / most;

  const levels = [0, most / 2, most].map((value) => [
    element("line", { x1: LEFT, x2: RIGHT, y1: y(value), y2: y(value) }),
    label(LEFT - 6, y(value) + 4, "end", format(value)),
  ]);
  const times = [
    label(LEFT, HEIGHT - 4, "start", `${duration((last.time - first.time) / 1000)} ago`),
    label(RIGHT, HEIGHT - 4, "end", "now"),
  ];
  const lines = fields.map((field, index) => {
    const corners = points.map((point) => `${x(point.time).toFixed(1)},${y(point[field]).toFixed(1)}`);
    return element("polyline", { class: `series-${index}`, points: corners.join(" ") });
  });
  const legend = fields.map((field, index) =>
    element("span", { class: `series-${index}` }, fields.length > 1 && `${field} `, format(last[field])),
  );
  return card(title, legend, canvas(title, [levels, times, lines]));
}

/**
 * @param {string} title
 * @param {Content} content
 */
function canvas(title, content) {
  return element("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `Plot: ${title}` }, content);
}

/**
 * @param {number} x
 * @param {number} y
 * @param {string} anchor
 * @param {string} text
 */
function label(x, y, anchor, text) {
  return element("text", { x, y, "text-anchor": anchor }, text);
}
