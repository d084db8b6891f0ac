"""Does what tests/clients asks for: client.py plain|asyncio TASK [ARGUMENT]"""

import asyncio
import base64
import contextvars
import dataclasses
import inspect
import json
import logging
import multiprocessing
import os
import pickle
import random
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import partial
from types import MappingProxyType, SimpleNamespace
from unittest import mock
from uuid import UUID

import ackgate
from ackgate import testing

flavour, task, *arguments = sys.argv[1:]
Client = {"plain": ackgate.Client, "asyncio": ackgate.AsyncClient}[flavour]
loop = asyncio.new_event_loop()
# "show" is about URLs that a client refuses.
gate = None if task == "show" else Client()
fork = multiprocessing.get_context("fork")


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


def send_numbers(numbers, through=None):
    """Gives a line for each answer. With asyncio, each call has an event loop of its own."""
    through = through or gate
    # Idempotency keys must differ even where every process draws the same random numbers.
    random.seed(0)
    # The delay spares the test the relay's work.
    send = partial(through.send, "order.a", delay_seconds=3600)

    async def send_all():
        return [await send(n) for n in numbers]

    answers = [send(n) for n in numbers] if flavour == "plain" else asyncio.run(send_all())
    return "\n".join(f"{n} {sent.message_id}" for n, sent in zip(numbers, answers, strict=True))


def share():
    print(send_numbers([0]))
    open_files = len(os.listdir("/proc/self/fd"))
    imports = []
    sys.meta_path.insert(0, SimpleNamespace(find_spec=lambda name, *_: imports.append(name)))
    for n in range(1, 40):
        print(send_numbers([n]))
    assert not imports, f"a fork could copy the lock of these imports: {set(imports)}"
    assert len(os.listdir("/proc/self/fd")) <= open_files, "connections outlive their loops"
    with ThreadPoolExecutor(8) as threads:
        print(*threads.map(send_numbers, [range(n, n + 9) for n in range(40, 400, 9)]), sep="\n")


def pool():
    """Most tasks use the client that their process has inherited, and the last a pickled one."""
    print(-1, done(gate.send("order.a", -1)).message_id, flush=True)
    *parts, last = [range(n, n + 100) for n in range(0, int(arguments[0]), 100)]
    with ProcessPoolExecutor(4, fork) as processes:
        print(*processes.map(send_numbers, parts), sep="\n")
        print(processes.submit(send_numbers, last, gate).result())
    with mock.patch("ssl.SSLContext.load_verify_locations") as load_certificates:
        for _ in range(3):
            pickle.loads(pickle.dumps(gate))
    assert load_certificates.call_count <= 1


def mistaken():
    hasty = Client(deadline=0)
    calls = [
        lambda: hasty.send("order.a", 1),
        lambda: hasty.send_batch([{"routing_key": "order.a", "payload": 1}]),
        lambda: hasty.status("0"),
    ]
    print(*(raised(call).code for call in calls))


def show():
    """Prints all that a program might log about a client and its failure."""
    logging.basicConfig(level=logging.DEBUG, stream=sys.stdout)
    try:
        hasty = Client(deadline=0)
        print(hasty, vars(hasty))
        done(hasty.send("order.a", 1))
    except Exception as error:  # noqa: BLE001 - whatever it is, it is shown
        print(repr(error), vars(error), *traceback.format_exception(error))


def evaluate():
    """Prints the value of each line of input. See values.toml."""

    def receive_pull():
        stop = threading.Event()
        done(gate.work("orders", lambda it: (names.update(message=it), stop.set()), stop=stop))

    def receive_push(push):
        secret, headers, body = push
        names["message"] = ackgate.verify_push(secret, headers, base64.b64decode(body))

    tools = [receive_pull, receive_push, Decimal, UUID, date, datetime]
    names = {"gate": gate, "Client": Client, "UTC": UTC, "Mapping": MappingProxyType}
    names |= {tool.__name__: tool for tool in tools}
    for line in sys.stdin:
        try:
            print(done(eval(line, names)), flush=True)
        except Exception as error:  # noqa: BLE001 - the test judges it
            print(f"error: {type(error).__name__}: {error}", flush=True)


def terminate_children():
    # Many, since a signal that comes straight after the fork can be lost.
    for _ in range(20):
        child = fork.Process(target=time.sleep, args=[30])
        child.start()
        child.terminate()
        child.join()
        if child.exitcode != -signal.SIGTERM:
            return "unheard"
    return "SIGTERM"


def interrupt_child():
    def interrupt_itself():
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            sys.exit(130)

    child = fork.Process(target=interrupt_itself)
    child.start()
    child.join()
    return "SIGINT" if child.exitcode == 130 else "unheard"


def child_sends():
    def send_from_child():
        signal.raise_signal(signal.SIGUSR1)
        sent = gate.send("child.a", 1)
        if inspect.isawaitable(sent):
            asyncio.run(sent)

    child = fork.Process(target=send_from_child)
    child.start()
    child.join()
    return child.exitcode


