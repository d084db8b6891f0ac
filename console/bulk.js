// The calls on many messages. Each is counted first, and the gateway then changes only what it has counted.

import { call, poll } from "./api.js";
import { openDialog } from "./dialog.js";
import { button, el, notice, remark } from "./dom.js";
import { conditions, duration, messages, number } from "./format.js";
import { mayChange, rights } from "./rights.js";
import { brokerNotice } from "./state.js";

/**
 * @typedef {Record<string, string | string[]>} Selector
 * @typedef {{discarded: number, out_of_reach: number}} Effect
 * @typedef {{matched: number, expired: number, effects: Map<string, Effect>, as_of?: string}} Count
 */

const STEP_SECONDS = 5;
const ACTIONS = {
  Replay: {
    route: "replays",
    tone: "good",
    done: "replayed",
    effect: "Each is sent again under its id, unless it has expired.",
  },
  Discard: {
    route: "discards",
    tone: "bad",
    done: "discarded",
    effect:
      "What is discarded gets no retry, and cannot be replayed. The counts leave out what was discarded earlier.",
  },
  Erase: {
    route: "erasures",
    tone: "bad",
    done: "erased",
    effect:
      "The gateway deletes their payloads, headers, keys, results and errors, for every subscription. This cannot be undone.",
  },
  Backfill: {
    route: "backfill",
    tone: "good",
    done: "backfilled",
    effect: "The subscription gets each of them, oldest first. No other gets a copy.",
  },
};
const BEYOND_THE_GATEWAY =
  "What consumers have already received, queues that no subscription names, and backups are not reached.";

const SECOND_COPIES =
  "In pull and push, each becomes due at once, or in its turn if you give a rate. In mode amqp with receipts, each is published again, so a queue that still has it gets a second copy.";
const PENDING_AGAIN =
  "They wait to be published. If the cause is not mended, they will be unroutable or failed again.";
const UNDER_WAY = "The overview will show how many are left.";
/** Why a call may find nothing among messages that are published. @type {Record<string, string | undefined>} */
const LEFT_OUT = {
  Replay:
    "A replay takes only deliveries that are queued or retrying, and none that is held behind its key.",
  Discard: "A discard takes only deliveries that are still open.",
};
const UNTRACKED = "Messages that have been sent to a queue without receipts are left out.";

/** @returns {Count} */
const newCount = () => ({ matched: 0, expired: 0, effects: new Map() });

/**
 * Adds each step's answer to `count`, which so has what was done even if a later step fails.
 * @param {string} route @param {object} body @param {Count} count
 * @param {() => boolean} onStep Says whether to go on.
 */
async function inSteps(route, body, count, onStep) {
  for (let from = ""; onStep();) {
    const step = await call(`${route}?step_seconds=${STEP_SECONDS}${from}`, body);
    count.matched += step.matched;
    count.expired += step.expired ?? 0;
    count.as_of = step.as_of;
    for (const { subscription, discarded, out_of_reach } of step.subscriptions ?? []) {
      const sum = count.effects.get(subscription) ?? { discarded: 0, out_of_reach: 0 };
      sum.discarded += discarded;
      sum.out_of_reach += out_of_reach;
      count.effects.set(subscription, sum);
    }
    if (!step.next_cursor) return;
    from = `&cursor=${step.next_cursor}`;
  }
}

/** Who loses deliveries, and where copies stay. @param {Count} count @param {string} discardedAre */
function effects({ effects }, discardedAre) {
  /** @param {keyof Effect} figure @param {string} tone @param {string} heading */
  const list = (figure, tone, heading) => {
    const items = [...effects]
      .filter(([, effect]) => effect[figure] > 0)
      .map(([name, effect]) => el("li", {}, `${name}: ${number(effect[figure])}`));
    return items.length > 0 && el("div", `notice ${tone}`, heading, el("ul", {}, ...items));
  };
  return [
    list("discarded", "plain", `Deliveries that ${discardedAre}:`),
    list(
      "out_of_reach",
      "warn",
      "At most this many messages have copies in RabbitMQ, on the way there or with a consumer, which cannot be taken back:",
    ),
  ];
}

/** Says so if a replay or a discard takes only some of a message's deliveries. @param {Selector} selector */
function scope({ subscription, status }) {
  if (subscription)
    return `This changes only ${subscription}. Other subscriptions go on as before.`;
  if (!rights.operator) return "This changes only the deliveries in your key's subscriptions.";
  return (
    status === "dead" && "Deliveries that are not dead, in other subscriptions, go on as before."
  );
}

