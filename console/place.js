// Where the reader is on a page. Going back returns there, and going on keeps the focus.

/** @type {Map<number, {scroll: number, focused: string | undefined}>} */
const places = new Map();
/** The history entry that is on show. */
let entry = 0;

/** Names a control so that it can be found in a page that is built anew. @param {Element} control */
const nameOf = (control) =>
  control.getAttribute("name") ?? control.getAttribute("href") ?? control.textContent;

history.scrollRestoration = "manual";

/** Call before the old page goes. Gives what to call as the new one fills. @param {HTMLElement} main */
export function leave(main) {
  const active = document.activeElement;
  const isControl = active && active !== main && main.contains(active);
  const left = { scroll: scrollY, focused: isControl ? nameOf(active) : undefined };
  places.set(entry, left);
  if (!history.state) history.replaceState({ entry: Math.random() }, "");
  entry = history.state.entry;
  const { scroll, focused } = places.get(entry) ?? { ...left, scroll: 0 };
  return (/** @type {boolean} */ isFilled) => {
    if (!isFilled || scroll) scrollTo(0, scroll);
    if (![document.body, main].some((each) => each === document.activeElement)) return;
    const controls = [...main.querySelectorAll("a, button, input, select, textarea")];
    const target = controls.find((each) => nameOf(each) === focused) ?? main;
    /** @type {HTMLElement} */ (target).focus({ preventScroll: true });
  };
}
