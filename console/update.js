// Refreshing a part of the page in place, so that the focus and any selected text stay.

import { el } from "./dom.js";

/** @param {Node} node */
const identity = (node) =>
  `${node.nodeName} ${node instanceof HTMLElement ? (node.dataset.key ?? node.className) : ""}`;

/** @param {Node} shown @param {Node} wanted */
function copy(shown, wanted) {
  if (shown instanceof Element && wanted instanceof Element) {
    for (const name of shown.getAttributeNames())
      if (!wanted.hasAttribute(name)) shown.removeAttribute(name);
    for (const { name, value } of wanted.attributes)
      if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
    /** @type {HTMLElement} */ (shown).onclick = /** @type {HTMLElement} */ (wanted).onclick;
    copyChildren(shown, wanted);
  } else if (shown.nodeValue !== wanted.nodeValue) {
    shown.nodeValue = wanted.nodeValue;
  }
}

/** @param {Element} shown @param {Element} wanted */
function copyChildren(shown, wanted) {
  const unused = [...shown.childNodes];
  const children = [...wanted.childNodes].map((child) => {
    const at = unused.findIndex((each) => identity(each) === identity(child));
    if (at < 0) return child;
    copy(unused[at], child);
    return unused.splice(at, 1)[0];
  });
  unused.forEach((child) => child.remove());
  children.forEach((child, at) => {
    if (shown.childNodes[at] !== child) shown.insertBefore(child, shown.childNodes[at] ?? null);
  });
}

/** Gives the focus back if it was lost, or else to the page as a whole. @param {Element | null} to */
export function keepFocus(to) {
  if (document.activeElement !== document.body || to === document.body) return;
  const target = to?.isConnected ? to : document.querySelector("main");
  /** @type {HTMLElement} */ (target).focus({ preventScroll: true });
}

/** Makes `parent` show these children. @param {Element} parent @param {import("./dom.js").Child[]} children */
export function update(parent, ...children) {
  const focused = document.activeElement;
  copyChildren(parent, el("div", {}, ...children));
  keepFocus(focused);
}
