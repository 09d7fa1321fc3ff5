// Builds elements. Text enters the page only as text nodes and attribute values, never as markup.

const SVG = new Set(["svg", "polyline", "line", "text"]);

/**
 * What each button does. It is kept apart from the element's listener, so that a redraw can replace it.
 * @type {WeakMap<Node, () => unknown>}
 */
export const handlers = new WeakMap();

/**
 * @param {string} name
 * @param {Record<string, string | number | boolean | undefined>} attributes Those that are false or undefined are left out.
 * @param {Content[]} content
 * @returns {Element}
 */
export function element(name, attributes, ...content) {
  const node = SVG.has(name)
    ? document.createElementNS("http://www.w3.org/2000/svg", name)
    : document.createElement(name);
  for (const [attribute, value] of Object.entries(attributes)) {
    if (value !== undefined && value !== false) node.setAttribute(attribute, value === true ? "" : String(value));
  }
  node.append(...nodes(content));
  return node;
}

/**
 * @param {Content} content
 * @returns {Node[]}
 */
export function nodes(content) {
  if (Array.isArray(content)) return content.flatMap(nodes);
  if (!content) return [];
  return [typeof content === "string" ? document.createTextNode(content) : content];
}

/**
 * @param {string} label
 * @param {() => unknown} onClick
 * @param {"primary" | "danger"} [kind]
 */
export function button(label, onClick, kind) {
  const node = element("button", { type: "button", class: kind, "data-id": label }, label);
  handlers.set(node, onClick);
  node.addEventListener("click", (event) => {
    // The second half of a double click could land on the button that has taken this one's place.
    if (/** @type {MouseEvent} */ (event).detail < 2) handlers.get(node)?.();
  });
  return node;
}

/**
 * The form is never sent by the browser, so its values cannot end up in an address.
 * @param {string} id Forms with different ids do not keep each other's input through a redraw.
 * @param {(values: Record<string, string>) => unknown} onSubmit
 * @param {Content[]} content
 */
export function form(id, onSubmit, ...content) {
  const node = /** @type {HTMLFormElement} */ (element("form", { "data-id": id, autocomplete: "off" }, content));
  node.addEventListener("submit", (event) => {
    event.preventDefault();
    onSubmit(Object.fromEntries([...new FormData(node)].map(([name, value]) => [name, String(value)])));
  });
  return node;
}

/** @param {string} id An element of `index.html`. */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));
