// What the key in use may do, so that the console offers nothing that would be refused.

import { key, poll } from "./api.js";

/** @typedef {{name: string, publish: string[], subscriptions: string[], operate: string[],
 *   operator: boolean, monitor: boolean}} Rights */

/** @type {Rights} */
export let rights = {
  name: "",
  publish: [],
  subscriptions: [],
  operate: [],
  operator: false,
  monitor: false,
};
/** @type {string | null | undefined} */
let askedWith;

/** Asks once for each key. */
export async function loadRights() {
  const given = key.get();
  if (askedWith !== given) rights = await poll("key");
  askedWith = given;
}

/** @param {string} subscription */
export const mayOperate = (subscription) =>
  rights.operator ||
  rights.operate.some((name) =>
    name.endsWith("*") ? subscription.startsWith(name.slice(0, -1)) : name === subscription,
  );

export const mayOperateAny = () => rights.operator || rights.operate.length > 0;

/** Whether it may see the whole gateway's figures. */
export const mayMonitor = () => rights.operator || rights.monitor;

/** Says which messages the key may read, unless it may read all. */
export function readingLimit() {
  if (rights.operator) return null;
  const names = [...new Set([...rights.subscriptions, ...rights.operate])].join(", ");
  if (!names && !rights.publish.length)
    return `The key ${rights.name} may not read others' messages. That needs operator, operate or subscriptions.`;
  const others = names && `, and those for ${names}`;
  return `The key ${rights.name} may read only the messages that it has sent${others}.`;
}

/** A message with one of these statuses can only be changed for all its subscriptions at once. */
export const UNSENT = ["scheduled", "pending", "unroutable", "failed"];

/** @param {string} verb @param {import("./bulk.js").Selector} selector */
export function mayChange(verb, { subscription, status }) {
  if (rights.operator) return true;
  if (verb === "Erase" || UNSENT.includes(String(status))) return false;
  return subscription ? mayOperate(String(subscription)) : mayOperateAny();
}
