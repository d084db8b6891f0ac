// Every view and every operator's call, with markup wherever a user's text is shown.
import assert from "node:assert/strict";
import * as on from "./browser.mjs";
const { MARKUP, api, askFor, click, confirm, inspect, kill, open, page, row, sees, send } = on;

const hostile = {
  routing_key: "order.<b>",
  payload: { [MARKUP]: MARKUP, customer: { id: 42 } },
  headers: { [MARKUP]: MARKUP },
  properties: { type: MARKUP },
  correlation_id: MARKUP,
  ordering_key: MARKUP,
};
const [dead] = await send({ ...hostile, idempotency_key: MARKUP });
const [held] = await send(hostile);
await kill(MARKUP);

await open(`messages/${held}`);
await sees(`orders: it waits for ${dead}`);
await inspect("held");
await page.getByRole("link", { name: dead }).click();
await sees("orders: attempt 1 failed");
assert.equal(await page.getByText(MARKUP, { exact: true }).count(), 7);
await inspect("message");

await open("dead-letters");
await sees(MARKUP);
await click("Discard");
await sees("Discard 1 message?");
await inspect("hostile-confirm");
await click("Not now");

await open("subscriptions/orders");
await click("Pause");
await page.getByLabel("Reason").fill(MARKUP);
await confirm("Pause orders", "orders is paused");
await sees("Paused by anonymous since");
await sees(dead, row(MARKUP));
await inspect("subscription");

await askFor("break the settings");
await open("");
await sees("The last reload was refused");
await sees("<b>not a setting</b>");
await sees(/^\d+ s$/, row("Paused by anonymous"));
await inspect("overview");
// The chart has a past as soon as the page is loaded.
await on.until("stats/history", ({ samples }) => samples.length >= 3);
await page.reload();
const lines = page.locator("polyline.plain");
await lines.first().waitFor({ state: "attached" });
const points = await lines.evaluateAll((all) => all.flatMap((line) => [...line.points]).length);
assert(points >= 2, `${points} points`);

await open("subscriptions/orders");
await click("Resume");
await confirm("Resume orders", "orders is resumed");
await click("Discard", row(dead));
await confirm("Discard 1 message", "1 message discarded");
await sees("No blocked keys");

await askFor("add a subscription");
await open("subscriptions/late");
await click("Backfill");
await click("Count");
await confirm("Backfill 2 messages", "2 messages backfilled");
await open("audit");
await sees(MARKUP, row("pause"));
await inspect("hostile-audit");

const body = `{"name": "Ren\\u00e9", "id": 9007199254740993}`;
const { message_id: scheduled } = await api("topics/order.later?delay_seconds=999", body);
await open(`messages/${scheduled}`);
await sees('"René"');
await sees("9007199254740993");
await click("Show as sent");
await sees("Ren\\u00e9");
await click("Cancel");
await confirm("Cancel the message", "is cancelled");
await sees("The message: cancelled");
assert.doesNotMatch(await page.locator(".timeline").innerText(), /Due/);

await open("messages");
await page.getByLabel("Topic").fill("order.*");
await page.getByLabel("Payload").fill("customer.id=42");
await click("Search");
await sees("Erase");
assert.equal(await row("order.<b>").count(), 2);
await inspect("hostile-search");
await click("Erase");
await confirm("Erase 2 messages", "2 messages erased");
await sees("No message matches");
await open(`messages/${dead}`);
await sees("An operator has erased it");

const [cause] = await send();
const { messages: leased } = await api("subscriptions/late/pull", { max: 10 });
const leases = leased.map(({ message_id, lease_id }) => ({ message_id, lease_id }));
Object.assign(
  leases.find(({ message_id }) => message_id === cause),
  { result: [MARKUP], events: [{ routing_key: "order.<i>", payload: 1 }] },
);
await api("subscriptions/late/ack", { leases });
await open(`messages/${cause}`);
await sees("Result from late");
await sees("window.ran=1</script>");
await inspect("hostile-result");
await page.getByRole("link", { name: "order.<i>" }).click();
await page.getByRole("link", { name: cause }).waitFor();

await send({}, 5);
const { messages: failing } = await api("subscriptions/late/pull", { max: 10 });
for (const { message_id, lease_id } of failing)
  await api("subscriptions/late/nack", { message_id, lease_id, error: MARKUP });
await open("subscriptions/late");
await sees(/Its latest messages have all failed, which was noticed at .*\d.*Their commonest error/);
await sees(MARKUP);
await inspect("failing");
await on.finish();
