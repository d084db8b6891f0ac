// What a handler makes of a message: a result, and events to send with the ack.

import { envelope } from "./envelope.js";
import { encode } from "./json.js";
import type { Options } from "./types.js";

/** As it goes between threads. `fields` is JSON that follows the lease's own fields in its ack. */
export interface Made {
  fields: string;
  events: number;
}

/** Writes JSON at once, so that a value that cannot be sent fails the handler. */
export class Output {
  /** The field with its name, or nothing. */
  #result = "";
  readonly #events: string[] = [];
  #isClosed = false;

  emit(routing_key: string, payload: unknown, options: Options = {}): void {
    this.#checkOpen();
    this.#events.push(encode(envelope({ ...options, routing_key, payload })));
  }

  setResult(value: unknown): void {
    this.#checkOpen();
    this.#result = encode({ result: value }).slice(1, -1);
  }

  close(): Made {
    this.#isClosed = true;
    const result = this.#result && `,${this.#result}`;
    const events = this.#events.length === 0 ? "" : `,"events":[${this.#events.join()}]`;
    return { fields: result + events, events: this.#events.length };
  }

  #checkOpen(): void {
    if (this.#isClosed)
      throw new Error("the handler of this message has ended, so this would be lost");
  }
}
