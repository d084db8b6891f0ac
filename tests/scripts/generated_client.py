"""Sends, polls, pulls and acks through the client that openapi-python-client has generated."""

import os

from ackgate_client import AuthenticatedClient
from ackgate_client.api.events import send_event
from ackgate_client.api.messages import get_message
from ackgate_client.api.subscriptions import ack, pull
from ackgate_client.models import Ack, Envelope, GetMessageWait, Message, PullRequest

client = AuthenticatedClient(os.environ["ACKGATE_URL"], token=os.environ["ACKGATE_KEY"])
sent = send_event.sync(client=client, body=Envelope(routing_key="order.x", payload={"n": [1]}))
print(get_message.sync(sent.message_id, client=client, wait=GetMessageWait.PUBLISHED).status)
[message] = pull.sync("orders", client=client, body=PullRequest()).messages
print(message.payload)
ack.sync("orders", client=client, body=Ack(message_ids=[message.message_id]))
consumed = get_message.sync(sent.message_id, client=client)
print(consumed.status)
print(Message.from_dict({**consumed.to_dict(), "status": "from_a_later_version"}).status)
