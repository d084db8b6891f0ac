"""Does what tests/clients.rs asks for: client.py plain|asyncio TASK [ARGUMENT]"""

import asyncio
import inspect
import json
import signal
import sys
import threading
import time
from datetime import UTC, datetime

import ackgate

flavour, task, *arguments = sys.argv[1:]
Client = {"plain": ackgate.Client, "asyncio": ackgate.AsyncClient}[flavour]
loop = asyncio.new_event_loop()
gate = Client()


def done(result):
    return loop.run_until_complete(result) if inspect.isawaitable(result) else result


def raised(call):
    try:
        done(call())
    except ackgate.Error as error:
        return error
    raise AssertionError("it succeeded")


def send():
    for line in sys.stdin:
        for first in range(int(line), int(line) + 2500, 100):
            for n in range(first, first + 5):
                done(gate.send("order.created", n))
            rest = range(first + 5, first + 100)
            done(gate.send_batch({"routing_key": "order.created", "payload": n} for n in rest))
        print("sent", flush=True)


def calls():
    event = {"routing_key": "order.a", "payload": "Zoë"}
    first = done(
        gate.send(**event, idempotency_key="é", deliver_at=datetime(2999, 1, 1, tzinfo=UTC))
    )
    again = done(gate.send(**event, idempotency_key="é"))
    assert again == ackgate.Sent(first.message_id, "something", True), again
    assert done(gate.status(first.message_id, wait="published", timeout=0.1)).status == "something"
    # The second call meets the key's rate limit.
    batches = [done(gate.send_batch([event] * 15, idempotency_key='"é"')) for _ in range(2)]
    assert [{sent.duplicate for sent in batch} for batch in batches] == [{False}, {True}]
    error = raised(lambda: gate.send_batch([event, {**event, "priority": 11}]))
    assert isinstance(error, ackgate.Refused)
    assert (error.code, error.status, error.field, error.index) == ("invalid", 422, "priority", 1)
    assert raised(lambda: gate.work("another", print)).code == "forbidden"
    error = raised(lambda: Client(arguments[0], deadline=0.3).send(**event))
    assert isinstance(error, ackgate.Unavailable)
    assert error.code == "unreachable" and error.idempotency_key


def steps(message):
    """Yields the seconds to sleep, so that both kinds of handler can share it."""
    if isinstance(message.payload, int):
        return
    print("started", message.payload, message.attempt, flush=True)
    if message.payload == "give up":
        raise ackgate.GiveUp("no such order")
    if message.payload == "fail once" and message.attempt == 1:
        raise ValueError("half a letter \ud800")
    if message.payload == "slow":
        yield 15
    if message.payload == "await loss":
        while not message.lease_lost.is_set():
            yield 0.02
        yield 0.5
    print("ended", message.payload, message.attempt, flush=True)


def handle(message):
    for seconds in steps(message):
        time.sleep(seconds)


async def handle_async(message):
    for seconds in steps(message):
        await asyncio.sleep(seconds)


def work():
    handler = handle if flavour == "plain" else handle_async
    stop = None
    if "say when stopping" in arguments:
        stop = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: (stop.set(), print("stopping", flush=True)))
    done(gate.work("orders", handler, concurrency=int(arguments[0]), stop=stop))


def verify():
    secret, headers, body = json.loads(arguments[0])
    push = ackgate.verify_push(secret, headers, body.encode())
    for wrong in [("whsec_bm8=", headers, body), (secret, headers, body + " "), (secret, {}, body)]:
        assert raised(lambda wrong=wrong: ackgate.verify_push(*wrong)).code == "bad_signature"
    now = time.time()
    time.time = lambda: now + 400
    assert "5 minutes" in raised(lambda: ackgate.verify_push(secret, headers, body)).detail
    print(json.dumps([push.message_id, push.payload, push.ordering_key, push.attempt]))


{"send": send, "calls": calls, "work": work, "verify": verify}[task]()
