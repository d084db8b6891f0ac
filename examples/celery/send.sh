#!/bin/sh
# Sends the task charge(ORDER_ID, CENTS) as Celery's own client would.
curl -sS "$ACKGATE_URL/events" -d @- <<END
{
  "routing_key": "task.charge",
  "headers": {"lang": "py", "task": "charge", "id": "charge-$1", "eta": null, "timelimit": [null, null]},
  "properties": {"content_encoding": "utf-8"},
  "payload": [[$1, $2], {}, {}]
}
END
