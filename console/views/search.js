// Finding messages, and acting on all that are found.

import { call } from "../api.js";
import { actions } from "../bulk.js";
import { button, code, el, empty, fill, link, notice, remark, table } from "../dom.js";
import { badge, routingKey, time } from "../format.js";
import { messageLink, paging, searchLink } from "../links.js";
import { revealResults, searchAt, wayHere } from "../place.js";
import { readingLimit, rights, UNSENT } from "../rights.js";
import { update } from "../update.js";

/** @import { Message } from "../api.js" */

/** What can be done with all messages of each status, beside erasing them. */
const VERBS = /** @type {Record<string, ("Replay" | "Discard")[] | undefined>} */ ({
  scheduled: ["Discard"],
  pending: ["Discard"],
  unroutable: ["Replay", "Discard"],
  failed: ["Replay", "Discard"],
  cancelled: [],
  published: ["Replay", "Discard"],
  consumed: ["Replay"],
  dead: ["Replay", "Discard"],
  discarded: [],
  expired: [],
});
/** With a subscription, a search for one of these goes by that subscription's delivery. */
const DELIVERY_STATUSES = ["published", "consumed", "dead", "discarded", "expired"];
const FOR_ALL_SUBSCRIPTIONS =
  "An unsent message is for all its subscriptions. To change these, leave out the subscription.";
const TEXTS = {
  id: "Message id",
  subscription: "Subscription",
  topic: "Topic",
  routing_key: "Routing key",
  payload: "Payload",
  correlation_id: "Correlation id",
  caused_by: "Caused by",
  idempotency_key: "Idempotency key",
  ordering_key: "Ordering key",
};
/** @type {Record<string, string | undefined>} */
const EXAMPLES = { topic: "order.*", payload: "customer.id=42" };
/** An error may have several lines. */
const ERRORS = { error: "Error contains", error_like: "Error is like" };
const TIMES = { since: "Accepted since", until: "Accepted before" };
/** Empty pages are passed over only for so long, since each costs Postgres a scan. */
const SEARCH_SECONDS = 5;

const REMEMBERED_PAGES = 100;

/** @typedef {{messages: Message[], next_cursor: string | null}} Page */
/**
 * The pages that have been shown, by their query. Going back shows the same messages, whatever has come since.
 * @type {Map<string, {ids: string[], next_cursor: string | null, foundAt: string}>}
 */
const shownPages = new Map();

/** @param {string} moment */
function localTime(moment) {
  const date = new Date(moment);
  return isNaN(+date)
    ? ""
    : new Date(+date - date.getTimezoneOffset() * 60000).toISOString().slice(0, 19);
}

/** @param {Record<string, string>} filter @param {() => unknown} again */
function filters(filter, again) {
  const options = ["", ...Object.keys(VERBS)].map((value) =>
    el("option", { value, selected: value === filter.status }, value || "any"),
  );
  /** @param {Record<string, string>} labels @param {(name: string, value: string) => HTMLElement} field */
  const fields = (labels, field) =>
    Object.entries(labels).map(([name, label]) =>
      el("label", {}, label, field(name, filter[name] ?? "")),
    );
  const form = el(
    "form",
    "card filters",
    el("label", {}, "Status", el("select", { name: "status" }, ...options)),
    ...fields(TEXTS, (name, value) =>
      el("input", { name, value, placeholder: EXAMPLES[name] ?? "", spellcheck: false }),
    ),
    ...fields(TIMES, (name, value) =>
      el("input", { name, type: "datetime-local", step: "1", value: localTime(value) }),
    ),
    ...fields(ERRORS, (name, value) => el("textarea", { name, value, rows: 1, spellcheck: false })),
    el("button", "good", "Search"),
  );
  form.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || !(event.target instanceof HTMLTextAreaElement))
      return;
    event.preventDefault();
    form.requestSubmit();
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    const given = /** @type {HTMLInputElement[]} */ ([...form.elements])
      .map(({ name, value }) => [name, value.trim()])
      .filter(([name, value]) => name && value);
    const { id, ...wanted } = Object.fromEntries(
      given.map(([name, value]) => [name, name in TIMES ? new Date(value).toISOString() : value]),
    );
    if (searchAt(id ? messageLink(id) : searchLink(wanted))) return;
    again();
    revealResults();
  };
  return form;
}

/** @param {Message[]} messages */
const list = (messages) =>
  table(
    ["Message", "Status", "Routing key", "Deliveries", "Accepted"],
    messages.map(({ message_id, status, routing_key, accepted_at, erased_at, deliveries }) => [
      message_id,
      link(messageLink(message_id), el("code", "whole", message_id)),
      el("div", "row", badge(status), erased_at && badge("erased")),
      routingKey(routing_key),
      deliveries.length > 0 &&
        el(
          "div",
          "row",
          ...deliveries.map((each) => badge(each.status, `${each.subscription}: ${each.status}`)),
        ),
      time(accepted_at),
    ]),
  );

