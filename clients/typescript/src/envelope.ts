// Turns an event into the envelope that the gateway takes.

import { types } from "node:util";
import { encode } from "./json.js";
import type { Event } from "./types.js";

const KEYS = ["idempotency_key", "ordering_key", "correlation_id"] as const;

/** Refuses a number that may have been rounded, since two different keys could then be one. */
export function keyAsText(name: string, key: unknown): string {
  if (typeof key === "string") return key;
  if (typeof key === "bigint" || Number.isSafeInteger(key)) return String(key);
  // An id object, such as a database's, may say what text stands for it.
  const text: unknown = JSON.parse(encode({ [name]: key }))[name];
  if (typeof text === "string") return text;
  throw new TypeError(`${name} must be a string, a bigint or a whole number below 2^53`);
}

export function envelope(event: Event): object {
  const fields: Record<string, unknown> = { ...event };
  for (const name of KEYS) if (event[name] != null) fields[name] = keyAsText(name, event[name]);
  if (types.isUint8Array(event.payload)) {
    delete fields.payload;
    fields.payload_base64 = Buffer.from(event.payload).toString("base64");
  }
  return fields;
}
