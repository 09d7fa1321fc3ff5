// Asks for a token.

import { field } from "../dialog.js";
import { element, form } from "../dom.js";
import { refresh } from "../poll.js";
import { setToken } from "../session.js";
import { card, note } from "../widgets.js";

export function signInView() {
  /** @param {Record<string, string>} values */
  function signIn({ token = "" }) {
    setToken(token.trim());
    refresh();
  }
  // Other characters cannot be sent in a header.
  const input = field("Token", "token", { type: "password", required: true, pattern: "\\s*[!-~]+\\s*" });
  const hint = note("It needs the right read, or admin to make changes. It is forgotten when you close this tab.");
  const submit = element("button", { class: "primary" }, "Sign in");
  return element("div", { class: "narrow" }, card("Sign in", null, form("sign-in", signIn, input, hint, submit)));
}
