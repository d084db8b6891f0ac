// Dead letters, grouped by subscription and by errors that differ only in their numbers, ids and addresses.

import { call, poll } from "../api.js";
import { actions } from "../bulk.js";
import { code, el, empty, keyed, link, remark } from "../dom.js";
import { messages, number, time } from "../format.js";
import { searchLink, subscriptionLink } from "../links.js";
import { update } from "../update.js";

/** @typedef {{subscription: string, error: string, pattern: string | null, variants: number,
 *   count: number, last_at: string, has_more: boolean}} Group */

/** With so many, the answer may leave whole subscriptions out. */
const MOST_GROUPS = 1000;

/** The group's error, with each part that varies marked. @param {Group} group */
function errors({ error, pattern, variants }) {
  if (!pattern) return [el("span", "clipped", code(error))];
  const parts = pattern.split(/(<\*>)/).map((part, at) => (at % 2 ? el("mark", {}, part) : part));
  const example = [`${number(variants)} different texts, such as `, code(error)];
  return [el("span", "clipped", el("code", {}, ...parts)), el("small", "clipped", ...example)];
}

/** @param {string} subscription @param {number} total @param {Group[]} groups @param {() => void} again */
function section(subscription, total, groups, again) {
  const all = { status: "dead", subscription };
  const shown = groups.reduce((sum, group) => sum + group.count, 0);
  const rows = groups.map((group) => {
    const { error, pattern, count, last_at } = group;
    const selector = { ...all, error_like: error };
    const example = link(searchLink(selector), ...errors(group));
    const cells = [el("span", {}, messages(count)), el("small", {}, time(last_at))];
    return keyed(pattern ?? error, el("div", "group", example, ...cells, actions(selector, again)));
  });
  const heading = el(
    "div",
    "row",
    el("h2", {}, link(subscriptionLink(subscription), subscription)),
    el("span", "muted", `${messages(Math.max(total, shown))} in all`),
    (groups.length !== 1 || total > shown) &&
      el("div", "row end", el("small", {}, "All of them:"), actions(all, again)),
  );
  const note = remark(
    `These groups have ${number(shown)} of them. `,
    link(searchLink(all), "See them all"),
  );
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
    const sections = subscriptions.flatMap(({ name, dead }) => {
      const own = groups.filter((group) => group.subscription === name);
      const isWhole = own.length ? !own[0].has_more : groups.length < MOST_GROUPS;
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
