// Does what tests/clients.rs asks for: client.mjs TASK [ARGUMENT]
import assert from "node:assert/strict";
import { once } from "node:events";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";
import { BadSignature, Client, GiveUp, Unavailable, verify_push } from "ackgate";

const [task, argument] = process.argv.slice(2);
const gate = new Client();

async function send() {
  for await (const line of createInterface({ input: process.stdin })) {
    for (let first = Number(line); first < Number(line) + 2500; first += 100) {
      const events = Array.from({ length: 100 }, (_, n) => ({
        routing_key: "order.created",
        payload: first + n,
      }));
      await Promise.all(events.splice(0, 5).map((it) => gate.send(it.routing_key, it.payload)));
      await gate.send_batch(events);
    }
    console.log("sent");
  }
}

async function calls() {
  const event = { routing_key: "order.a", payload: "Zoë" };
  const options = { idempotency_key: "é", deliver_at: new Date("2999-01-01") };
  const { message_id } = await gate.send("order.a", "Zoë", options);
  const again = await gate.send("order.a", "Zoë", options);
  assert.deepEqual(again, { message_id, status: "something", duplicate: true });
  const found = await gate.status(message_id, { wait: "published", timeout: 0.1 });
  assert.equal(found.status, "something");
  // The second call meets the key's rate limit.
  for (const duplicate of [false, true]) {
    const batch = await gate.send_batch(Array(15).fill(event), { idempotency_key: '"é"' });
    assert(batch.every((sent) => sent.duplicate === duplicate));
  }
  const refusal = { name: "Refused", code: "invalid", status: 422, field: "priority", index: 1 };
  await assert.rejects(gate.send_batch([event, { ...event, priority: 11 }]), refusal);
  await assert.rejects(gate.send("order.a", { total: NaN }), TypeError);
  await assert.rejects(gate.work("another", console.log), { code: "forbidden" });
  const error = await new Client(argument, "", { deadline: 0.3 }).send("a", 1).catch((it) => it);
  assert(error instanceof Unavailable && error.code === "unreachable" && error.idempotency_key);
}

async function handle({ payload, attempt, lease_lost }) {
  if (typeof payload === "number") return;
  console.log(`started ${payload} ${attempt}`);
  if (payload === "give up") throw new GiveUp("no such order");
  if (payload === "fail once" && attempt === 1) throw new Error("half a letter \ud800");
  if (payload === "slow") await sleep(15_000);
  if (payload === "await loss") await once(lease_lost, "abort").then(() => sleep(500));
  console.log(`ended ${payload} ${attempt}`);
}

function work() {
  if (process.argv.includes("say when stopping"))
    process.once("SIGTERM", () => console.log("stopping"));
  return gate.work("orders", handle, { concurrency: Number(argument) });
}

function verify() {
  const [secret, headers, body] = JSON.parse(argument);
  const push = verify_push(secret, new Headers(headers), Buffer.from(body));
  assert.throws(() => verify_push("whsec_bm8=", headers, body), BadSignature);
  assert.throws(() => verify_push(secret, headers, `${body} `), BadSignature);
  assert.throws(() => verify_push(secret, {}, body), BadSignature);
  const now = Date.now();
  Date.now = () => now + 400_000;
  assert.throws(() => verify_push(secret, headers, body), /5 minutes/);
  console.log(JSON.stringify([push.message_id, push.payload, push.ordering_key, push.attempt]));
}

await { send, calls, work, verify }[task]();
