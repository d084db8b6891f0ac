// One subscription: how it is, its blocked keys, and pausing and backfilling it.

import { Problem, call, poll } from "../api.js";
import { actions, confirm } from "../bulk.js";
import { openDialog } from "../dialog.js";
import { button, card, code, definitions, el, empty, link, notice, remark, table } from "../dom.js";
import { count, duration, number, time, tone } from "../format.js";
import { messageLink, paging, searchLink } from "../links.js";
import { mayOperate } from "../rights.js";
import { brokerNotice, pacing, stateBadge, trouble } from "../state.js";
import { update } from "../update.js";
import { whereFilter } from "./catalog.js";

/** @import { Stats, Subscription } from "../api.js" */
/** @typedef {{ordering_key: string, message_id: string, waiting: number, since: string, error: string | null}} Blocked */

/** @param {Subscription} subscription @param {() => void} again */
function pauseOrResume({ name, paused_by }, again) {
  const [verb, effect] = paused_by
    ? ["Resume", "Its consumers get all that has waited, unless it has expired."]
    : ["Pause", "It hands nothing out until it is resumed. Messages wait, and use no attempt."];
  return button(verb, () => {
    const [dialog, reason, action] = [openDialog(), el("input"), verb.toLowerCase()];
    const run = async () => {
      dialog.busy("Asking the gateway…");
      await call(`subscriptions/${name}/${action}`, { reason: reason.value });
      dialog.say("good", `${name} is ${action}d.`);
      again();
    };
    dialog.ask(
      { title: `${verb} ${name}?`, label: `${verb} ${name}`, tone: "good", run },
      remark(effect),
      el("label", {}, "Reason", reason),
    );
  });
}

/** @param {string} subscription @param {() => void} again */
function backfill(subscription, again) {
  const [dialog, since] = [openDialog(), el("input", { type: "datetime-local", step: "1" })];
  const run = () => {
    const period = since.value && { since: new Date(since.value).toISOString() };
    return confirm("Backfill", { subscription, ...period }, again, dialog);
  };
  dialog.ask(
    { title: `Backfill ${subscription}`, label: "Count", tone: "good", run, changesNothing: true },
    remark("It gets the stored messages that match its settings and that it never had."),
    el("label", {}, "Accepted since (leave it empty for all)", since),
  );
}

/** @param {Subscription} stats @param {import("./catalog.js").Listed} listed */
function details(stats, listed) {
  const { name: subscription, mode, oldest_open_seconds: lag, ...rest } = stats;
  const dead = searchLink({ subscription, status: "dead" });
  return definitions([
    ["Mode", mode + (rest.ordered ? ", ordered" : "")],
    ["Owner", listed.owner === "file" ? "the settings file" : listed.owner],
    ["Topics", listed.topics.length > 0 && code(listed.topics.join(", "))],
    ["Only where", whereFilter(listed.where)],
    ["Removed if unread for", listed.expires_after],
    ["Queue", code(rest.queue)],
    ["Pushes to", rest.url && code(rest.url)],
    // The gateway keeps no times for blocked keys or missing consumers, so this cannot say "ok since".
    [
      "Not paused, failing or misconfigured since about",
      rest.state === "ok" && time(rest.state_since),
    ],
    ["Lag", lag === null ? "–" : duration(lag)],
    [
      "Ready now",
      number(rest.depth) + (rest.ordered ? ", without those that wait behind their key" : ""),
    ],
    ["Consumers", mode === "amqp" && number(rest.consumers)],
    ["Retrying", count(rest.retrying)],
    ["Dead", rest.dead ? link(dead, count(rest.dead)) : "0"],
    ["Messages", link(searchLink({ subscription }), "see them all")],
  ]);
}

/** @type {import("../main.js").View} */
export function subscription({ page, query, id: name, again }) {
  const pages = paging(query);
  async function blockedKeys() {
    /** @type {{keys: Blocked[], next_cursor: string | null}} */
    const { keys, next_cursor } = await poll(
      `subscriptions/${name}/blocked?${new URLSearchParams(pages.from)}`,
    );
    const list = table(
      ["Key", "Dead message", "Waiting", "Since", ""],
      keys.map(({ ordering_key, message_id, waiting, since, error }) => [
        message_id,
        link(searchLink({ ordering_key }), code(ordering_key)),
        el(
          "div",
          {},
          link(messageLink(message_id), code(message_id)),
          error && el("small", "clipped", code(error)),
        ),
        count(waiting),
        time(since),
        actions({ subscription: name, message_ids: [message_id] }, again),
      ]),
    );
    const none = empty("No blocked keys", "A dead letter stops the messages behind it.");
    const section = card(
      "Blocked keys",
      keys.length ? list : pages.ifEmpty(none),
      pages.buttons(next_cursor),
    );
    section.classList.add("results");
    return section;
  }

  async function refresh() {
    const listed = await poll(`subscriptions/${encodeURIComponent(name)}`);
    /** @type {Stats} */
    const stats = await poll("stats");
    const found = stats.subscriptions.find((each) => each.name === name);
    if (!found) throw new Problem("not_found", "This key may not see this subscription.", false);
    const [why, underWay] = [trouble(found), pacing(found)];
    const buttons = el(
      "div",
      "row end",
      found.mode !== "amqp" && pauseOrResume(found, again),
      button("Backfill", () => backfill(name, again)),
    );
    update(
      page,
      el("div", "row", el("h1", {}, name), stateBadge(found), mayOperate(name) && buttons),
      brokerNotice(stats),
      why && notice(tone(found.state) === "bad" ? "bad" : "warn", why),
      underWay && notice("info", underWay),
      card("Details", details(found, listed)),
      found.ordered && mayOperate(name) && (await blockedKeys()),
    );
  }
  return { title: name, everySeconds: 2, refresh };
}
