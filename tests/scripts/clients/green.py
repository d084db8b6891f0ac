"""A worker whose threads are greenlets. Each payload is the seconds that its handler takes."""

from gevent import monkey

monkey.patch_all()

import time

import ackgate


def handle(message: ackgate.Message) -> None:
    print("started", message.attempt, flush=True)
    time.sleep(message.payload)


ackgate.Client().work("orders", handle)
