// Building the page. Strings only ever become text nodes, so nothing from a message can run.

/** @typedef {Node | string | false | null | undefined} Child */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string | Partial<HTMLElementTagNameMap[Tag]>} [properties] A string gives the classes.
 * @param {Child[]} children
 */
export function el(tag, properties = {}, ...children) {
  const element = document.createElement(tag);
  Object.assign(element, typeof properties === "string" ? { className: properties } : properties);
  fill(element, ...children);
  return element;
}

/** @param {Element} parent @param {Child[]} children */
export function fill(parent, ...children) {
  parent.replaceChildren(...children.flatMap((child) => (child ? [child] : [])));
}

/** @param {string} title @param {Child[]} children */
export const card = (title, ...children) =>
  keyed(title, el("section", "card stack", el("h2", {}, title), ...children));

/** @param {string} title @param {Child[]} hint */
export const empty = (title, ...hint) => el("p", "empty", el("strong", {}, title), ...hint);

/** @param {string} tone @param {Child[]} children */
export const notice = (tone, ...children) =>
  el("p", { className: `notice ${tone}`, role: "status" }, ...children);

/** @param {Child[]} children */
export const remark = (...children) => el("p", "muted", ...children);

/** @param {string} text */
export const code = (text) => el("code", {}, text);

/** @param {string} href @param {Child[]} children */
export const link = (href, ...children) => el("a", { href }, ...children);

/** @param {string} label @param {() => unknown} onclick */
export const button = (label, onclick, className = "") =>
  keyed(label, el("button", { type: "button", className, onclick }, label));

/**
 * Says which thing an element shows, so that a refresh never makes it show another.
 * @template {HTMLElement} T @param {string} key @param {T} element
 */
export function keyed(key, element) {
  element.dataset.key = key;
  return element;
}

/**
 * In a narrow window each row becomes a list, with the headings as labels.
 * @param {string[]} headings @param {[key: string, ...cells: Child[]][]} rows
 */
export function table(headings, rows) {
  const head = el("tr", {}, ...headings.map((heading) => el("th", {}, heading)));
  const cell = (/** @type {Child} */ content, /** @type {number} */ column) => {
    const element = el("td", {}, content && el("div", {}, content));
    element.dataset.label = headings[column];
    return element;
  };
  const body = rows.map(([key, ...cells]) => keyed(key, el("tr", {}, ...cells.map(cell))));
  return el("table", {}, el("thead", {}, head), el("tbody", {}, ...body));
}

/** Leaves out those with no value. @param {[string, Child][]} fields */
export const definitions = (fields) =>
  el(
    "dl",
    {},
    ...fields.flatMap(([name, value]) => (value ? [el("dt", {}, name), el("dd", {}, value)] : [])),
  );
