// One message: what happened to it, what it waits for, and what it holds.

import { call, poll, request } from "../api.js";
import { actions } from "../bulk.js";
import { openDialog } from "../dialog.js";
import { button, card, code, definitions, el, link, notice, remark, table } from "../dom.js";
import { badge, indent, number, plain, routingKey, time, tone } from "../format.js";
import { messageLink, searchLink, subscriptionName } from "../links.js";
import { readingLimit, rights } from "../rights.js";
import { brokerNotice, trouble } from "../state.js";
import { timeline } from "../timeline.js";
import { update } from "../update.js";

/** @import { Delivery, Message, Stats } from "../api.js" */

/** More would freeze the page. */
const SHOWN_CHARACTERS = 200_000;
const SHOWN_EFFECTS = 20;
const WAITING = ["pending", "held", "queued", "retrying", "processing", "untracked"];

/** @param {string} id @param {() => void} again */
function cancel(id, again) {
  const dialog = openDialog();
  const run = async () => {
    dialog.busy("Asking the gateway…");
    try {
      await call(`messages/${id}/cancel`, {});
      dialog.say("good", "The message is cancelled.");
    } catch (error) {
      const { message, mayPass } = /** @type {import("../api.js").Problem} */ (error);
      if (mayPass) throw error;
      dialog.say("bad", `Not cancelled: ${message}`);
    } finally {
      again();
    }
  };
  dialog.ask(
    { title: "Cancel this message?", label: "Cancel the message", tone: "bad", run },
    remark("It will never be published. This cannot be undone."),
  );
}

/** @param {Message} message @param {() => void} again */
function heading({ message_id, routing_key, status, source, erased_at, deliveries }, again) {
  const selector = { message_ids: [message_id] };
  const isUnsent =
    ["scheduled", "pending", "unroutable"].includes(status) &&
    deliveries.every(({ attempts }) => attempts === 0);
  const mayCancel = rights.operator || source === `key:${rights.name}`;
  const buttons = el(
    "div",
    "row end",
    isUnsent && mayCancel && button("Cancel", () => cancel(message_id, again)),
    ["failed", "unroutable"].includes(status) && rights.operator && actions(selector, again),
    !erased_at && actions(selector, again, ["Erase"]),
  );
  return el(
    "div",
    "row",
    el("h1", {}, routing_key),
    badge(status),
    erased_at && badge("erased"),
    buttons,
  );
}

/** @param {Delivery} delivery @param {Stats | false} stats */
function whyItWaits({ subscription: name, status, held_by }, stats) {
  const subscription = stats && stats.subscriptions.find((each) => each.name === name);
  const why = WAITING.includes(status) && subscription && trouble(subscription);
  const ahead = held_by ? link(messageLink(held_by), code(held_by)) : "an earlier message";
  return [
    status === "held" &&
      notice("warn", `${name}: it waits for `, ahead, ", which has the same key."),
    why && notice("warn", `${name}: `, why),
  ];
}

/** @param {Message} message @param {() => void} again */
function deliveries({ message_id, deliveries }, again) {
  const list = table(
    ["Subscription", "Status", "Attempts", ""],
    deliveries.map(({ subscription, status, attempts }) => [
      subscription,
      subscriptionName(subscription),
      badge(status),
      String(attempts),
      status === "dead" && actions({ message_ids: [message_id], subscription }, again),
    ]),
  );
  const note =
    deliveries.some(({ status }) => status === "discarded") &&
    el("small", {}, "A discard cannot take back a copy from RabbitMQ or from a consumer.");
  return deliveries.length > 0 && card("Deliveries", list, note);
}

/** @param {Delivery} delivery */
const result = ({ subscription, result }) =>
  result !== undefined &&
  card(`Result from ${subscription}`, el("pre", {}, JSON.stringify(result, null, 2)));

/** The events that its handlers have emitted. @param {Message} message */
async function effects({ message_id: caused_by, deliveries }) {
  if (deliveries.every(({ attempts }) => attempts === 0)) return false;
  /** @type {{messages: Message[], next_cursor: string | null}} */
  const { messages, next_cursor } = await poll(
    `messages?caused_by=${caused_by}&limit=${SHOWN_EFFECTS}`,
  );
  const list = table(
    ["Routing key", "Status"],
    messages
      .toReversed()
      .map(({ message_id, routing_key, status }) => [
        message_id,
        link(messageLink(message_id), routingKey(routing_key)),
        badge(status),
      ]),
  );
  const all = next_cursor && link(searchLink({ caused_by }), "All that it caused");
  return messages.length > 0 && card("It caused", list, all);
}

