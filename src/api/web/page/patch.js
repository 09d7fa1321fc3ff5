// Redraws by changing only what differs, so that the focus, the selection, typed text and scroll positions survive.

import { handlers, nodes } from "./dom.js";

/**
 * Makes `content` the children of `parent`. An old child is reused for a new one with the same name and `data-id`, so
 * the focus stays on its row when rows move.
 * @param {Element} parent
 * @param {Content} content
 */
export function patch(parent, content) {
  const unused = Map.groupBy([...parent.childNodes], identity);
  const children = nodes(content).map((wanted) => {
    const old = unused.get(identity(wanted))?.shift();
    return old ? update(old, wanted) : wanted;
  });
  for (const node of [...unused.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const child of children) {
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
}

/** @param {Node} node */
function identity(node) {
  return node instanceof Element ? `${node.nodeName} ${node.getAttribute("data-id")}` : node.nodeName;
}

/**
 * @param {Node} old
 * @param {Node} wanted
 */
function update(old, wanted) {
  if (old instanceof Element && wanted instanceof Element) {
    for (const name of old.getAttributeNames()) if (!wanted.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of wanted.attributes)
      if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    const handler = handlers.get(wanted);
    if (handler) handlers.set(old, handler);
    patch(old, [...wanted.childNodes]);
  } else if (old.nodeValue !== wanted.nodeValue) {
    old.nodeValue = wanted.nodeValue;
  }
  return old;
}
