// What has happened to a message, in the order of time.

import { el } from "./dom.js";
import { time } from "./format.js";

/** @type {Record<string, string | undefined>} */
const OPERATIONS = { replay: "replayed", discard: "discarded", cancel: "cancelled" };

/** @param {string | null} one @param {string | null} other */
const isBefore = (one, other) => Boolean(one && other && Date.parse(one) < Date.parse(other));

/** @param {import("./api.js").Message} message */
function endedBeforeDue({ operations, erased_at, deliver_at }) {
  const endedAt = operations.find(({ action }) => action !== "replay")?.at ?? erased_at;
  return isBefore(endedAt, deliver_at);
}

/** @param {import("./api.js").Message} message */
export function timeline(message) {
  const { deliveries, operations } = message;
  const hasExpired = [message, ...deliveries].some(({ status }) => status === "expired");
  /** @type {[at: string | null | false, tone: string, what: string, error?: string][]} */
  const steps = [
    [message.accepted_at, "plain", "Accepted"],
    [!endedBeforeDue(message) && message.deliver_at, "plain", "Due"],
    [message.published_at, "info", "Published"],
    [hasExpired && message.expires_at, "warn", "Expired"],
    [message.erased_at, "warn", "Erased"],
  ];
  for (const { subscription, status, failures, consumed_at } of deliveries) {
    for (const { at, attempt, error } of failures)
      steps.push([at, "bad", `${subscription}: attempt ${attempt} failed`, error]);
    if (status === "dead")
      steps.push([failures.at(-1)?.at ?? null, "bad", `${subscription}: dead`]);
    steps.push([consumed_at, "good", `${subscription}: consumed`]);
  }
  for (const { at, action, subscription } of operations) {
    const cameTooLate = action === "replay" && isBefore(message.expires_at, at);
    const what = cameTooLate ? "not replayed, since it had expired" : OPERATIONS[action];
    steps.push([at, "warn", `${subscription ?? "The message"}: ${what ?? action}`]);
  }
  const items = steps
    .flatMap(([at, ...rest]) => (at ? [/** @type {const} */ ([at, ...rest])] : []))
    .sort(([one], [other]) => Date.parse(one) - Date.parse(other))
    .map(([at, tone, what, error]) =>
      el(
        "li",
        tone,
        el("div", "row", what, el("small", "end", time(at))),
        error && el("pre", {}, error),
      ),
    );
  return el("ol", "timeline", ...items);
}
