// A worker's side of its leases: taking them, keeping them, and saying how each ended.

import { setTimeout as sleep } from "node:timers/promises";
import { type AckgateError, Refused } from "./errors.js";
import { type Gateway, seconds } from "./gateway.js";
import type { Made } from "./output.js";
import type { Message } from "./types.js";

/** A pull is never cut off, since its messages would lose an attempt. So a stop may take this long. */
const PULL_SECONDS = 2;
export const MOST_IN_A_CALL = 1000;
const MOST_EVENTS_IN_A_CALL = 5000;
/** Well below the 1 MiB at which many proxies refuse a body. */
const BYTES_IN_A_CALL = 512 * 1024;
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
  /** Its ordering key, in an ordered subscription. */
  line: string | null;
  /** When its handler's `timeout` ends, and how long that is. */
  deadline?: { at: number; length: number };
  /** When it began, or was last extended. */
  since: number;
  /** For how many seconds. */
  length: number;
}

type Ack = Held & Made;

const named = ({ message_id, lease_id }: Held) => ({ message_id, lease_id });

const canBeRefused = ({ fields }: Ack): boolean => fields !== "";

/** Takes the first however large it is, so that the gateway can say what is wrong with it. */
function take(unsent: Ack[], most: number): Ack[] {
  let [bytes, events] = [0, 0];
  const end = unsent.findIndex((ack, index) => {
    bytes += Buffer.byteLength(ack.fields);
    events += ack.events;
    return (
      index >= most || (index > 0 && (bytes > BYTES_IN_A_CALL || events > MOST_EVENTS_IN_A_CALL))
    );
  });
  return unsent.splice(0, end < 0 ? unsent.length : end);
}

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
  #unsentAcks: Ack[] = [];
  #sentAcks: Ack[] = [];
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
    // A refusal would fail the pull, and no ack may pass one of its line that could be refused.
    const arePlain = ![...this.#sentAcks, ...this.#unsentAcks].some(canBeRefused);
    const acks = take(this.#unsentAcks, arePlain ? MOST_IN_A_CALL : 0);
    const ack = acks.map(named);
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
        if (pulled.answer.stale) acks.length = 0;
        return pulled;
      })
      .finally(() => {
        this.#isPulling = false;
        // A pull is tried only once, so the acks that it may not have recorded go by themselves.
        this.#unsentAcks.push(...acks);
        this.ack([]);
      });
    this.#seconds = answer.lease_seconds;
    const ids = new Set(answer.messages.map(({ message_id }) => message_id));
    for (const earlier of this.#held.values()) if (ids.has(earlier.message_id)) this.#lose(earlier);
    const serials = answer.messages.map(({ message_id, lease_id, ordering_key, sequence }) => {
      const serial = ++this.#lastSerial;
      this.#held.set(serial, {
        serial,
        message_id,
        lease_id,
        line: sequence === null ? null : ordering_key,
        since: seconds(),
        length: this.#seconds,
      });
      return serial;
    });
    return { text, serials };
  }

  /** Extends each lease of which a third has gone, unless its handler has had its time. */
  keep(): void {
    for (const { serial, deadline } of this.#held.values())
      if (deadline && seconds() > deadline.at) this.timeOut(serial, deadline.length);
    const goneBy = (share: number) =>
      [...this.#held.values()].filter(({ since, length }) => seconds() - since > length * share);
    goneBy(1).forEach((lease) => this.#lose(lease));
    const due = goneBy(1 / 3).slice(0, MOST_IN_A_CALL);
    if (due.length > 0 && !this.#isExtending) this.#track(this.#extend(due));
  }

  setDeadline(serial: number, length: number): void {
    const lease = this.#held.get(serial);
    if (lease) lease.deadline = { at: seconds() + length, length };
  }

  timeOut(serial: number, length: number): void {
    const lease = this.#held.get(serial);
    if (!lease) return;
    const error = `TimeoutError: the handler did not end within ${length} s`;
    this.nack(serial, error, true);
    this.listener.onLost(serial);
    this.listener.log(`ackgate: an attempt at ${lease.message_id} failed: ${error}`);
  }

  ack(done: (Made & { serial: number })[]): void {
    for (const made of done) {
      const lease = this.#letGo(made.serial);
      if (lease) this.#unsentAcks.push({ ...lease, ...made });
    }
    if (!this.#isAcking && this.#unsentAcks.length > 0) this.#track(this.#sendAcks());
  }

  nack(serial: number, error: string, retry: boolean): void {
    const lease = this.#letGo(serial);
    if (lease) this.#track(this.#sendNack(lease, error, retry));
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
    let most = MOST_IN_A_CALL;
    while (this.#unsentAcks.length > 0) {
      const acks = (this.#sentAcks = take(this.#unsentAcks, most));
      const entries = acks.map((ack) => `${JSON.stringify(named(ack)).slice(0, -1)}${ack.fields}}`);
      const error = await this.#try("ack", "unknown", `{"leases":[${entries.join()}]}`);
      most = Math.min(2 * most, MOST_IN_A_CALL);
      const isRefused = error instanceof Refused && acks.some(canBeRefused);
      if (isRefused && acks.length > 1) {
        // Nothing was acked. Smaller calls find the one that is at fault.
        this.#unsentAcks.unshift(...acks);
        most = Math.floor(acks.length / 2);
      } else if (error) await this.#abandon(acks, error, isRefused);
    }
    this.#sentAcks = [];
    this.#isAcking = false;
  }

  /**
   * Those behind these messages in their lines must not be consumed before them. The gateway gives
   * those back, with their attempts unused, when it hears of the failure.
   */
  async #abandon(acks: Ack[], error: AckgateError, isRefused: boolean): Promise<void> {
    const lines = new Set(acks.map(({ line }) => line));
    const isBehind = ({ line }: Held) => line !== null && lines.has(line);
    this.#unsentAcks = this.#unsentAcks.filter((ack) => !isBehind(ack));
    [...this.#held.values()].filter(isBehind).forEach((lease) => this.#lose(lease));
    if (!isRefused)
      return this.listener.log(`ackgate: cannot ack, so the lease will run out: ${error}`);
    this.listener.log(`ackgate: an attempt at ${acks[0].message_id} failed: ${error}`);
    await this.#sendNack(acks[0], String(error), true);
  }

  #sendNack(lease: Held, error: string, retry: boolean): Promise<void> {
    const body = { ...named(lease), error: error.slice(0, 2048).toWellFormed(), retry };
    return this.#report("nack", null, body);
  }

  async #report(action: string, expects: string | null, body: object): Promise<void> {
    const error = await this.#try(action, expects, body);
    if (error && error.code !== "stale_attempt")
      this.listener.log(`ackgate: cannot ${action}, so the lease will run out: ${error}`);
  }

  #try(
    action: string,
    expects: string | null,
    body: object | string,
  ): Promise<AckgateError | undefined> {
    return this.gateway.call({ path: `${this.#path}/${action}`, expects, body }).then(
      () => undefined,
      (error: AckgateError) => error,
    );
  }
}
