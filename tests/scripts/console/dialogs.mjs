// A dialog claims only what happens, also under load, with copies in the broker, and with Postgres down.
import assert from "node:assert/strict";
import * as on from "./browser.mjs";
const { api, askFor, click, confirm, consume, dialog, gone, inspect, kill } = on;
const { open, page, row, sees, send, startOn, until } = on;

const count = async (query) => (await api(`messages?${query}`)).messages.length;
const published = (id) => api(`messages/${id}?wait=published`);

// Messages that were accepted before the count are consumed after it.
await send({}, 8);
await consume(5);
await startOn("messages?status=consumed&subscription=orders", "Replay", "Replay 5 messages?");
await consume(3);
await confirm("Replay 5 messages", "5 messages replayed.");
assert.equal(await count("status=consumed"), 3);

// As many come to match as cease to, so the number alone would not show it.
await kill("bad", "bad");
await until("stats", ({ backlog }) => backlog === 0);
await startOn("messages?status=published", "Discard", "Discard 3 messages?");
await consume(2);
await api("replays", { status: "dead" });
await confirm("Discard 3 messages", "1 message discarded. Left alone: 2 messages that no longer");
assert.deepEqual([await count("status=discarded"), await count("status=published")], [1, 2]);
await consume(2);

// The queue of `shipping` has a copy of each of these.
const shipped = await send({ routing_key: "order.shipped" }, 2);
await Promise.all(shipped.map(published));
const copies = /cannot be taken back:\s*shipping: 2/;
await startOn("messages?status=published", "Discard", copies);
await click("Not now");
await api("subscriptions/orders/pause", {});
await startOn("messages?status=published", "Replay", "gets a second copy");
await sees("Paused: orders", dialog);
await click("Not now");
await api("subscriptions/orders/resume", {});
await startOn("messages?status=published&subscription=orders", "Erase", copies);
await sees(/will be discarded:\s*orders: 2\s*shipping: 2/, dialog);
await inspect("erase");
await click("Erase 2 messages");
await sees("2 messages erased", dialog);
await sees(copies, dialog);
await click("Close");

await startOn("messages?status=consumed&subscription=orders", "Replay", "Replay 7 messages?");
await page.getByLabel("Messages a second").fill("0.001");
await confirm("Replay 7 messages", /7 messages will come due over .* expire before their turn/);
await open("");
await sees(/under way: 6 to go, the last at .*\d/, row("orders"));
await open("subscriptions/orders");
await sees("under way: 6 to go");
await inspect("under-way");
await api("discards", { status: "published", subscription: "orders" });
await gone("under way");

// The reader closes the dialog and goes elsewhere before the call fails.
await send();
await kill("bad");
await startOn("dead-letters", "Replay", "Replay 1 message?");
const request = new Promise((resolve) => page.route("**/replays*", resolve, { times: 1 }));
await click("Replay 1 message");
const held = await request;
await click("Close");
await open("messages");
await sees("0 of 1 message so far");
await sees("order.created");
await askFor("cut Postgres off");
await held.continue();
await sees("no answer from Postgres. It stopped with 0 of 1 message replayed");
await sees(/This page is from .*\d/);
await inspect("postgres-down");
await click("Search");
await sees("The search failed");
await askFor("let Postgres back");
await sees("order.created");
await gone("This page is from");
await click("Dismiss");
await gone("It stopped with");
assert.equal(await count("status=dead"), 1);
await on.finish();
