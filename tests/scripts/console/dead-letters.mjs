// Someone on call, whose clock is a day behind, deals with dead letters.
import assert from "node:assert/strict";
import * as on from "./browser.mjs";
const { api, click, confirm, inspect, key, kill, open, page, sees, send } = on;

const statuses = async (status) => (await api(`messages?status=${status}`)).messages.length;
const group = (text) =>
  page.locator(".group").filter({ has: page.getByText(text, { exact: true }) });
await page.clock.setFixedTime(Date.now() - 24 * 3600 * 1000);
await send({}, 27);
const trace = (n) => `no order ${n}\n  at charge (billing.js:${n})`;
await kill("timeout", "timeout", ...Array(3).fill("gateway timeout 504"));
await kill(...Array.from({ length: 22 }, (_, n) => trace(n)));

await open("dead-letters");
for (const [typed, expected] of [
  ["ak_wrong", "not known"],
  [` ${key} `, "27 messages in all"],
]) {
  await page.getByLabel("Key", { exact: true }).fill(typed);
  await inspect("key");
  await click("Open the console");
  await sees(expected);
}
assert.equal(await page.locator(".group").count(), 3);
await inspect("dead-letters");

// A group is exactly what it shows, though its error is a part of another's.
await click("Discard", group("timeout"));
await confirm("Discard 2 messages", "2 messages discarded");
assert.equal(await statuses("discarded"), 2);

// An error of several lines is found.
await open("messages");
await sees("choose a status such as dead");
await page.getByLabel("Error contains").fill(trace(7));
await click("Search");
await page.waitForFunction(() => document.querySelectorAll("tbody tr").length === 1);

// What dies after the count is not swept along, even if it was accepted before.
const [late] = await send();
await open("dead-letters");
await click("Replay", page.locator(".group", { hasText: "no order" }));
await sees("Replay 22 messages?");
await inspect("confirm");
await kill(trace(99));
await confirm("Replay 22 messages", "22 messages replayed");
assert.equal((await api(`messages/${late}`)).status, "dead");
assert.equal(await statuses("dead"), 4);

// The timeline has the operator's steps.
await open(`messages/${late}`);
await click("Replay");
await confirm("Replay 1 message", "replayed");
await api("discards", { message_ids: [late], status: "published" });
await sees("orders: discarded");
const steps = await page.locator(".timeline").innerText();
assert.match(steps, /attempt 1 failed[^]*orders: replayed[^]*orders: discarded/);

await open("audit");
await sees("key:on-call", on.row("22"));
await inspect("audit");
await open("messages/nothing");
await sees("no such message");
await on.finish();
