// Works `orders` with an empty handler: worker.mjs bare|client COUNT
import { Client } from "ackgate";

const [kind, count] = [process.argv[2], Number(process.argv[3])];
const post = async (action, body) => {
  const url = `${process.env.ACKGATE_URL}/subscriptions/orders/${action}`;
  return (await fetch(url, { method: "POST", body: JSON.stringify(body) })).json();
};

if (kind === "client") await new Client().work("orders", () => {}, { concurrency: count });
while (kind === "bare") {
  const { messages } = await post("pull", { max: count });
  await post("ack", { message_ids: messages.map((each) => each.message_id) });
}
