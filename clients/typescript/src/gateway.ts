// One call to the gateway, tried again until its deadline. Every call here is safe to repeat.

import { setTimeout as sleep } from "node:timers/promises";
import { type Problem, Refused, Unavailable } from "./errors.js";

/** The gateway answers within 10 s even while Postgres is silent. */
const TRY_SECONDS = 15;
const FIRST_PAUSE_SECONDS = 0.1;
const LONGEST_PAUSE_SECONDS = 2;

export const seconds = (): number => performance.now() / 1000;

export interface Call {
  path: string;
  /** Without one, the call is a GET. */
  body?: unknown;
  headers?: Record<string, string>;
  /** How long the gateway is asked to hold its answer back. */
  wait?: number;
  /** In place of the client's. 0 allows one whole try. */
  deadline?: number;
  idempotency_key?: string;
}

type Try<Answer> = { answer: Answer } | { problem: Problem; retryAfter: number; cause?: unknown };

/** JSON has no NaN, and would send null in its place without a word. */
function finite(_: string, value: unknown): unknown {
  if (typeof value !== "number" || Number.isFinite(value)) return value;
  throw new TypeError(`${value} cannot be sent as JSON`);
}

export class Gateway {
  readonly #url: string;
  readonly #headers: Record<string, string> = { "content-type": "application/json" };
  readonly #deadline: number;

  constructor(url: string, key: string, deadline: number) {
    if (!/^https?:\/\//i.test(url))
      throw new TypeError("the gateway's URL must start with http:// or https://");
    if (/[^ -~]/.test(key)) throw new TypeError("the API key holds a character that no key has");
    this.#url = new URL(url).href.replace(/\/*$/, "/");
    this.#deadline = deadline;
    if (key) this.#headers.authorization = `Bearer ${key}`;
  }

  async call<Answer>(call: Call): Promise<Answer> {
    const body = call.body === undefined ? undefined : JSON.stringify(call.body, finite);
    const deadline = call.deadline ?? this.#deadline;
    const endsAt = seconds() + (deadline && deadline + (call.wait ?? 0));
    let left = deadline || TRY_SECONDS;
    for (let step = FIRST_PAUSE_SECONDS; ; step = Math.min(step * 2, LONGEST_PAUSE_SECONDS)) {
      const tried = await this.#try<Answer>(call, body, Math.min(left, TRY_SECONDS));
      if ("answer" in tried) return tried.answer;
      const status = tried.problem.status ?? 0;
      // A proxy with no gateway behind it may say 404, which tells nothing of an earlier try.
      const isFinal = tried.problem.code !== "unexpected_answer" || step === FIRST_PAUSE_SECONDS;
      if (status >= 300 && status < 500 && status !== 408 && status !== 429 && isFinal)
        throw new Refused(tried.problem);
      const pause = tried.retryAfter + (step * (1 + Math.random())) / 2;
      left = endsAt - seconds() - pause;
      if (left <= 0) {
        const error = new Unavailable(tried.problem, { cause: tried.cause });
        throw Object.assign(error, { idempotency_key: call.idempotency_key });
      }
      await sleep(pause * 1000);
    }
  }

  async #try<Answer>(call: Call, body: string | undefined, time: number): Promise<Try<Answer>> {
    try {
      const response = await fetch(this.#url + call.path, {
        method: body === undefined ? "GET" : "POST",
        headers: { ...this.#headers, ...call.headers },
        body,
        // Following one would turn a POST into a GET.
        redirect: "manual",
        signal: AbortSignal.timeout(Math.ceil((time + (call.wait ?? 0)) * 1000)),
      });
      const { status, ok, headers } = response;
      const json = await response.json().catch(() => null);
      if (ok && json) return { answer: json as Answer };
      const detail = `the answer (HTTP ${status}) is not a gateway's`;
      const problem = { code: "unexpected_answer", detail, ...(json as object), status };
      return { problem, retryAfter: Number(headers.get("retry-after")) || 0 };
    } catch (cause) {
      const detail = `the gateway does not answer: ${(cause as Error).cause ?? cause}`;
      return { problem: { code: "unreachable", detail }, retryAfter: 0, cause };
    }
  }
}
