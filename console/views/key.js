// Asks for an operator's or a team's key, in place of the view that needs one.

import { key } from "../api.js";
import { code, el, fill, notice, remark } from "../dom.js";

/** @param {HTMLElement} main @param {Error} problem @param {() => unknown} onGiven */
export function askForKey(main, problem, onGiven) {
  // A header can hold nothing else, and a pasted key often brings spaces along.
  const input = el("input", {
    type: "password",
    required: true,
    autocomplete: "off",
    pattern: "\\s*[!-~]+\\s*",
  });
  const form = el(
    "form",
    "card stack narrow",
    el("h1", {}, "Operator key"),
    remark("It stays in this tab. To get one, add what this prints to the settings:"),
    code("ackgate key NAME --operator"),
    remark("Or, for some subscriptions alone:"),
    code("ackgate key NAME --operate 'billing*'"),
    key.get() && notice("bad", problem.message),
    el("label", {}, "Key", input),
    el("button", "good", "Open the console"),
  );
  form.onsubmit = (event) => {
    event.preventDefault();
    key.set(input.value.trim().replace(/^ACKGATE_KEY=/, ""));
    onGiven();
  };
  fill(main, form);
  input.focus();
}
