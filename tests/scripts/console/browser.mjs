// What the console's tests share. tests/http/console.rs starts each, and plays the faults that it asks for.
import assert from "node:assert/strict";
import { execSync } from "node:child_process";
import { createInterface } from "node:readline";
import { chromium } from "playwright-core";

export const { ACKGATE_URL: url, ACKGATE_KEY: key, CONSOLE_SCREENSHOTS: shots } = process.env;
export const MARKUP = `<img src=x onerror="window.ran=1"></pre><script>window.ran=1</script>`;
const [WIDE, NARROW] = [1200, 390].map((width) => ({ width, height: 800 }));

const find = "command -v chromium || command -v chromium-browser || command -v google-chrome";
const executablePath = execSync(find).toString().trim();
const browser = await chromium.launch({ executablePath, args: ["--disable-gpu"] });
export const page = await browser.newPage({ viewport: WIDE });
page.setDefaultTimeout(60_000);
const mishaps = [];
page.on("pageerror", (error) => mishaps.push(error.message));
page.on("console", (entry) => {
  if (/Content.Security.Policy|Trusted/.test(entry.text())) mishaps.push(entry.text());
});
page.on("request", (request) => request.url().startsWith(url) || mishaps.push(request.url()));

export const open = (address) => page.goto(`${url}/console#/${address}`);
export const button = (name, within = page) => within.getByRole("button", { name, exact: true });
export const click = (name, within) => button(name, within).first().click();
export const sees = (text, within = page) => within.getByText(text).first().waitFor();
export const gone = (text) => page.getByText(text).first().waitFor({ state: "hidden" });
export const dialog = page.getByRole("dialog");
export const row = (text) => page.getByRole("row").filter({ hasText: text });

/** Loads a view afresh, clicks a button, and waits for a text in its dialog. */
export async function startOn(address, verb, text) {
  await open(address);
  await page.reload();
  await click(verb);
  await sees(text, dialog);
}

/** Confirms what a dialog asks, and closes it once it says `done`. */
export async function confirm(label, done) {
  await click(label);
  await sees(done, page.getByRole("dialog"));
  await click("Close");
}

const answers = createInterface({ input: process.stdin })[Symbol.asyncIterator]();
export async function askFor(fault) {
  console.log(fault);
  await answers.next();
}

export async function api(path, body) {
  const answer = await fetch(`${url}/${path}`, {
    method: body ? "POST" : "GET",
    // A test may cut idle connections at any time.
    headers: { connection: "close", ...(key && { authorization: `Bearer ${key}` }) },
    body: typeof body === "string" ? body : JSON.stringify(body),
  });
  assert(answer.ok, await answer.clone().text());
  return answer.json();
}

/** Waits until `holds` is true of the answer at `path`. */
export async function until(path, holds) {
  for (const deadline = Date.now() + 60_000; !holds(await api(path)); await page.waitForTimeout(50))
    assert(Date.now() < deadline, `${path}: ${holds}`);
}

export async function send(event = {}, count = 1) {
  const events = Array(count).fill({ routing_key: "order.created", payload: 1, ...event });
  return (await api("events/batch", events)).messages.map((each) => each.message_id);
}

/** Gives up on the next messages of `orders`, one for each error. */
export async function kill(...errors) {
  while (errors.length) {
    const { messages } = await api("subscriptions/orders/pull", { max: errors.length });
    for (const { message_id, attempt } of messages) {
      const nack = { message_id, attempt, error: errors.shift(), retry: false };
      await api("subscriptions/orders/nack", nack);
    }
  }
}

/** Pulls so many messages from `orders`, and acks them. */
export async function consume(count) {
  while (count > 0) {
    const { messages } = await api("subscriptions/orders/pull", { max: count });
    await api("subscriptions/orders/ack", { message_ids: messages.map((each) => each.message_id) });
    count -= messages.length;
  }
}

/** Fails if any text has become markup, or anything is out of reach in a narrow window. */
export async function inspect(name) {
  assert.equal(await page.locator(":is(main, dialog) :is(img, script, b)").count(), 0, name);
  for (const [size, viewport] of Object.entries({ narrow: NARROW, wide: WIDE })) {
    await page.setViewportSize(viewport);
    // The chart follows the window at its next refresh.
    if (shots) await page.waitForTimeout(1200);
    if (shots) await page.screenshot({ path: `${shots}/${name}-${size}.png`, fullPage: true });
    const tooWide = await page.$$eval("html, header, .card, .notice", (boxes) =>
      boxes.filter((box) => box.scrollWidth > box.clientWidth + 1).map((box) => box.textContent),
    );
    assert.deepEqual(tooWide, [], `${name}, ${size}`);
  }
}

export async function finish() {
  assert.equal(await page.evaluate(() => window.ran), undefined);
  assert.deepEqual(mishaps, []);
  await browser.close();
  console.log("finished");
  process.exit(0);
}
