// Sends with the CloudEvents SDK in each mode, and checks what it reads from the pushes.
import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import { text } from "node:stream/consumers";
import { CloudEvent, HTTP } from "cloudevents";

const server = createServer().listen(0, "127.0.0.1");
await once(server, "listening");
console.log(server.address().port);
const url = String(await once(process.stdin, "data")).trim();

for (const mode of ["binary", "structured"]) {
  const sent = new CloudEvent({
    id: mode,
    source: "https://shop.example/orders",
    type: "order.created",
    subject: 'order "42" at 100%',
    datacontenttype: "application/json; charset=utf-8",
    dataschema: "urn:order",
    partitionkey: "42",
    data: { order_id: 42 },
  });
  const pushed = once(server, "request");
  const answer = await fetch(`${url}/cloudevents`, { method: "POST", ...HTTP[mode](sent) });
  assert.equal(answer.status, 202, await answer.text());
  const [request, response] = await pushed;
  const read = HTTP.toEvent({ headers: request.headers, body: await text(request) });
  response.end();
  assert.deepEqual(read.toJSON(), sent.toJSON());
  console.log(read.id);
}
