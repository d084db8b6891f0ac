import { randomUUID } from "node:crypto";
import { Gateway } from "./gateway.js";
import type { Event, Handler, Options, Sent, Status } from "./types.js";
import { Worker } from "./worker.js";

export interface WorkOptions {
  /** How many handlers run at once; 1 if absent. */
  concurrency?: number;
  /** Stops the worker, in place of SIGTERM and SIGINT. */
  stop?: AbortSignal;
  /** Hears of failed attempts and outages; `console.warn` if absent. */
  log?: (text: string, error?: unknown) => void;
}

/** In quotes and escaped, a header can carry any key as ASCII. */
const quoted = (key: string): string =>
  JSON.stringify(key).replace(
    /[^ -~]/g,
    (letter) => `\\u${letter.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );

export class Client {
  readonly #gateway: Gateway;

  /**
   * `url` and `key` default to ACKGATE_URL and ACKGATE_KEY. A call is tried again for up to
   * `deadline` seconds.
   */
  constructor(url?: string, key?: string, { deadline = 30 }: { deadline?: number } = {}) {
    url ||= process.env.ACKGATE_URL || "http://127.0.0.1:8080";
    key ||= process.env.ACKGATE_KEY ?? "";
    this.#gateway = new Gateway(url.trim(), key.trim(), deadline);
  }

  /** Resolves once the event is stored. It is stored once, however many tries that takes. */
  send(routing_key: string, payload: unknown, options: Options = {}): Promise<Sent> {
    const idempotency_key = options.idempotency_key ?? randomUUID();
    const body = { ...options, routing_key, payload, idempotency_key };
    return this.#gateway.call({ path: "events", body, idempotency_key });
  }

  /** Stores up to 1,000 events, or none of them. */
  async send_batch(
    events: Iterable<Event>,
    options: { idempotency_key?: string } = {},
  ): Promise<Sent[]> {
    const [body, idempotency_key] = [[...events], options.idempotency_key ?? randomUUID()];
    if (body.length === 0) return [];
    const headers = { "idempotency-key": quoted(String(idempotency_key)) };
    const call = { path: "events/batch", body, headers, idempotency_key };
    return (await this.#gateway.call<{ messages: Sent[] }>(call)).messages;
  }

  /** With `wait`, resolves when the message gets there or ends, or after `timeout` seconds. */
  status(
    message_id: string,
    { wait, timeout = 30 }: { wait?: "published" | "consumed"; timeout?: number } = {},
  ): Promise<Status> {
    const query = wait ? `?${new URLSearchParams({ wait, timeout: String(timeout) })}` : "";
    const path = `messages/${encodeURIComponent(message_id)}${query}`;
    return this.#gateway.call({ path, wait: wait ? timeout : 0 });
  }

  /** Handles messages until `stop` aborts or, without one, until SIGTERM or SIGINT. */
  async work<Payload = unknown>(
    subscription: string,
    handle: Handler<Payload>,
    { concurrency = 1, stop, log = console.warn }: WorkOptions = {},
  ): Promise<void> {
    if (!Number.isInteger(concurrency) || concurrency < 1)
      throw new RangeError("concurrency must be a whole number, 1 or more");
    const [signalled, signals] = [new AbortController(), stop ? [] : ["SIGTERM", "SIGINT"]];
    const stopListening = () => {
      signals.forEach((name) => process.off(name, stopListening));
      signalled.abort();
    };
    // A second signal finds no listener, and ends the process.
    signals.forEach((name) => process.on(name, stopListening));
    const options = { concurrency, stop: stop ?? signalled.signal, log };
    await new Worker(this.#gateway, subscription, handle as Handler, options)
      .run()
      .finally(stopListening);
  }
}