/** What keeps messages that are sent again from their consumers. @param {Selector} selector */
async function obstacles({ subscription }) {
  /** @type {import("./api.js").Stats | null} */
  const stats = await poll("stats").catch(() => null);
  const chosen = (stats?.subscriptions ?? []).filter(({ name }) => name === (subscription ?? name));
  const paused = chosen.filter(({ paused_by }) => paused_by).map(({ name }) => name);
  return [
    paused.length > 0 &&
      notice(
        "warn",
        `Paused: ${paused.join(", ")}. Any of these messages that go there will wait until it is resumed.`,
      ),
    stats && (!subscription || chosen[0]?.mode === "amqp") && brokerNotice(stats),
  ];
}

/** @param {Count} changed @param {Count} counted @param {string} done @param {number} rate */
function outcome({ matched, expired }, counted, done, rate) {
  const [left, sent] = [counted.matched - matched, matched - expired];
  return [
    rate && sent > 1
      ? `${messages(sent)} will come due over about ${duration((sent - 1) / rate)}. Any that expire before their turn will not be sent.`
      : `${messages(sent)} ${done}.`,
    left > 0 && `Left alone: ${messages(left)} that no longer matched.`,
    expired > 0 && `${number(expired)} had expired, and will not be sent.`,
  ]
    .filter(Boolean)
    .join(" ");
}

/** @param {keyof typeof ACTIONS} verb @param {Selector} selector @param {() => unknown} onDone */
export async function confirm(verb, selector, onDone, dialog = openDialog()) {
  const { tone, done, effect } = ACTIONS[verb];
  const { subscription, ...period } = selector;
  const [route, body] =
    verb === "Backfill"
      ? [`subscriptions/${subscription}/${ACTIONS[verb].route}`, period]
      : [ACTIONS[verb].route, selector];
  const counted = newCount();
  try {
    await inSteps(route, { ...body, dry_run: true }, counted, () => {
      dialog.busy(counted.matched ? `Counting… ${messages(counted.matched)} so far` : "Counting…");
      return dialog.isOpen();
    });
  } catch (error) {
    return dialog.say("bad", `${/** @type {Error} */ (error).message} Nothing was ${done}.`);
  }
  const isOfOpen = selector.status === "published" && verb !== "Erase";
  const isOfUnsent = selector.status === "unroutable" || selector.status === "failed";
  const warnings = tone === "good" ? await obstacles(selector) : [];
  if (!dialog.isOpen()) return;
  const reach = (verb === "Replay" || verb === "Discard") && scope(selector);
  const limits = reach && remark(reach);
  if (counted.matched === 0) {
    const why = isOfOpen && remark(`${LEFT_OUT[verb]} ${UNTRACKED}`);
    return dialog.say("plain", `There is nothing that could be ${done}.`, why, limits);
  }

  const rate = el("input", { type: "number", min: "0.001", step: "any", placeholder: "No limit" });
  async function run() {
    const [changed, per_second] = [newCount(), Number(rate.value)];
    const confirmed = { ...body, as_of: counted.as_of, ...(per_second && { per_second }) };
    try {
      await inSteps(route, confirmed, changed, () => {
        dialog.busy(
          `${number(changed.matched)} of ${messages(counted.matched)} so far. Keep this tab open.`,
        );
        return true;
      });
      const text = outcome(changed, counted, done, per_second);
      dialog.say(
        changed.matched ? "good" : "warn",
        text,
        isOfUnsent
          ? verb === "Replay" && changed.matched > 0 && remark(PENDING_AGAIN)
          : per_second > 0 && changed.matched > 1 && remark(UNDER_WAY),
        ...warnings,
        ...effects(changed, "were discarded"),
      );
    } catch (error) {
      const { message, mayPass } = /** @type {import("./api.js").Problem} */ (error);
      const soFar = `${number(changed.matched)} of ${messages(counted.matched)} ${done}`;
      dialog.say(
        "bad",
        `${message} It stopped with ${soFar}.${mayPass ? " The step that failed may have changed more." : ""}`,
      );
    }
    onDone();
  }
  const label = `${verb} ${messages(counted.matched)}`;
  dialog.ask(
    { title: `${label}?`, label, tone, run },
    conditions(selector),
    remark(effect),
    limits,
    isOfOpen && verb === "Replay" && notice("warn", SECOND_COPIES),
    ...warnings,
    ...effects(counted, "will be discarded"),
    verb === "Erase" && remark(BEYOND_THE_GATEWAY),
    tone === "good" && counted.matched > 1 && el("label", {}, "Messages a second", rate),
  );
}

/** @param {Selector} selector @param {() => unknown} onDone @param {(keyof typeof ACTIONS)[]} verbs */
export function actions(selector, onDone, verbs = ["Replay", "Discard"]) {
  const allowed = verbs.filter((verb) => mayChange(verb, selector));
  const buttons = allowed.map((verb) => button(verb, () => confirm(verb, selector, onDone)));
  return buttons.length > 0 && el("div", "row end", ...buttons);
}
