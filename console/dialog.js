// The dialog in which each change is confirmed, and then reported on.

import { button, el, fill, notice } from "./dom.js";
import { keepFocus } from "./update.js";

/** @import { Child } from "./dom.js" */

export function openDialog() {
  const opener = document.activeElement;
  const dialog = el("dialog", "card");
  dialog.onclose = () => (dialog.remove(), keepFocus(opener));
  document.body.append(dialog);
  dialog.showModal();
  const close = (/** @type {string} */ label) => button(label, () => dialog.close());

  /** @param {Child[]} children @param {HTMLElement[]} buttons */
  function show(children, ...buttons) {
    const form = el("form", "stack", ...children, el("div", "row end", ...buttons));
    fill(dialog, form);
    (form.querySelector("input") ?? buttons[0]).focus();
    return form;
  }

  /** @param {string} tone @param {string} text */
  const say = (tone, text) => void show([notice(tone, text)], close("Close"));

  return {
    say,
    isOpen: () => dialog.open,
    /** @param {string} text */
    busy: (text) => void show([el("p", { role: "status" }, text)], close("Close")),
    /**
     * `run` is called at most once, and an error of its own is shown.
     * @param {{title: string, label: string, tone: string, run: () => Promise<unknown>}} question
     * @param {Child[]} children
     */
    ask({ title, label, tone, run }, ...children) {
      const go = el("button", tone, label);
      dialog.ariaLabel = title;
      show([el("h1", {}, title), ...children], close("Not now"), go).onsubmit = (event) => {
        event.preventDefault();
        go.disabled = true;
        run().catch((error) => say("bad", error.message));
      };
    },
  };
}
