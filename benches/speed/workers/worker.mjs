// Works `orders` with an empty handler, or a chain's step: worker.mjs bare|client COUNT [STEP]
import { Client } from "ackgate";

const [kind, count, step] = [process.argv[2], ...process.argv.slice(3).map(Number)];
const post = async (action, body) => {
  const url = `${process.env.ACKGATE_URL}/subscriptions/orders/${action}`;
  return (await fetch(url, { method: "POST", body: JSON.stringify(body) })).json();
};

const handOn = ({ payload, emit }) => emit(`step.${step + 1}`, { n: payload.n, at: Date.now() });
const [subscription, handle] = step === undefined ? ["orders", () => {}] : [`step${step}`, handOn];

if (kind === "client") await new Client().work(subscription, handle, { concurrency: count });
while (kind === "bare") {
  const { messages } = await post("pull", { max: count });
  await post("ack", { message_ids: messages.map((each) => each.message_id) });
}