/** Only an operator is sure to be let see the cause. @param {string} id */
const cause = (id) => (rights.operator ? link(messageLink(id), code(id)) : code(id));

/** @param {Message} message */
function details(message) {
  const { caused_by, ordering_key, expires_at } = message;
  /** @param {[string, unknown][]} fields @returns {[string, Node][]} */
  const shown = (fields) => fields.map(([name, value]) => [name, code(plain(value))]);
  const own = /** @type {const} */ ([
    "message_id",
    "source",
    "exchange",
    "priority",
    "correlation_id",
    "idempotency_key",
    "publish_status",
    "publish_attempts",
  ]).filter((name) => message[name] !== null);
  const [headers, properties] = [message.headers, message.properties].map(Object.entries);
  return [
    card(
      "Details",
      definitions([
        ...shown(own.map((name) => [name.replace("_", " "), message[name]])),
        ["caused by", caused_by && cause(caused_by)],
        ["ordering key", ordering_key && link(searchLink({ ordering_key }), code(ordering_key))],
        ["expires", expires_at && time(expires_at)],
        ...shown(properties.map(([name, value]) => [name.replace("_", " "), value])),
      ]),
    ),
    headers.length > 0 && card("Headers", definitions(shown(headers))),
  ];
}

/** `readable` is absent if the payload is too long, or is not JSON. @param {string} exact */
function forms(exact) {
  if (exact.length > SHOWN_CHARACTERS) return { exact };
  try {
    JSON.parse(exact);
    return { exact, readable: indent(exact) };
  } catch {
    return { exact };
  }
}

/** @type {import("../main.js").View} */
export function message({ page, id, again }) {
  const path = `messages/${encodeURIComponent(id)}`;
  /** @type {ReturnType<typeof forms> | undefined} */
  let payload;
  let isExact = false;

  async function payloadCard() {
    const { exact, readable } = (payload ??= forms(await request(`${path}/payload`)));
    const toggle = button("Show as sent", () => ((isExact = !isExact), again()), "quiet end");
    if (isExact) toggle.textContent = "Show indented";
    return el(
      "section",
      "card stack",
      el("div", "row", el("h2", {}, "Payload"), readable && toggle),
      exact.length > SHOWN_CHARACTERS &&
        remark(`The first ${number(SHOWN_CHARACTERS)} characters:`),
      !readable &&
        exact.includes("\ufffd") &&
        remark(`Bytes that are not text show as \ufffd. ${path}/payload has them all.`),
      el("pre", {}, (!isExact && readable) || exact.slice(0, SHOWN_CHARACTERS)),
    );
  }

  async function refresh() {
    /** @type {Message} */
    const message = await poll(path).catch((problem) => {
      // The gateway answers the same for a message that the key may not read.
      if (problem.code === "not_found" && readingLimit()) problem.message += ` ${readingLimit()}`;
      throw problem;
    });
    const { status, last_error, erased_at } = message;
    const isWaiting = [message, ...message.deliveries].some((it) => WAITING.includes(it.status));
    // A key that is no operator's may read its own messages, but not the stats.
    const stats = isWaiting && (await poll("stats").catch(() => false));
    const content = erased_at
      ? card("Payload", remark("An operator has erased it."))
      : await payloadCard();
    const caused = await effects(message);
    update(
      page,
      heading(message, again),
      stats && brokerNotice(stats),
      last_error && notice(tone(status), "Not published: ", code(last_error)),
      ...message.deliveries.flatMap((delivery) => whyItWaits(delivery, !erased_at && stats)),
      el(
        "div",
        "columns",
        el("div", "stack", card("Timeline", timeline(message)), deliveries(message, again), caused),
        el("div", "stack", ...details(message), content, ...message.deliveries.map(result)),
      ),
    );
  }
  return { title: "Message", everySeconds: 1, refresh };
}
