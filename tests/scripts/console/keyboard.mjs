// Searching, paging and replaying with the keyboard alone.
import assert from "node:assert/strict";
import * as on from "./browser.mjs";
const { button, inspect, kill, open, page, sees, send } = on;

const focused = () =>
  page.evaluate(() => {
    const { name, textContent, tagName } = document.activeElement;
    return tagName.match(/BODY|MAIN/) ? tagName : name || textContent;
  });
async function tabTo(name) {
  for (let presses = 0; (await focused()) !== name; presses++) {
    assert(presses < 100, `${name} is out of reach`);
    await page.keyboard.press("Tab");
  }
}
const enter = () => page.keyboard.press("Enter");
const [dead] = await send({ routing_key: "order.first" });
await kill("no stock");
const ids = await send({}, 160);

await open("");
await sees("Subscriptions");
await tabTo("orders");
await send({ delay_seconds: 999 }, 7);
await sees("waiting for later");
assert.equal(await focused(), "orders");

await open("messages");
await tabTo("routing_key");
await page.keyboard.type("order.created\n");
await sees("Erase");
assert.equal(await focused(), "routing_key");
await tabTo("Next");
for (const number of [2, 3]) {
  await enter();
  await sees(`Page ${number}`);
  assert.equal(await focused(), "Next");
}
await inspect("search");

// The first page has the 7 that are scheduled, so this one is far down the third.
await tabTo(ids[25]);
const place = await page.evaluate(() => scrollY);
assert(place > 0);
await enter();
await sees("Timeline");
await page.goBack();
await sees("Page 3");
assert.deepEqual([await page.evaluate(() => scrollY), await focused()], [place, ids[25]]);

await open(`messages/${dead}`);
await sees("no stock");
await tabTo("Replay");
await enter();
await button("Replay 1 message").waitFor();
await tabTo("Replay 1 message");
await enter();
await sees("1 message replayed");
await sees("orders: replayed");
assert.equal(await focused(), "Close");
await enter();
await page.locator("dialog").waitFor({ state: "detached" });
assert.equal(await focused(), "MAIN");
await on.finish();
