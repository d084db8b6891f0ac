// The live chart: rates, from the differences between successive totals.

import { el } from "./dom.js";
import { number } from "./format.js";

/** @type {[keyof import("./api.js").Totals, string][]} */
const SERIES = [
  ["accepted", "plain"],
  ["published", "info"],
  ["consumed", "good"],
];
const LONGEST_SPAN_SECONDS = 600;
/** Each rate spans at least this, since instances report their totals in steps. */
const SMOOTHING_SECONDS = 5;
/** Samples that are closer than this always belong to one line. */
const USUAL_STEP_SECONDS = 10;
/** Even the largest database is counted more often than this. */
const LONGEST_STEP_SECONDS = 45;
const CONSUMED =
  "A message counts as consumed when its last open delivery is consumed. Queues without receipts are left out.";
const [HEIGHT, LEFT, TOP, BOTTOM] = [210, 52, 10, 186];

/** @type {{at: number, totals: import("./api.js").Totals}[]} */
let samples = [];

/** @param {string} tag @param {Record<string, string | number>} attributes @param {(Node | string)[]} children */
function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  element.append(...children);
  return element;
}

/**
 * Splits the samples where some are missing, as in an outage of Postgres, since no rate is known there.
 * A large database is counted less often, so steps that are all somewhat long are no gaps.
 */
function stretches() {
  const stepTo = (/** @type {number} */ n) => (n > 0 ? samples[n].at - samples[n - 1].at : 0);
  const followsGap = (/** @type {number} */ n) =>
    stepTo(n) > Math.min(LONGEST_STEP_SECONDS, Math.max(USUAL_STEP_SECONDS, 3 * stepTo(n - 1)));
  const starts = [...samples.keys()].filter((n) => n === 0 || followsGap(n));
  return starts.map((start, n) => samples.slice(start, starts[n + 1]));
}

/** @param {typeof samples} stretch @param {keyof import("./api.js").Totals} name */
function rates(stretch, name) {
  return stretch.slice(1).map(({ at, totals }) => {
    const before = stretch.findLast((each) => each.at <= at - SMOOTHING_SECONDS) ?? stretch[0];
    return { at, rate: Math.max(0, totals[name] - before.totals[name]) / (at - before.at) };
  });
}

/** A round number that halves evenly. @param {number} highest */
function ceiling(highest) {
  const power = 10 ** Math.floor(Math.log10(Math.max(highest, 1)));
  return ([2, 4, 6, 8].find((step) => step * power >= highest) ?? 10) * power;
}

/** Adds samples, oldest first, and draws all. @param {import("./api.js").Sample[]} more @param {number} width */
export function chart(more, width) {
  for (const { counted_at, totals } of more) {
    const at = Date.parse(counted_at) / 1000;
    if (at > (samples.at(-1)?.at ?? 0)) samples.push({ at, totals });
  }
  const at = samples[samples.length - 1].at;
  samples = samples.filter((each) => each.at > at - LONGEST_SPAN_SECONDS);
  const minutes = Math.max(1, Math.ceil((at - samples[0].at) / 60));

  const lines = stretches().flatMap((stretch) =>
    SERIES.map(([name, tone]) => ({ name, tone, points: rates(stretch, name) })),
  );
  const top = ceiling(
    Math.max(...lines.flatMap(({ points }) => points.map(({ rate }) => rate)), 0),
  );
  const x = (/** @type {number} */ then) => width - ((at - then) / (minutes * 60)) * (width - LEFT);
  const y = (/** @type {number} */ rate) => BOTTOM - (rate / top) * (BOTTOM - TOP);
  const drawing = svg(
    "svg",
    {
      class: "chart",
      viewBox: `0 0 ${width} ${HEIGHT}`,
      role: "img",
      "aria-label": "Messages a second",
    },
    ...[0, top / 2, top].flatMap((rate) => [
      svg("line", { x1: LEFT, x2: width, y1: y(rate), y2: y(rate) }),
      svg("text", { x: LEFT - 8, y: y(rate) + 4, "text-anchor": "end" }, number(rate)),
    ]),
    svg("text", { x: LEFT, y: HEIGHT - 4 }, `${minutes} min ago`),
    svg("text", { x: width, y: HEIGHT - 4, "text-anchor": "end" }, "now"),
    ...lines.map(({ tone, points }) =>
      svg("polyline", {
        class: tone,
        points: points.map((each) => `${x(each.at)},${y(each.rate)}`).join(" "),
      }),
    ),
  );
  const legend = lines.slice(-SERIES.length).map(({ name, tone, points }) => {
    const rate = points.at(-1)?.rate;
    return el(
      "span",
      `badge ${tone}`,
      `${name} ${number(rate === undefined ? null : Math.round(rate))}`,
    );
  });
  const heading = el(
    "div",
    "row",
    el("h2", {}, "Messages a second"),
    el("div", "row end", ...legend),
  );
  return el("section", "card stack", heading, drawing, el("small", {}, CONSUMED));
}
