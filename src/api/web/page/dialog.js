// Runs actions: at once, or after a dialog that asks for input or for confirmation.

import { button, element, form } from "./dom.js";
import { messageOf } from "./format.js";
import { announce, announceFailure } from "./notice.js";
import { refresh } from "./poll.js";
import { toolbar } from "./widgets.js";

/**
 * Runs an action that needs no confirmation.
 * @param {() => Promise<Content>} action Returns what to announce.
 */
export async function perform(action) {
  await action().then(announce, announceFailure);
  refresh();
}

/**
 * Runs an action once the visitor has confirmed it. If it fails, the dialog shows why and keeps what was typed.
 * @param {object} question
 * @param {string} question.title
 * @param {Content} question.content Text, and fields whose values `action` gets.
 * @param {string} question.confirm The button's label.
 * @param {boolean} [question.destroys]
 * @param {(values: Record<string, string>) => Promise<Content>} question.action Returns what to announce.
 */
export function ask({ title, content, confirm, destroys, action }) {
  const problem = element("p", { role: "alert", class: "warning" });
  const submit = element("button", { class: destroys ? "danger primary" : "primary" }, confirm);
  /** @param {Record<string, string>} values */
  async function onSubmit(values) {
    if (submit.ariaDisabled) return;
    submit.ariaDisabled = "true";
    problem.replaceChildren();
    try {
      announce(await action(values));
      dialog.close();
    } catch (error) {
      if (dialog.open) problem.replaceChildren(messageOf(error));
      else announceFailure(error);
    }
    submit.ariaDisabled = null;
    refresh();
  }
  // Cancel comes first, so that it has the focus in a dialog without fields, and a second Enter destroys nothing.
  const cancel = button("Cancel", () => dialog.close());
  const dialog = open(title, form(title, onSubmit, content, problem, toolbar(cancel, submit)));
}

/**
 * @param {string} title
 * @param {Content} content
 */
export function show(title, content) {
  const dialog = open(title, [content, toolbar(button("Close", () => dialog.close()))]);
}

export function closeDialogs() {
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
}

/**
 * @param {string} title
 * @param {Content} content
 */
function open(title, content) {
  closeDialogs();
  const heading = element("h2", {}, title);
  const dialog = /** @type {HTMLDialogElement} */ (element("dialog", { "aria-label": title }, heading, content));
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/** @param {Content[]} content */
export const paragraph = (...content) => element("p", {}, content);

/**
 * @param {Content} label
 * @param {string} name
 * @param {Record<string, string | boolean | undefined>} [attributes]
 */
export function field(label, name, attributes) {
  const input = element("input", { name, spellcheck: "false", autocapitalize: "off", ...attributes });
  return element("label", {}, element("span", {}, label), input);
}
