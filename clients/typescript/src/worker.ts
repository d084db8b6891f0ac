// The loop behind `work`. It pulls as many messages as it can start, and runs their handlers.

import { setTimeout as sleep } from "node:timers/promises";
import { types } from "node:util";
import { AckgateError, GiveUp, Refused } from "./errors.js";
import type { Lease, LeaseThread } from "./lease-thread.js";
import type { Handler, Log } from "./types.js";

/** Handlers that end within this time of one another make room for one pull, not one each. */
const GATHER_MS = 10;
const PAUSE_MS = 1000;

export class Worker {
  readonly #lastInLine = new Map<string, Promise<void>>();
  #running = 0;
  #onEnded = (): void => {};

  constructor(
    private readonly leases: LeaseThread,
    private readonly handle: Handler,
    private readonly options: { concurrency: number; stop: AbortSignal; log: Log },
  ) {}

  async run(): Promise<void> {
    try {
      await this.#pullUntilStopped();
    } finally {
      await this.#untilRunning(0);
      await this.leases.untilReported();
    }
  }

  async #pullUntilStopped(): Promise<void> {
    const { concurrency, stop, log } = this.options;
    let lastTrouble;
    let hasPulled = false;
    while (!stop.aborted) {
      try {
        const leases = await this.leases.pull(concurrency - this.#running);
        lastTrouble = undefined;
        hasPulled = true;
        if (stop.aborted) return this.leases.release(leases);
        leases.forEach((lease) => this.#start(lease));
      } catch (error) {
        if (!(error instanceof AckgateError)) throw error;
        const isFromProxy = error.code === "unexpected_answer" && hasPulled;
        if (error instanceof Refused && !isFromProxy) throw error;
        if (error.code !== lastTrouble) log(`ackgate: cannot pull, and will keep trying: ${error}`);
        lastTrouble = error.code;
        await sleep(PAUSE_MS);
      }
      await Promise.race([this.#untilRunning(0), sleep(GATHER_MS)]);
      await this.#untilRunning(concurrency - 1);
      await this.leases.untilReported(2 * concurrency);
    }
  }

  /** A later call takes the place of an earlier one, which then never resolves. */
  #untilRunning(atMost: number): Promise<void> {
    return new Promise((resume) => {
      this.#onEnded = () => void (this.#running <= atMost && resume());
      this.#onEnded();
    });
  }

  #start(lease: Lease): void {
    // A key's next message can come while a handler that has lost its lease is still at work.
    const { message_id, ordering_key, sequence } = lease.message;
    const line = sequence === null ? message_id : `key ${ordering_key}`;
    this.#running++;
    const attempt = this.#attempt(lease, this.#lastInLine.get(line)).finally(() => {
      if (this.#lastInLine.get(line) === attempt) this.#lastInLine.delete(line);
      this.#running--;
      this.#onEnded();
    });
    this.#lastInLine.set(line, attempt);
  }

  async #attempt(lease: Lease, ahead?: Promise<void>): Promise<void> {
    const { message } = lease;
    if (ahead) {
      await ahead;
      if (this.options.stop.aborted || message.lease_lost.aborted)
        return this.leases.release([lease]);
    }
    try {
      if (types.isGeneratorObject(await this.handle.call(undefined, message)))
        throw new TypeError("the handler is a generator, so none of it has run");
      this.leases.ack(lease);
    } catch (error) {
      this.leases.nack(lease, error);
      if (!(error instanceof GiveUp))
        this.options.log(`ackgate: attempt ${message.attempt} at ${message.message_id}:`, error);
    }
  }
}
