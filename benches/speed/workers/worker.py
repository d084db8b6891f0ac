"""Works `orders` with an empty handler: worker.py bare|plain|asyncio COUNT"""

import asyncio
import os
import sys

import ackgate
import httpx

kind, count = sys.argv[1], int(sys.argv[2])


async def nothing(_: ackgate.Message) -> None:
    pass


if kind == "plain":
    ackgate.Client().work("orders", lambda _: None, concurrency=count)
elif kind == "asyncio":
    asyncio.run(ackgate.AsyncClient().work("orders", nothing, concurrency=count))
else:
    http = httpx.Client(base_url=f"{os.environ['ACKGATE_URL']}/subscriptions/orders", timeout=30)
    while True:
        messages = http.post("pull", json={"max": count}).json()["messages"]
        http.post("ack", json={"message_ids": [each["message_id"] for each in messages]})
