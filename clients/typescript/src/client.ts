import { randomUUID } from "node:crypto";
import { address } from "./address.js";
import { envelope, keyAsText } from "./envelope.js";
import { Gateway, type GatewaySettings } from "./gateway.js";
import { LeaseThread } from "./lease-thread.js";
import { MOST_IN_A_CALL } from "./leases.js";
import type { Event, Handler, Key, Log, Options, Sent, Status } from "./types.js";
import { Worker } from "./worker.js";

export interface WorkOptions {
  /** How many handlers run at once; 1 if absent. */
  concurrency?: number;
  /** In an ordered subscription, how many successive messages of one key a pull takes. */
  per_key?: number;
  /** Stops the worker, in place of SIGTERM and SIGINT. */
  stop?: AbortSignal;
  /** Hears of failed attempts and outages; `console.warn` if absent. */
  log?: Log;
}

/** In quotes and escaped, a header can carry any key as ASCII. */
const quoted = (key: string): string =>
  JSON.stringify(key).replace(
    /[^ -~]/g,
    (letter) => `\\u${letter.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );

const keyOrNew = (given?: Key): string => keyAsText("idempotency_key", given ?? randomUUID());

export class Client {
  readonly #settings: GatewaySettings;
  readonly #gateway: Gateway;

  /**
   * `url` and `key` default to ACKGATE_URL and ACKGATE_KEY. A call is tried again for up to
   * `deadline` seconds.
   */
  constructor(url?: string, key?: string, { deadline = 30 }: { deadline?: number } = {}) {
    url ||= process.env.ACKGATE_URL || "http://127.0.0.1:8080";
    key ||= process.env.ACKGATE_KEY ?? "";
    if (!(deadline >= 0)) throw new RangeError("deadline must be a number of seconds, 0 or more");
    this.#settings = { ...address(url.trim(), key.trim()), deadline: Number(deadline) };
    this.#gateway = new Gateway(this.#settings);
  }

  /** Resolves once the event is stored. It is stored once, however many tries that takes. */
  async send(routing_key: string, payload: unknown, options: Options = {}): Promise<Sent> {
    const idempotency_key = keyOrNew(options.idempotency_key);
    const body = envelope({ ...options, routing_key, payload, idempotency_key });
    const call = { path: "events", expects: "message_id", body, idempotency_key };
    return (await this.#gateway.call<Sent>(call)).answer;
  }

  /** Stores up to 1,000 events, or none of them. */
  async send_batch(
    events: Iterable<Event>,
    options: { idempotency_key?: Key } = {},
  ): Promise<Sent[]> {
    // The gateway never sees these options, so it cannot refuse a misspelt one.
    const unknown = Object.keys(options).find((name) => name !== "idempotency_key");
    if (unknown) throw new TypeError(`send_batch has no option ${unknown}`);
    const [body, idempotency_key] = [[...events].map(envelope), keyOrNew(options.idempotency_key)];
    if (body.length === 0) return [];
    const headers = { "idempotency-key": quoted(idempotency_key) };
    const call = { path: "events/batch", expects: "messages", body, headers, idempotency_key };
    return (await this.#gateway.call<{ messages: Sent[] }>(call)).answer.messages;
  }

  /** With `wait`, resolves when the message gets there or ends, or after `timeout` seconds. */
  async status(
    message_id: string,
    { wait, timeout = 30 }: { wait?: "published" | "consumed"; timeout?: number } = {},
  ): Promise<Status> {
    const query = wait ? `?${new URLSearchParams({ wait, timeout: String(timeout) })}` : "";
    const path = `messages/${encodeURIComponent(message_id)}${query}`;
    const call = { path, expects: "message_id", wait: wait ? timeout : 0 };
    return (await this.#gateway.call<Status>(call)).answer;
  }

  /** Handles messages until `stop` aborts or, without one, until SIGTERM or SIGINT. */
  async work<Payload = unknown>(
    subscription: string,
    handle: Handler<Payload>,
    { concurrency = 1, per_key = 1, stop, log = console.warn }: WorkOptions = {},
  ): Promise<void> {
    if (!Number.isInteger(concurrency) || concurrency < 1)
      throw new RangeError("concurrency must be a whole number, 1 or more");
    if (!Number.isInteger(per_key) || per_key < 1 || per_key > MOST_IN_A_CALL)
      throw new RangeError(`per_key must be a whole number from 1 to ${MOST_IN_A_CALL}`);
    const [signalled, signals] = [new AbortController(), stop ? [] : ["SIGTERM", "SIGINT"]];
    const stopListening = () => {
      signals.forEach((name) => process.off(name, stopListening));
      signalled.abort();
    };
    // A second signal finds no listener, and ends the process.
    signals.forEach((name) => process.on(name, stopListening));
    const options = { concurrency, per_key, stop: stop ?? signalled.signal, log };
    const leases = await LeaseThread.start({ gateway: this.#settings, subscription }, log);
    try {
      await new Worker(leases, handle as Handler, options).run();
    } finally {
      stopListening();
      await leases.close();
    }
  }
}
