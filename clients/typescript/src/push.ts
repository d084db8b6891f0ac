// Checking a push, which is signed as Standard Webhooks has it.

import { createHmac, timingSafeEqual } from "node:crypto";
import { unescape } from "node:querystring";
import { BadSignature } from "./errors.js";
import { parseExactly, withExact } from "./json.js";
import type { Push } from "./types.js";

const TOLERANCE_SECONDS = 300;

/** Those of `fetch`, or a plain object such as Node's. */
type AnyHeaders = Iterable<[string, string]> | Record<string, string | string[] | undefined>;

/** A body that is not JSON in UTF-8 stays as it is. */
function read(
  body: Buffer,
  headers: Map<string, string>,
  parse: (text: string) => unknown,
): unknown {
  // Bytes such as protobuf can happen to read as JSON, so the gateway marks them.
  if (headers.has("ackgate-binary")) return body;
  const isCloudEventWithoutData = body.length === 0 && headers.has("ce-specversion");
  if (isCloudEventWithoutData) return null;
  try {
    return parse(new TextDecoder("utf-8", { fatal: true }).decode(body));
  } catch {
    return body;
  }
}

/** Gives the message, or throws `BadSignature`. `body` must be the request's own bytes. */
export function verify_push<Payload = unknown>(
  secret: string,
  headers: AnyHeaders,
  body: Uint8Array | ArrayBuffer | string,
): Push<Payload> {
  const key = Buffer.from(secret.trim().replace(/^whsec_/, ""), "base64");
  if (key.length === 0) throw new TypeError("the push secret is empty");
  const entries = Symbol.iterator in headers ? [...headers] : Object.entries(headers);
  const given = new Map(entries.map(([name, value]) => [name.toLowerCase(), String(value ?? "")]));
  const [message_id = "", signedAt] = [given.get("webhook-id"), given.get("webhook-timestamp")];
  const bytes = Buffer.from(body as Uint8Array);
  const mac = createHmac("sha256", key).update(`${message_id}.${signedAt}.`).update(bytes);
  const expected = Buffer.from(`v1,${mac.digest("base64")}`);
  const signatures = (given.get("webhook-signature") ?? "").split(" ").map((s) => Buffer.from(s));
  const refuse = (detail: string) => new BadSignature({ code: "bad_signature", detail });
  if (
    !signatures.some((each) => each.length === expected.length && timingSafeEqual(each, expected))
  )
    throw refuse("the signature does not fit the body and the secret");
  if (!(Math.abs(Date.now() / 1000 - Number(signedAt)) <= TOLERANCE_SECONDS))
    throw refuse("the timestamp is more than 5 minutes from now");

  const text = (name: string) => unescape(given.get(`ackgate-${name}`) ?? "") || null;
  const [payload, sequence] = [read(bytes, given, JSON.parse), text("sequence")];
  const push = {
    message_id,
    routing_key: text("routing-key") ?? "",
    payload: payload as Payload,
    attempt: Number(text("attempt") ?? 1),
    accepted_at: text("accepted-at") ?? new Date().toISOString(),
    correlation_id: text("correlation-id"),
    ordering_key: text("ordering-key"),
    sequence: sequence === null ? null : Number(sequence),
  };
  return withExact(push, () => ({
    payload: payload === bytes ? bytes : read(bytes, given, parseExactly),
    sequence: parseExactly(sequence ?? "null") as Push["exact"]["sequence"],
  }));
}
