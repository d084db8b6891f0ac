"""A WSGI application that sends an event as it loads. /FIRST/END sends the numbers in that range."""

import multiprocessing
import os

import ackgate

gate = ackgate.Client()


def send(number):
    # The delay spares the test the relay's work.
    return gate.send("order.a", number, delay_seconds=3600).message_id


print(-1, send(-1), flush=True)
all_workers = multiprocessing.get_context("fork").Barrier(4)
is_first_request = True


def app(environ, start_response):
    global is_first_request
    if is_first_request:
        # No worker goes ahead before all four have a request.
        is_first_request = False
        all_workers.wait()
    numbers = range(*map(int, environ["PATH_INFO"].split("/")[1:]))
    answers = [f"{n} {send(n)}\n".encode() for n in numbers]
    start_response("200 OK", [("worker", str(os.getpid()))])
    return answers
