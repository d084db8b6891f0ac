"""Works `orders` with an empty handler, or a chain's step: worker.py bare|plain|asyncio COUNT [STEP]"""

import asyncio
import os
import sys
import time

import ackgate
import httpx

kind, count = sys.argv[1], int(sys.argv[2])
step = int(sys.argv[3]) if sys.argv[3:] else None
subscription = "orders" if step is None else f"step{step}"


def handle(message: ackgate.Message) -> None:
    if step is not None:
        message.emit(f"step.{step + 1}", {"n": message.payload["n"], "at": time.time()})


async def handle_async(message: ackgate.Message) -> None:
    handle(message)


if kind == "plain":
    ackgate.Client().work(subscription, handle, concurrency=count)
elif kind == "asyncio":
    asyncio.run(ackgate.AsyncClient().work(subscription, handle_async, concurrency=count))
else:
    http = httpx.Client(base_url=f"{os.environ['ACKGATE_URL']}/subscriptions/orders", timeout=30)
    while True:
        messages = http.post("pull", json={"max": count}).json()["messages"]
        http.post("ack", json={"message_ids": [each["message_id"] for each in messages]})
