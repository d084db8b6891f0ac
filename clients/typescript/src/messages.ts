// Reads the messages in the answer to a pull.

import { parseExactly, withExact } from "./json.js";
import type { Message } from "./types.js";

/** The messages still lack `lease_lost`, `emit` and `setResult`. */
export function readMessages(text: string): Message[] {
  let exactly: { messages: Message["exact"][] } | undefined;
  return (JSON.parse(text) as { messages: Message[] }).messages.map((message, index) => {
    const bytes =
      message.payload_base64 === undefined ? null : Buffer.from(message.payload_base64, "base64");
    if (bytes) message.payload = bytes;
    return withExact(message, () => {
      exactly ??= parseExactly(text) as { messages: Message["exact"][] };
      const { payload, headers, sequence } = exactly.messages[index];
      return { payload: bytes ?? payload, headers, sequence };
    });
  });
}