def child_exits():
    if not (pid := os.fork()):
        sys.exit(3)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


CHILDREN = {
    "terminate children": terminate_children,
    "interrupt child": interrupt_child,
    "child sends": child_sends,
    "child exits": child_exits,
}


def steps(message):
    """Yields the seconds to sleep, so that both kinds of handler can share it."""
    if not isinstance(message.payload, str):
        return
    print("started", message.payload, message.attempt, flush=True)
    if message.payload.startswith("emit"):
        message.emit("next", message.attempt, priority=11 if "badly" in message.payload else 7)
        message.exact.set_result({"attempt": message.attempt})
    if message.payload == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if message.payload == "take a moment":
        yield 0.3
    if message.payload == "hang once" and message.attempt == 1:
        yield 3600
    if message.payload == "give up":
        raise ackgate.GiveUp("no such order")
    if message.payload.endswith("fail once") and message.attempt == 1:
        raise ValueError("half a letter \ud800")
    if message.payload == "slow":
        yield 15
    if message.payload == "block":
        # The worker begins its next pull meanwhile.
        yield 0.3
        print("blocking", flush=True)
        sys.stdin.readline()
    if message.payload in CHILDREN:
        print(CHILDREN[message.payload](), flush=True)
    if message.payload == "break the thread":
        mock.patch("ackgate._leases.Leases.keep", side_effect=MemoryError).start()
    if message.payload in ("await loss", "break the thread"):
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


def log_badly():
    """Adds a filter that needs the caller's context, and then fails."""
    tenant = contextvars.ContextVar("tenant", default="nobody")
    tenant.set("ann")

    def fail(_):
        print("logged for", tenant.get(), flush=True)
        raise LookupError("the filter is broken")

    logging.getLogger("ackgate").addFilter(fail)


def work():
    handler = handle if flavour == "plain" else handle_async
    stop = None
    # A shell starts its background jobs with this signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if "own log" in arguments:
        log_badly()
    # Only children get this signal. It would reach this loop through a shared wakeup descriptor.
    loop.add_signal_handler(signal.SIGUSR1, lambda: print("a child's signal", flush=True))
    if "say when stopping" in arguments:
        stop = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: (stop.set(), print("stopping", flush=True)))
    per_key = 10 if "ten per key" in arguments else 1
    options = {"per_key": per_key, "timeout": 3 if "three seconds" in arguments else None}
    done(gate.work("orders", handler, concurrency=int(arguments[0]), stop=stop, **options))


def outlive():
    """Prints what the thread of a handler raises when it ends after `work` has returned."""
    stop, returned = threading.Event(), threading.Event()
    threads = []

    def late(_):
        threads.append(threading.current_thread())
        stop.set()
        returned.wait()

    threading.excepthook = lambda raised: print(raised.exc_value)
    gate.work("orders", late, stop=stop, timeout=1)
    returned.set()
    threads[0].join()
    print("ended")


def ask():
    sent = done(gate.send("order.a", arguments[0], wait="consumed", subscription="orders"))
    found = done(gate.status(sent.message_id, wait="consumed", subscription="orders"))
    assert sent.deliveries == found.deliveries and found.caused_by is None
    print(sent.deliveries[1].status, sent.deliveries[1].result["attempt"])


def preview():
    fake = {"plain": testing.FakeClient, "asyncio": testing.AsyncFakeClient}[flavour]()
    for each in gate, fake:
        made = done(each.subscribe("preview", "order.*", where={"payload.n": [2]}))
        assert (made["owner"], made["mode"], made["topics"]) == ("anonymous", "pull", ["order.*"])
    assert raised(lambda: gate.subscribe("preview", ["a"], where={"n": 1})).field == "where"
    done(gate.send_batch({"routing_key": "order.a", "payload": {"n": n}} for n in (1, 2)))
    stop = threading.Event()
    done(gate.work("preview", lambda message: (print(message.payload["n"]), stop.set()), stop=stop))
    assert list(fake.subscriptions) == ["preview"]
    for each in gate, fake:
        done(each.unsubscribe("preview"))
        done(each.unsubscribe("never-made"))
    assert not fake.subscriptions


def verify():
    secret, headers, body = json.loads(arguments[0])
    body = base64.b64decode(body).decode()
    push = ackgate.verify_push(secret, headers, body.encode())
    for wrong in [("whsec_bm8=", headers, body), (secret, headers, body + " "), (secret, {}, body)]:
        assert raised(lambda wrong=wrong: ackgate.verify_push(*wrong)).code == "bad_signature"
    late = ackgate.verify_push(secret, {**headers, "ackgate-sequence": "9007199254740993"}, body)
    assert late.exact.sequence == 9007199254740993
    done(gate.send("audit", dataclasses.asdict(push)))
    now = time.time()
    time.time = lambda: now + 400
    assert "5 minutes" in raised(lambda: ackgate.verify_push(secret, headers, body)).detail
    print(json.dumps([push.message_id, push.payload, push.ordering_key, push.attempt]))


globals()[task]()
