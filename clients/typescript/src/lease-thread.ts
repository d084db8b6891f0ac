// Runs `Leases` in a thread with its own event loop, which no handler can block.
//
// Pulls and reports run there too. A blocked loop would leave a pull's answer unread, or an ack
// unsent, until the lease had run out.

import { once } from "node:events";
import { inspect } from "node:util";
import { MessageChannel, type MessagePort, Worker as Thread } from "node:worker_threads";
import { GiveUp, Refused, Unavailable } from "./errors.js";
import {
  type Command,
  type LeaseSettings,
  type Notice,
  type Reply,
  serveLeases,
} from "./lease-server.js";
import { readMessages } from "./messages.js";
import type { Log, Message } from "./types.js";

export interface Lease {
  serial: number;
  message: Message;
  lost: AbortController;
}

function describe(error: unknown): string {
  if (error instanceof GiveUp) return error.message;
  return error instanceof Error || typeof error === "string" ? String(error) : inspect(error);
}

export class LeaseThread {
  readonly #held = new Map<number, Lease>();
  readonly #done: number[] = [];
  /** Takes the next reply. A worker asks one question at a time. */
  #onReply: (reply: Reply | Error) => void = () => {};
  #crash?: Error;

  static async start(settings: LeaseSettings, log: Log): Promise<LeaseThread> {
    const { port1, port2: port } = new MessageChannel();
    try {
      // The program's own flags would preload its modules again, and some are refused in a thread.
      const thread = new Thread(new URL("./lease-main.js", import.meta.url), { execArgv: [] });
      await once(thread, "message");
      thread.postMessage({ port, settings }, [port]);
      return new LeaseThread(port1, log, thread);
    } catch (error) {
      // A bundler may have left the thread's file behind.
      log(`ackgate: no thread keeps the leases, so handlers must not block: ${error}`);
      serveLeases(port, settings);
      return new LeaseThread(port1, log);
    }
  }

  private constructor(
    private readonly port: MessagePort,
    log: Log,
    private readonly thread?: Thread,
  ) {
    port.on("message", (message: Reply | Notice) => {
      if (message.kind === "lost") this.#lose(message.serial);
      else if (message.kind === "log") log(message.text);
      else this.#onReply(message);
    });
    thread?.on("error", (error) => {
      this.#crash = error;
      [...this.#held.keys()].forEach((serial) => this.#lose(serial));
      this.#onReply(error);
    });
  }

  async pull(count: number): Promise<Lease[]> {
    const reply = await this.#ask({ kind: "pull", count });
    if (reply.kind === "failed") throw new (reply.isRefused ? Refused : Unavailable)(reply.problem);
    if (reply.kind !== "pulled") throw new Error("the lease thread has answered out of turn");
    return readMessages(reply.text).map((message, index) => {
      const lease = { serial: reply.serials[index], message, lost: new AbortController() };
      Object.defineProperty(message, "lease_lost", { get: () => lease.lost.signal });
      this.#held.set(lease.serial, lease);
      return lease;
    });
  }

  /** Handlers that end in one turn of the event loop share one call to the gateway. */
  ack({ serial }: Lease): void {
    this.#held.delete(serial);
    if (this.#done.push(serial) === 1) setImmediate(() => this.#tellAcks());
  }

  nack({ serial }: Lease, error: unknown): void {
    this.#held.delete(serial);
    this.#tell({ kind: "nack", serial, error: describe(error), retry: !(error instanceof GiveUp) });
  }

  release(leases: Lease[]): void {
    const serials = leases.map(({ serial }) => serial);
    serials.forEach((serial) => this.#held.delete(serial));
    this.#tell({ kind: "release", serials });
  }

  async untilReported(butFor = 0): Promise<void> {
    this.#tellAcks();
    await this.#ask({ kind: "untilReported", butFor });
  }

  async close(): Promise<void> {
    this.port.close();
    await this.thread?.terminate();
  }

  #lose(serial: number): void {
    this.#held.get(serial)?.lost.abort(new Error("the lease on this message was lost"));
  }

  #tellAcks(): void {
    if (this.#done.length > 0) this.#tell({ kind: "ack", serials: this.#done.splice(0) });
  }

  #tell(command: Command): void {
    this.port.postMessage(command);
  }

  #ask(command: Command): Promise<Reply> {
    return new Promise((resolve, reject) => {
      if (this.#crash) return reject(this.#crash);
      this.#onReply = (reply) => (reply instanceof Error ? reject(reply) : resolve(reply));
      this.#tell(command);
    });
  }
}
