// Reads the messages in the answer to a pull, and the deliveries in a status.

import { parseExactly, withExact } from "./json.js";
import type { Delivery, Message } from "./types.js";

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

/** Gives each delivery its `exact`. */
export function withExactResults<Answer extends { deliveries?: Delivery[] }>({
  answer,
  text,
}: {
  answer: Answer;
  text: string;
}): Answer {
  answer.deliveries?.forEach((delivery, index) =>
    withExact(delivery, () => ({
      result: (parseExactly(text) as Answer).deliveries?.[index].result,
    })),
  );
  return answer;
}
