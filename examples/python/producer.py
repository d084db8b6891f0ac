"""Sends one order: python producer.py ORDER_ID CENTS"""

import sys

import ackgate

order_id, cents = sys.argv[1], int(sys.argv[2])
order = {"order_id": order_id, "cents": cents}
# With a key of our own, even running this program again sends nothing twice.
sent = ackgate.Client().send("order.created", order, idempotency_key=f"order-created-{order_id}")
print(sent.message_id)
