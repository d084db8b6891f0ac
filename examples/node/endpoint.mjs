// A push endpoint: PUSH_SECRET=whsec_... [PORT=3000] node endpoint.mjs
import { createServer } from "node:http";
import { buffer } from "node:stream/consumers";
import { BadSignature, verify_push } from "ackgate";

/**
 * @param {import("ackgate").Push<{order_id?: unknown} | null>} push
 * @returns {[number, string]} 2xx is success, 422 gives up, anything else is tried again.
 */
function handle({ message_id, payload }) {
  if (payload?.order_id === undefined) return [422, "the order has no order_id"];
  // A message can come twice. Store its id with the work, and skip ids already stored.
  console.log(`shipping ${JSON.stringify(payload.order_id)} for ${message_id}`);
  return [200, "ok"];
}

const server = createServer(async (request, response) => {
  try {
    // Over the body as it came: parsing and printing it again would change the bytes.
    const body = await buffer(request);
    const [status, text] = handle(
      verify_push(process.env.PUSH_SECRET ?? "", request.headers, body),
    );
    response.writeHead(status).end(text);
  } catch (error) {
    response.writeHead(error instanceof BadSignature ? 401 : 500).end(String(error));
  }
});
server.listen(Number(process.env.PORT ?? 3000), "127.0.0.1", () => {
  console.log(/** @type {import("node:net").AddressInfo} */ (server.address()).port);
});
