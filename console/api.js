// The public API, and the shapes of its answers that the console uses.

/**
 * @typedef {{attempt: number, at: string, error: string}} Failure
 * @typedef {{subscription: string, status: string, attempts: number, held_by?: string,
 *   consumed_at: string | null, failures: Failure[], result?: unknown}} Delivery
 * @typedef {{at: string, action: string, subscription: string | null}} Operation
 * @typedef {{message_id: string, status: string, source: string, exchange: string,
 *   routing_key: string, priority: number, correlation_id: string | null, caused_by: string | null,
 *   idempotency_key: string | null, ordering_key: string | null, headers: Record<string, unknown>,
 *   properties: Record<string, string>, accepted_at: string, deliver_at: string | null,
 *   expires_at: string | null, published_at: string | null, erased_at: string | null,
 *   publish_status: string, publish_attempts: number, last_error: string | null, deliveries: Delivery[],
 *   operations: Operation[]}} Message
 * @typedef {{name: string, mode: string, queue: string, url: string | null, state: string,
 *   detail: string | null, paused_by: string | null, state_since: string, depth: number | null,
 *   consumers: number | null, oldest_open_seconds: number | null, retrying: number, dead: number,
 *   ordered: boolean, blocked_keys: number, paced: number, paced_until: string | null}} Subscription
 * @typedef {{name: string, ok: boolean, last_success_at: string | null, last_error: string | null,
 *   last_error_at: string | null}} Job
 * @typedef {{accepted: number, published: number, consumed: number}} Totals
 * @typedef {{counted_at: string, totals: Totals}} Sample
 * @typedef {Sample & {backlog: number, oldest_pending_seconds: number | null, scheduled: number,
 *   unroutable: number, failed: number, broker: {state: string, detail: string | null},
 *   subscriptions: Subscription[], jobs: Job[], settings_error: string | null}} Stats
 */

const KEY = "ackgate-key";
/** Enough for a step of a long call, or a page of a search. */
const LONG_SECONDS = 30;
/** For what is asked all the time. The gateway gives up on Postgres sooner than this. */
export const SHORT_SECONDS = 7;

/** Kept for this tab only. */
export const key = {
  get: () => sessionStorage.getItem(KEY),
  set: (/** @type {string} */ value) => sessionStorage.setItem(KEY, value),
  forget: () => sessionStorage.removeItem(KEY),
};

export class Problem extends Error {
  /** @param {string} code @param {string} detail @param {boolean} mayPass */
  constructor(code, detail, mayPass) {
    super(detail);
    this.code = code;
    this.mayPass = mayPass;
  }
}

/** More text may follow a problem's detail on the page. @param {string} detail */
const asSentence = (detail) => (/[.!?]$/.test(detail) ? detail : `${detail}.`);

/**
 * Gives the answer's text.
 * @param {string} path
 * @param {{body?: object, seconds?: number}} options A body makes it a POST.
 */
export async function request(path, { body, seconds = LONG_SECONDS } = {}) {
  const [answer, text] = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: key.get() ? { authorization: `Bearer ${key.get()}` } : {},
    body: body && JSON.stringify(body),
    signal: AbortSignal.timeout(seconds * 1000),
  })
    .then(async (answer) => /** @type {const} */ ([answer, await answer.text()]))
    .catch(() => {
      throw new Problem("unreachable", "The gateway does not answer.", true);
    });
  if (answer.ok) return text;
  const isOurs = answer.headers.get("content-type") === "application/problem+json";
  const { code, detail = `The answer was HTTP ${answer.status}.` } = isOurs ? JSON.parse(text) : {};
  // The gateway's own text for this is advice to a sender.
  if (code === "database_unavailable")
    throw new Problem(code, "The gateway gets no answer from Postgres.", true);
  throw new Problem(code, asSentence(detail), answer.status >= 500);
}

/** @param {string} number */
const significantDigits = (number) => number.replace(/e.*|\D/gi, "").replace(/^0+|0+$/g, "");

/**
 * A number that JavaScript would round, as in a header or a result, keeps its text. `JSON.stringify` prints that.
 * @param {string} text
 */
const parse = (text) =>
  JSON.parse(text, (_, value, /** @type {{source?: string}} */ { source } = {}) =>
    typeof value === "number" &&
    source &&
    significantDigits(source) !== significantDigits(`${value}`)
      ? /** @type {any} */ (JSON).rawJSON(source)
      : value,
  );

/** @param {string} path @param {object} [body] @returns {Promise<any>} */
export const call = async (path, body) => parse(await request(path, { body }));

/** @param {string} path @returns {Promise<any>} */
export const poll = async (path) => parse(await request(path, { seconds: SHORT_SECONDS }));
