// Serves `Leases` on a message port. `LeaseThread` is the other end.

import type { MessagePort } from "node:worker_threads";
import { AckgateError, type Problem, Refused } from "./errors.js";
import { Gateway, type GatewaySettings } from "./gateway.js";
import { canWork, Leases, type Pulled } from "./leases.js";
import type { Made } from "./output.js";

const CHECK_LEASES_MS = 100;

export interface LeaseSettings {
  gateway: GatewaySettings;
  subscription: string;
}

/** A lease is named by its serial number. */
export type Command =
  | { kind: "pull"; count: number; perKey: number }
  | { kind: "probe" }
  | { kind: "untilReported"; butFor: number }
  | { kind: "setDeadline" | "timeOut"; serial: number; seconds: number }
  | { kind: "ack"; done: (Made & { serial: number })[] }
  | { kind: "nack"; serial: number; error: string; retry: boolean }
  | { kind: "release"; serials: number[] };

/** An error loses its class and fields on the way between threads, so `failed` has its parts. */
export type Reply =
  | ({ kind: "pulled" } & Pulled)
  | { kind: "failed"; problem: Problem; isRefused: boolean }
  | { kind: "probed"; canWork: boolean }
  | { kind: "reported" };

export type Notice = { kind: "lost"; serial: number } | { kind: "log"; text: string };

function failed(error: unknown): Reply {
  if (!(error instanceof AckgateError)) throw error;
  const { code, detail, status, field, index } = error;
  const problem = { code, detail, status, field, index };
  return { kind: "failed", problem, isRefused: error instanceof Refused };
}

/** Runs until the port closes. */
export function serveLeases(port: MessagePort, { gateway, subscription }: LeaseSettings): void {
  const post = (message: Reply | Notice) => port.postMessage(message);
  const leases = new Leases(new Gateway(gateway), subscription, {
    log: (text) => post({ kind: "log", text }),
    onLost: (serial) => post({ kind: "lost", serial }),
  });
  const keeping = setInterval(() => leases.keep(), CHECK_LEASES_MS);
  port.on("close", () => clearInterval(keeping));
  port.on("message", async (command: Command) => {
    switch (command.kind) {
      case "pull":
        return leases.pull(command.count, command.perKey).then(
          (pulled) => post({ kind: "pulled", ...pulled }),
          (error) => post(failed(error)),
        );
      case "probe":
        return post({ kind: "probed", canWork: await canWork(new Gateway(gateway), subscription) });
      case "untilReported":
        await leases.untilReported(command.butFor);
        return post({ kind: "reported" });
      case "setDeadline":
      case "timeOut":
        return leases[command.kind](command.serial, command.seconds);
      case "ack":
        return leases.ack(command.done);
      case "nack":
        return leases.nack(command.serial, command.error, command.retry);
      case "release":
        return leases.release(command.serials);
    }
  });
}
