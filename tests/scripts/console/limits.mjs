// A text or a figure says where it stops: in which subscriptions, for which statuses, and at what time.
import assert from "node:assert/strict";
import * as on from "./browser.mjs";
const { api, confirm, kill, open, page, sees, send, startOn, until } = on;

// The first is dead in `orders` and waits in `other`. The second is held behind it in both.
const [first] = await send({ ordering_key: "k" }, 2);
await kill("bad");
await startOn("messages?status=published&subscription=orders", "Replay", "queued or retrying");
await startOn("messages?status=published&subscription=other", "Discard", "only other.");
await startOn(
  "messages?status=dead",
  "Discard",
  "that are not dead, in other subscriptions, go on",
);
await confirm("Discard 1 message", "1 message discarded");
const { deliveries } = await api(`messages/${first}`);
assert.deepEqual(
  deliveries.map(({ status }) => status),
  ["discarded", "queued"],
);

// `state_since` knows nothing of the key that was blocked until just now.
await open("subscriptions/orders");
await sees("Not paused, failing or misconfigured since");

await send({ routing_key: "nobody.listens" });
await until("stats", ({ unroutable }) => unroutable === 1);
await startOn("messages?status=unroutable", "Replay", "Replay 1 message?");
await confirm("Replay 1 message", "will be unroutable or failed again");
await sees(/Searched at .*\d/);

// No totals were counted for a minute, as when Postgres is down.
const samples = [90, 87, 84, 9, 6, 3].map((secondsAgo, accepted) => ({
  counted_at: new Date(Date.now() - secondsAgo * 1000),
  totals: { accepted, published: 0, consumed: 0 },
}));
await page.route("**/stats/history", (route) => route.fulfill({ json: { samples } }));
await open("");
await sees("Messages a second");
assert((await page.locator("polyline.plain").count()) >= 2);
await on.finish();
