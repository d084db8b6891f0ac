export { Client, type WorkOptions } from "./client.js";
export { AckgateError, BadSignature, GiveUp, Refused, Unavailable } from "./errors.js";
export { verify_push } from "./push.js";
export type * from "./types.js";
