#!/bin/sh
# Sends the event order.created with ORDER_ID and CENTS.
curl -sS "$ACKGATE_URL/events" -d @- <<END
{
  "routing_key": "order.created",
  "properties": {"type": "order.created"},
  "payload": {"order_id": $1, "cents": $2}
}
END
