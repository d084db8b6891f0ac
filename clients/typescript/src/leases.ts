// A worker's side of its leases: taking them, keeping them, and saying how each ended.

import { setImmediate as nextTurn } from "node:timers/promises";
import { inspect } from "node:util";
import { type AckgateError, GiveUp } from "./errors.js";
import { type Gateway, seconds } from "./gateway.js";
import type { Message } from "./types.js";

/** A pull is never cut off, since its messages would lose an attempt. So a stop may take this long. */
const PULL_SECONDS = 2;
const MOST_IN_A_CALL = 1000;

export type Log = (text: string, error?: unknown) => void;

export interface Lease {
  message: Message;
  /** When it began, or was last extended. */
  since: number;
  /** For how many seconds. */
  length: number;
  lost: AbortController;
}

const named = ({ message: { message_id, attempt } }: Lease) => ({ message_id, attempt });

function describe(error: unknown): string {
  if (error instanceof GiveUp) return error.message;
  return error instanceof Error || typeof error === "string" ? String(error) : inspect(error);
}

export class Leases {
  readonly #path: string;
  readonly #held = new Map<string, Lease>();
  readonly #unsentAcks: string[] = [];
  readonly #reports = new Set<Promise<void>>();
  #seconds = 0;
  #isAcking = false;
  #isExtending = false;

  constructor(
    private readonly gateway: Gateway,
    subscription: string,
    private readonly log: Log,
  ) {
    this.#path = `subscriptions/${encodeURIComponent(subscription)}`;
  }

  async pull(count: number): Promise<Lease[]> {
    const answer = await this.gateway.call<{ messages: Message[]; lease_seconds: number }>({
      path: `${this.#path}/pull`,
      body: { max: Math.min(count, MOST_IN_A_CALL), wait_seconds: PULL_SECONDS },
      wait: PULL_SECONDS,
      deadline: 0,
    });
    this.#seconds = answer.lease_seconds;
    return answer.messages.map((message) => {
      const lease = {
        message,
        since: seconds(),
        length: this.#seconds,
        lost: new AbortController(),
      };
      Object.defineProperty(message, "lease_lost", { get: () => lease.lost.signal });
      const earlier = this.#held.get(message.message_id);
      if (earlier) this.#lose(earlier);
      this.#held.set(message.message_id, lease);
      return lease;
    });
  }

  /** Extends each lease of which a third has gone. */
  keep(): void {
    const goneBy = (share: number) =>
      [...this.#held.values()].filter(({ since, length }) => seconds() - since > length * share);
    goneBy(1).forEach((lease) => this.#lose(lease));
    const due = goneBy(1 / 3).slice(0, MOST_IN_A_CALL);
    if (due.length > 0 && !this.#isExtending) this.#track(this.#extend(due));
  }

  ack(lease: Lease): void {
    if (!this.#letGo(lease)) return;
    this.#unsentAcks.push(lease.message.message_id);
    if (!this.#isAcking) this.#track(this.#sendAcks());
  }

  nack(lease: Lease, error: unknown): void {
    if (!this.#letGo(lease)) return;
    const text = describe(error).slice(0, 2048).toWellFormed();
    const body = { ...named(lease), error: text, retry: !(error instanceof GiveUp) };
    this.#track(this.#report("nack", body));
  }

  release(leases: Lease[]): void {
    const held = leases.filter((lease) => this.#letGo(lease));
    if (held.length > 0) this.#track(this.#report("release", { leases: held.map(named) }));
  }

  async untilReported(butFor = 0): Promise<void> {
    while (this.#reports.size + this.#unsentAcks.length > butFor) await Promise.race(this.#reports);
  }

  #holds(lease: Lease): boolean {
    return this.#held.get(lease.message.message_id) === lease;
  }

  /** False if the lease was lost. A handler that was told so may have returned half done. */
  #letGo(lease: Lease): boolean {
    return this.#holds(lease) && this.#held.delete(lease.message.message_id);
  }

  #lose(lease: Lease): void {
    if (!this.#letGo(lease)) return;
    const text = `lost the lease on ${lease.message.message_id}, which will be handed out again`;
    this.log(`ackgate: ${text}`);
    lease.lost.abort(new Error(text));
  }

  #track(report: Promise<void>): void {
    const tracked = report.finally(() => this.#reports.delete(tracked));
    this.#reports.add(tracked);
  }

  async #extend(leases: Lease[]): Promise<void> {
    const [since, length] = [seconds(), this.#seconds];
    this.#isExtending = true;
    try {
      const { stale } = await this.gateway.call<{ stale: string[] }>({
        path: `${this.#path}/extend`,
        body: { leases: leases.map(named), lease_seconds: length },
        deadline: length / 3,
      });
      for (const lease of leases) {
        if (stale.includes(lease.message.message_id)) this.#lose(lease);
        else Object.assign(lease, { since, length });
      }
    } catch (error) {
      this.log(`ackgate: cannot extend leases: ${error}`);
    }
    this.#isExtending = false;
  }

  /** Whatever ends during one call goes in the next. */
  async #sendAcks(): Promise<void> {
    this.#isAcking = true;
    await nextTurn();
    while (this.#unsentAcks.length > 0)
      await this.#report("ack", { message_ids: this.#unsentAcks.splice(0, MOST_IN_A_CALL) });
    this.#isAcking = false;
  }

  async #report(action: string, body: object): Promise<void> {
    await this.gateway.call({ path: `${this.#path}/${action}`, body }).catch((error) => {
      if ((error as AckgateError).code !== "stale_attempt")
        this.log(`ackgate: cannot ${action}, so the lease will run out: ${error}`);
    });
  }
}
