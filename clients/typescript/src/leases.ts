// A worker's side of its leases: taking them, keeping them, and saying how each ended.

import { setTimeout as sleep } from "node:timers/promises";
import type { AckgateError } from "./errors.js";
import { type Gateway, seconds } from "./gateway.js";
import type { Message } from "./types.js";

/** A pull is never cut off, since its messages would lose an attempt. So a stop may take this long. */
const PULL_SECONDS = 2;
export const MOST_IN_A_CALL = 1000;
/** How long an ack waits for a pull to go with. */
const ACK_MS = 2;

/** The gateway's answer to a pull, and the serial number of each message's lease. */
export interface Pulled {
  text: string;
  serials: number[];
}

interface Held {
  /** Tells this lease from any other on the same message. */
  serial: number;
  message_id: string;
  lease_id: string;
  /** When it began, or was last extended. */
  since: number;
  /** For how many seconds. */
  length: number;
}

const named = ({ message_id, lease_id }: Held) => ({ message_id, lease_id });

const pathOf = (subscription: string): string =>
  `subscriptions/${encodeURIComponent(subscription)}`;

/** Whether this thread's calls get through. It gives back a lease that no message has. */
export function canWork(gateway: Gateway, subscription: string): Promise<boolean> {
  const body = { leases: [{ message_id: "00000000-0000-0000-0000-000000000000", attempt: 1 }] };
  return gateway
    .call({ path: `${pathOf(subscription)}/release`, expects: "stale", body, deadline: 0 })
    .then(
      () => true,
      () => false,
    );
}

export class Leases {
  readonly #path: string;
  readonly #held = new Map<number, Held>();
  readonly #unsentAcks: ReturnType<typeof named>[] = [];
  readonly #reports = new Set<Promise<void>>();
  #lastSerial = 0;
  #seconds = 0;
  #isPulling = false;
  #isAcking = false;
  #isExtending = false;

  constructor(
    private readonly gateway: Gateway,
    subscription: string,
    private readonly listener: { log(text: string): void; onLost(serial: number): void },
  ) {
    this.#path = pathOf(subscription);
  }

  async pull(count: number, per_key: number): Promise<Pulled> {
    const ack = this.#unsentAcks.splice(0, MOST_IN_A_CALL);
    this.#isPulling = true;
    const { answer, text } = await this.gateway
      .call<{ messages: Message[]; lease_seconds: number; stale?: string[] }>({
        path: `${this.#path}/pull`,
        expects: "messages",
        body: { max: Math.min(count, MOST_IN_A_CALL), wait_seconds: PULL_SECONDS, per_key, ack },
        wait: PULL_SECONDS,
        deadline: 0,
      })
      .then((pulled) => {
        if (pulled.answer.stale) ack.length = 0;
        return pulled;
      })
      .finally(() => {
        this.#isPulling = false;
        // A pull is tried only once, so the acks that it may not have recorded go by themselves.
        this.#unsentAcks.push(...ack);
        this.ack([]);
      });
    this.#seconds = answer.lease_seconds;
    const ids = new Set(answer.messages.map(({ message_id }) => message_id));
    for (const earlier of this.#held.values()) if (ids.has(earlier.message_id)) this.#lose(earlier);
    const serials = answer.messages.map(({ message_id, lease_id }) => {
      const serial = ++this.#lastSerial;
      this.#held.set(serial, {
        serial,
        message_id,
        lease_id,
        since: seconds(),
        length: this.#seconds,
      });
      return serial;
    });
    return { text, serials };
  }

  /** Extends each lease of which a third has gone. */
  keep(): void {
    const goneBy = (share: number) =>
      [...this.#held.values()].filter(({ since, length }) => seconds() - since > length * share);
    goneBy(1).forEach((lease) => this.#lose(lease));
    const due = goneBy(1 / 3).slice(0, MOST_IN_A_CALL);
    if (due.length > 0 && !this.#isExtending) this.#track(this.#extend(due));
  }

  ack(serials: number[]): void {
    for (const serial of serials) {
      const lease = this.#letGo(serial);
      if (lease) this.#unsentAcks.push(named(lease));
    }
    if (!this.#isAcking && this.#unsentAcks.length > 0) this.#track(this.#sendAcks());
  }

  nack(serial: number, error: string, retry: boolean): void {
    const lease = this.#letGo(serial);
    if (!lease) return;
    const body = { ...named(lease), error: error.slice(0, 2048).toWellFormed(), retry };
    this.#track(this.#report("nack", null, body));
  }

  release(serials: number[]): void {
    const held = serials.flatMap((serial) => this.#letGo(serial) ?? []);
    if (held.length > 0) this.#track(this.#report("release", "stale", { leases: held.map(named) }));
  }

  async untilReported(butFor = 0): Promise<void> {
    while (this.#reports.size + this.#unsentAcks.length > butFor) await Promise.race(this.#reports);
  }

  /** Gives nothing if the lease was lost. A handler that was told so may have returned half done. */
  #letGo(serial: number): Held | undefined {
    const lease = this.#held.get(serial);
    this.#held.delete(serial);
    return lease;
  }

  #lose({ serial, message_id }: Held): void {
    if (!this.#letGo(serial)) return;
    this.listener.onLost(serial);
    this.listener.log(`ackgate: lost the lease on ${message_id}, which will be handed out again`);
  }

  #track(report: Promise<void>): void {
    const tracked = report.finally(() => this.#reports.delete(tracked));
    this.#reports.add(tracked);
  }

  async #extend(leases: Held[]): Promise<void> {
    const [since, length] = [seconds(), this.#seconds];
    this.#isExtending = true;
    try {
      const { answer } = await this.gateway.call<{ stale: string[] }>({
        path: `${this.#path}/extend`,
        expects: "stale",
        body: { leases: leases.map(named), lease_seconds: length },
        deadline: length / 3,
      });
      for (const lease of leases) {
        if (answer.stale.includes(lease.message_id)) this.#lose(lease);
        else Object.assign(lease, { since, length });
      }
    } catch (error) {
      this.listener.log(`ackgate: cannot extend leases: ${error}`);
    }
    this.#isExtending = false;
  }

  /** Whatever ends during one call goes in the next. */
  async #sendAcks(): Promise<void> {
    this.#isAcking = true;
    if (!this.#isPulling) await sleep(ACK_MS);
    while (this.#unsentAcks.length > 0)
      await this.#report("ack", "unknown", {
        leases: this.#unsentAcks.splice(0, MOST_IN_A_CALL),
      });
    this.#isAcking = false;
  }

  async #report(action: string, expects: string | null, body: object): Promise<void> {
    await this.gateway.call({ path: `${this.#path}/${action}`, expects, body }).catch((error) => {
      if ((error as AckgateError).code !== "stale_attempt")
        this.listener.log(`ackgate: cannot ${action}, so the lease will run out: ${error}`);
    });
  }
}