/** @param {Record<string, string>} filter @param {() => unknown} again */
function bulkButtons(filter, again) {
  if (filter.subscription && UNSENT.includes(filter.status))
    return rights.operator && remark(FOR_ALL_SUBSCRIPTIONS);
  const lacksSubscription = filter.status === "consumed" && !filter.subscription;
  const verbs = lacksSubscription ? [] : (VERBS[filter.status] ?? []);
  const hint = lacksSubscription
    ? "To replay consumed messages, name a subscription."
    : "To replay or discard many at once, choose a status such as dead.";
  const buttons = Object.keys(filter).length > 0 && actions(filter, again, [...verbs, "Erase"]);
  const isRefused = !rights.operator && verbs.length > 0 && !buttons;
  const text = verbs.length ? "All that match this search:" : hint;
  return !isRefused && el("div", "row", remark(text), buttons);
}

/** @param {boolean} hasMore @param {boolean} isFiltered */
function nothing(hasMore, isFiltered) {
  if (hasMore) return empty("None so far", "Next looks further back. A time narrows the search.");
  const why = "Keys and ids must match exactly, and finished messages are kept only for a while.";
  if (readingLimit()) return empty("Nothing that this key may read", isFiltered && why);
  return isFiltered
    ? empty("No message matches", why)
    : empty("No messages yet", "POST an event to ", code("/events"), " and it appears here.");
}

/** A search does not follow changes, so it says how old it is. @param {string | false | undefined} recalledFrom */
const age = (recalledFrom) =>
  recalledFrom
    ? remark("These were found at ", time(recalledFrom), ". Their statuses were read again.")
    : remark("Searched at ", time(new Date().toISOString()));

/**
 * Leaves out the messages that have been deleted since.
 * @param {{ids: string[], next_cursor: string | null}} page @returns {Promise<Page>}
 */
async function readAgain({ ids, next_cursor }) {
  const read = (/** @type {string} */ id) =>
    call(`messages/${id}`).catch((problem) =>
      problem.code === "not_found" ? [] : Promise.reject(problem),
    );
  return { messages: (await Promise.all(ids.map(read))).flat(), next_cursor };
}

/** @type {import("../main.js").View} */
export function search({ page, query, again }) {
  const filter = Object.fromEntries([...query].filter(([name]) => name !== "page"));
  const [pages, results] = [
    paging(query),
    el("section", "card stack results", empty("Searching…")),
  ];
  fill(page, filters(filter, again), results);

  let earlier = ["paging", "history"].includes(wayHere) && shownPages.get(`${query}`);

  /** @returns {Promise<Page>} */
  async function find() {
    const until = performance.now() + SEARCH_SECONDS * 1000;
    for (let from = pages.from; ;) {
      const answer = await call(`messages?${new URLSearchParams({ ...filter, ...from })}`);
      const isOver = performance.now() > until || !page.isConnected;
      if (answer.messages.length || !answer.next_cursor || isOver) return answer;
      from = { cursor: answer.next_cursor };
    }
  }

  /** @returns {Promise<Page>} */
  async function findAndRemember() {
    const { messages, next_cursor } = await find();
    const ids = messages.map((each) => each.message_id);
    shownPages.delete(`${query}`);
    shownPages.set(`${query}`, { ids, next_cursor, foundAt: new Date().toISOString() });
    if (shownPages.size > REMEMBERED_PAGES) shownPages.delete([...shownPages.keys()][0]);
    return { messages, next_cursor };
  }

  async function refresh() {
    const recalled = earlier;
    const found = recalled ? readAgain(recalled) : findAndRemember();
    const { messages, next_cursor } = await found.catch((error) => {
      update(results, empty("The search failed", error.message));
      throw error;
    });
    earlier = false;
    const [limit, none] = [readingLimit(), nothing(Boolean(next_cursor), query.size > 0)];
    update(
      results,
      limit && notice("warn", limit),
      Boolean(messages.length || next_cursor) && bulkButtons(filter, again),
      el("div", "row", age(recalled && recalled.foundAt), button("Search again", again, "quiet")),
      Boolean(filter.subscription) &&
        DELIVERY_STATUSES.includes(filter.status) &&
        messages.some(({ status }) => status !== filter.status) &&
        remark(
          `The search goes by the delivery to ${filter.subscription}. The column Status is for the whole message.`,
        ),
      pages.buttons(next_cursor),
      messages.length ? list(messages) : next_cursor ? none : pages.ifEmpty(none),
      messages.length > 10 && pages.buttons(next_cursor),
    );
  }
  return { title: "Messages", refresh };
}
