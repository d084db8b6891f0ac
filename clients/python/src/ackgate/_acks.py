"""Acks that are still to be sent, and how many of them fit in one call."""

from collections import deque
from dataclasses import dataclass

from ._json import encode
from ._types import Message

MOST_IN_A_CALL = 1000
MOST_EVENTS_IN_A_CALL = 5000
# Well below the 1 MiB at which many proxies refuse a body.
BYTES_IN_A_CALL = 512 * 1024


def named(message: Message) -> dict[str, object]:
    return {"message_id": message.message_id, "lease_id": message.lease_id}


@dataclass
class Ack:
    message: Message
    # Its entry in the list `leases`.
    json: bytes

    @classmethod
    def of(cls, message: Message) -> "Ack":
        output = message._output
        fields = [encode(named(message))[1:-1]]
        if output.result is not None:
            fields.append(b'"result":' + output.result)
        if output.events:
            fields.append(b'"events":[%b]' % b",".join(output.events))
        return cls(message, b"{%b}" % b",".join(fields))

    @property
    def can_be_refused(self) -> bool:
        return self.message._output.result is not None or bool(self.message._output.events)


def take(unsent: deque[Ack], most: int) -> list[Ack]:
    """Takes the first however large it is, so that the gateway can say what is wrong with it."""
    taken: list[Ack] = []
    size = events = 0
    while unsent and len(taken) < most:
        size += len(unsent[0].json)
        events += len(unsent[0].message._output.events)
        if taken and (size > BYTES_IN_A_CALL or events > MOST_EVENTS_IN_A_CALL):
            break
        taken.append(unsent.popleft())
    return taken
