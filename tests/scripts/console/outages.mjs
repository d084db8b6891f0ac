// What the console says while the endpoint, the broker and the gateway are away.
import assert from "node:assert/strict";
import * as on from "./browser.mjs";
const { askFor, gone, inspect, open, page, row, sees, send } = on;

const stalled = /Pushes to http:\/\/127\.0\.0\.1:\d+\/ are stalled since .*\d.*: HTTP 429/;
const [id] = await send();
await open("");
await sees(stalled, row("push"));
await inspect("stalled");
await open(`messages/${id}`);
await sees(stalled);

await open("");
await askFor("cut the broker off");
await sees("There is no link to the broker");
await sees("failing", row("topology"));
await inspect("outage");
// A message that the stalled subscription matches may be leased at any time, and then cannot be cancelled.
const [pending] = await send({ routing_key: "invoice.sent" });
await open(`messages/${pending}`);
await sees("There is no link to the broker");
await on.click("Cancel");
await on.confirm("Cancel the message", "is cancelled");
// The gateway would refuse every change to what this search finds.
await send();
await open("messages?status=pending&subscription=push");
await sees("leave out the subscription");
assert.equal(await page.getByRole("button", { name: /Discard|Erase/ }).count(), 0);
await askFor("let the broker back");

// This view asks for nothing once it is loaded.
await open("messages");
await sees(id);
await askFor("freeze the gateway");
await sees(/The gateway does not answer. This page is from .*\d/);
await inspect("hung");
await askFor("restart the gateway");
await gone("The gateway does not answer");

await open("");
await sees("Subscriptions");
await askFor("freeze the gateway");
await sees(/The gateway does not answer. This page is from .*\d/);
await askFor("restart the gateway");
await gone("The gateway does not answer");
await sees("up", page.locator(".tiles"));
await on.finish();
