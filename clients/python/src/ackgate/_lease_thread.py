"""Runs `Leases` in a thread with its own event loop, which no handler can block.

Pulls and reports run there too. A blocked loop would leave a pull's answer unread, or an ack unsent,
until the lease had run out.
"""

import asyncio
import contextvars
import threading
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from ._leases import Leases
from ._mailbox import Mailbox
from ._types import Message

CHECK_SECONDS = 0.1

T = TypeVar("T")


def _can_a_thread_have_its_own_loop() -> bool:
    """Under gevent a thread is a greenlet, which finds the caller's loop already running."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.get_running_loop).exception() is not None


class LeaseThread:
    def __init__(self, leases: Leases) -> None:
        self._leases = leases
        self._workers_loop = asyncio.get_running_loop()
        self._done: list[Message] = []
        self._is_closed = False
        self._keeping: asyncio.Task[None] | None = None
        self._ended: asyncio.Future[None] = self._workers_loop.create_future()
        if _can_a_thread_have_its_own_loop():
            self._mailbox = Mailbox(asyncio.new_event_loop())
            # The program's logging may read its context variables.
            run = contextvars.copy_context().run
            threading.Thread(None, run, "ackgate-leases", [self._run], daemon=True).start()
        else:
            self._mailbox = Mailbox(self._workers_loop)
            self._keeping = asyncio.create_task(self._keep())

    async def pull(self, count: int, per_key: int) -> list[Message]:
        self._post_acks()
        return await self._ask(self._leases.pull(count, per_key))

    def ack(self, message: Message) -> None:
        """Handlers that end in one turn of the worker's loop share one call to the gateway."""
        if not self._done:
            self._workers_loop.call_soon(self._post_acks)
        self._done.append(message)

    def nack(self, message: Message, error: BaseException) -> None:
        self._mailbox.post(self._leases.nack, message, error)

    def set_deadline(self, message: Message, seconds: float) -> None:
        self._mailbox.post(self._leases.set_deadline, message, seconds)

    def time_out(self, message: Message, seconds: float) -> None:
        self._mailbox.post(self._leases.time_out, message, seconds)

    def release(self, messages: list[Message]) -> None:
        self._mailbox.post(self._leases.release, messages)

    def lose(self, message: Message) -> None:
        self._mailbox.post(self._leases.lose, message)

    async def until_reported(self, but_for: int = 0) -> None:
        self._post_acks()
        await self._ask(self._leases.until_reported(but_for))

    def close(self) -> None:
        self._is_closed = True
        if self._keeping:
            self._keeping.cancel()

    def _post_acks(self) -> None:
        if self._done:
            self._mailbox.post(self._leases.ack, self._done)
            self._done = []

    async def _ask(self, question: Coroutine[Any, Any, T]) -> T:
        try:
            asked = asyncio.run_coroutine_threadsafe(question, self._mailbox.loop)
        except RuntimeError:
            question.close()
        else:
            answer = asyncio.wrap_future(asked)
            either: list[asyncio.Future[Any]] = [answer, self._ended]
            try:
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            finally:
                answer.cancel()
            if not answer.cancelled():
                return answer.result()
        raise RuntimeError("the thread that keeps the leases has ended")

    def _run(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._mailbox.loop) as runner:
                runner.run(self._keep())
        finally:
            # The worker's loop may be closed by now.
            with suppress(RuntimeError):
                self._workers_loop.call_soon_threadsafe(self._ended.set_result, None)

    async def _keep(self) -> None:
        try:
            # A worker whose loop was closed under it will never finish, so its leases must run out.
            while not (self._is_closed or self._workers_loop.is_closed()):
                self._leases.keep()
                await asyncio.sleep(CHECK_SECONDS)
        finally:
            self._leases.lose_all()
