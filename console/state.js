// Saying how a subscription and the broker are, in every view that does.

import { code, el, notice } from "./dom.js";
import { badge, count, time, tone } from "./format.js";

/** @import { Stats, Subscription } from "./api.js" */

/** @type {Record<string, string>} */
const BROKER_TROUBLES = {
  alarm: "The broker is short of memory or disk",
  down: "There is no link to the broker",
};

/** @param {Stats} stats */
export const brokerNotice = ({ broker }) =>
  broker.state !== "up" &&
  notice(
    tone(broker.state),
    `${BROKER_TROUBLES[broker.state] ?? broker.state}. Pull and push go on. Whatever is for the broker's queues waits in Postgres, including retries and replays. `,
    code(broker.detail ?? ""),
  );

/** @param {Subscription} subscription */
const hasNoConsumers = ({ state, mode, depth, consumers }) =>
  state === "ok" && mode === "amqp" && Boolean(depth) && !consumers;

/** @param {Subscription} subscription */
const isStalled = ({ state, paused_by }) => state === "paused" && !paused_by;

/** @param {Subscription} subscription */
export function stateBadge(subscription) {
  if (hasNoConsumers(subscription)) return badge("paused", "no consumers");
  if (subscription.state === "ok" && subscription.blocked_keys)
    return badge("held", "blocked keys");
  return badge(subscription.state, isStalled(subscription) ? "stalled" : subscription.state);
}

/** What is wrong with it, and since when. @param {Subscription} subscription */
export function trouble(subscription) {
  const { state, detail, paused_by, state_since, url } = subscription;
  if (hasNoConsumers(subscription)) return el("span", {}, "No consumer reads its queue.");
  if (state === "ok" || !detail) return null;
  const [since, cause] = [time(state_since), code(detail)];
  if (state === "failing") {
    // The failures that show an outage, and so their errors, are older than the state.
    const noticed = "Its latest messages have all failed, which was noticed at ";
    return el("span", {}, noticed, since, ". Their commonest error: ", cause);
  }
  const what = isStalled(subscription)
    ? ["Pushes to ", code(url ?? "its endpoint"), " are stalled"]
    : [paused_by ? `Paused by ${paused_by}` : `It has been ${state}`];
  return el("span", {}, ...what, " since ", since, ": ", cause);
}

/** What a replay or a backfill with a rate still has to send. @param {Subscription} subscription */
export const pacing = ({ paced, paced_until }) =>
  paced_until &&
  el(
    "span",
    {},
    `A replay or backfill is under way: ${count(paced)} to go, the last at `,
    time(paced_until),
  );
