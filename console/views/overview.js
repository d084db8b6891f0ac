// Is anything wrong, and where?

import { poll } from "../api.js";
import { chart } from "../chart.js";
import { card, code, el, empty, link, notice, table } from "../dom.js";
import { badge, count, duration, number, time, tone } from "../format.js";
import { searchLink, subscriptionLink } from "../links.js";
import { mayMonitor } from "../rights.js";
import { brokerNotice, pacing, stateBadge, trouble } from "../state.js";
import { update } from "../update.js";

/** @import { Job, Sample, Stats, Subscription } from "../api.js" */

const SLOW_SECONDS = 30;

/** @param {string} label @param {string} value @param {string} tone @param {string | false} note @param {string} [href] */
const tile = (label, value, tone, note, href) =>
  el(
    "div",
    "card",
    el("small", {}, label),
    el("strong", tone, value),
    el("small", {}, note && href ? link(href, note) : note || "none"),
  );

/** @param {Stats} stats */
function tiles(stats) {
  const { backlog, oldest_pending_seconds: age, broker, subscriptions } = stats;
  const dead = subscriptions.reduce((sum, each) => sum + each.dead, 0);
  /** @param {"Scheduled" | "Unroutable" | "Failed"} label @param {string} tone @param {string} note */
  const unsent = (label, tone, note) => {
    const status = /** @type {Lowercase<typeof label>} */ (label.toLowerCase());
    const isAny = stats[status] > 0;
    const href = searchLink({ status });
    return tile(label, count(stats[status]), isAny ? tone : "", isAny && note, href);
  };
  return el(
    "div",
    "tiles",
    tile("Broker", broker.state, tone(broker.state), "from this instance"),
    tile(
      "Backlog",
      count(backlog),
      (age ?? 0) > SLOW_SECONDS ? "warn" : "",
      age !== null && `oldest: ${duration(age)}`,
      searchLink({ status: "pending" }),
    ),
    unsent("Scheduled", "", "waiting for later"),
    unsent("Unroutable", "warn", "no queue so far"),
    unsent("Failed", "bad", "see why"),
    tile("Dead letters", count(dead), dead ? "bad" : "", dead > 0 && "see why", "#/dead-letters"),
  );
}

/** @param {Subscription[]} all */
function subscriptions(all) {
  const none = mayMonitor()
    ? ["Add ", code("[subscriptions.NAME]"), " to the settings to get a queue."]
    : ["None has a name that this key may ", code("operate"), "."];
  if (all.length === 0) return card("Subscriptions", empty("No subscriptions", ...none));
  const alarming = (/** @type {number} */ value, /** @type {string} */ href) =>
    value ? el("a", { className: "bad", href }, count(value)) : "0";
  const headings = [
    "Name",
    "Mode",
    "State",
    "Lag",
    "Ready now",
    "Retrying",
    "Blocked keys",
    "Dead",
  ];
  return card(
    "Subscriptions",
    table(
      headings,
      all.map((each) => {
        const { name, oldest_open_seconds: lag } = each;
        const notes = [trouble(each), pacing(each)].map(
          (note) => note && el("small", "clipped", note),
        );
        return [
          name,
          link(subscriptionLink(name), name),
          each.mode,
          el("div", {}, stateBadge(each), ...notes),
          lag === null
            ? "–"
            : el("span", lag > SLOW_SECONDS ? "whole warn" : "whole", duration(lag)),
          number(each.depth),
          count(each.retrying),
          each.ordered ? alarming(each.blocked_keys, subscriptionLink(name)) : "–",
          alarming(each.dead, searchLink({ subscription: name, status: "dead" })),
        ];
      }),
    ),
  );
}

/** @param {Job[]} all */
function jobs(all) {
  const erred = all.filter((job) => job.last_error && job.name !== "settings");
  return card(
    "This instance's jobs",
    el("div", "row", ...all.map(({ name, ok }) => badge(ok ? "ok" : "failed", name))),
    erred.length > 0 &&
      table(
        ["Job", "State", "Last error", "At", "Last success"],
        erred.map(({ name, ok, last_error, last_error_at, last_success_at }) => [
          name,
          name,
          ok ? badge("ok", "recovered") : badge("failed", "failing"),
          code(last_error ?? ""),
          last_error_at && time(last_error_at),
          last_success_at ? time(last_success_at) : "never",
        ]),
      ),
  );
}

/** @param {Stats} stats */
function notices(stats) {
  const failing = stats.jobs.filter((job) => !job.ok && job.name !== "settings");
  const names = failing.map((job) => job.name).join(", ");
  const refused = "The last reload was refused, so the old settings are in force. ";
  return [
    brokerNotice(stats),
    stats.settings_error && notice("bad", refused, code(stats.settings_error)),
    names && notice("warn", `Failing jobs: ${names}. Their errors are at the end of this page.`),
  ];
}

/** @type {import("../main.js").View} */
export function overview({ page }) {
  /** @type {Sample[] | undefined} */
  let history;
  return {
    title: "Overview",
    everySeconds: 1,
    async refresh() {
      if (mayMonitor()) history ??= (await poll("stats/history")).samples;
      /** @type {Stats} */
      const stats = await poll("stats");
      // A team's stats have no figure of the whole gateway's.
      if (!stats.jobs) return update(page, brokerNotice(stats), subscriptions(stats.subscriptions));
      update(
        page,
        ...notices(stats),
        tiles(stats),
        chart([...(history?.splice(0) ?? []), stats], page.clientWidth - 38),
        subscriptions(stats.subscriptions),
        jobs(stats.jobs),
      );
    },
  };
}
