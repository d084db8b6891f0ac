// Dead letters, grouped by subscription and by errors that differ only in their numbers and ids.

import { call, poll } from "../api.js";
import { actions } from "../bulk.js";
import { code, el, empty, keyed, link } from "../dom.js";
import { messages, time } from "../format.js";
import { searchLink, subscriptionLink } from "../links.js";
import { update } from "../update.js";

/** @typedef {{subscription: string, error: string, count: number, last_at: string}} Group */

/** @param {string} subscription @param {number} total @param {Group[]} groups @param {() => void} again */
function section(subscription, total, groups, again) {
  const all = { status: "dead", subscription };
  const shown = groups.reduce((sum, group) => sum + group.count, 0);
  const rows = groups.map(({ error, count, last_at }) => {
    const selector = { ...all, error_like: error };
    const example = el("a", { className: "clipped", href: searchLink(selector) }, code(error));
    const cells = [el("span", {}, messages(count)), el("small", {}, time(last_at))];
    return keyed(error, el("div", "group", example, ...cells, actions(selector, again)));
  });
  const heading = el(
    "div",
    "row",
    el("h2", {}, link(subscriptionLink(subscription), subscription)),
    el("span", "muted", `${messages(Math.max(total, shown))} in all`),
    groups.length !== 1 &&
      el("div", "row end", el("small", {}, "All of them:"), actions(all, again)),
  );
  const note = el("p", "muted", "Only the 100 largest groups among the newest 10,000 are shown.");
  return keyed(subscription, el("section", "card stack", heading, ...rows, total > shown && note));
}

/** @type {import("../main.js").View} */
export function deadLetters({ page, again }) {
  async function refresh() {
    /** @type {[{groups: Group[]}, import("../api.js").Stats]} */
    const [{ groups }, { subscriptions }] = await Promise.all([
      call("stats/dead-letters?alike=true"),
      poll("stats"),
    ]);
    // The totals are cached, so they count only where the groups may leave something out.
    const mayLackGroups = groups.length === 100;
    const sections = subscriptions.flatMap(({ name, dead }) => {
      const own = groups.filter((group) => group.subscription === name);
      const isWhole = !mayLackGroups && own.reduce((sum, { count }) => sum + count, 0) < 10_000;
      return own.length || (dead && !isWhole) ? section(name, isWhole ? 0 : dead, own, again) : [];
    });
    const hint = "A message lands here when a subscription has used up its retries, or gives up.";
    update(
      page,
      ...sections,
      !sections.length && el("div", "card", empty("No dead letters", hint)),
    );
  }
  return { title: "Dead letters", everySeconds: 10, refresh };
}
