"""Runs `Leases` in a thread with its own event loop, which no handler can block.

Pulls and reports run there too. A blocked loop would leave a pull's answer unread, or an ack unsent,
until the lease had run out.
"""

import asyncio
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from ._leases import Leases
from ._mailbox import Mailbox
from ._types import Message

CHECK_SECONDS = 0.1

T = TypeVar("T")


class LeaseThread:
    def __init__(self, leases: Leases) -> None:
        self._leases = leases
        self._workers_loop = asyncio.get_running_loop()
        self._mailbox = Mailbox(asyncio.new_event_loop())
        self._done: list[Message] = []
        self._is_closed = False
        threading.Thread(target=self._run, name="ackgate-leases", daemon=True).start()

    async def pull(self, count: int) -> list[Message]:
        return await self._ask(self._leases.pull(count))

    def ack(self, message: Message) -> None:
        """Handlers that end in one turn of the worker's loop share one call to the gateway."""
        if not self._done:
            self._workers_loop.call_soon(self._post_acks)
        self._done.append(message)

    def nack(self, message: Message, error: BaseException) -> None:
        self._mailbox.post(self._leases.nack, message, error)

    def release(self, messages: list[Message]) -> None:
        self._mailbox.post(self._leases.release, messages)

    def lose(self, message: Message) -> None:
        self._mailbox.post(self._leases.lose, message)

    async def until_reported(self, but_for: int = 0) -> None:
        self._post_acks()
        await self._ask(self._leases.until_reported(but_for))

    def close(self) -> None:
        self._is_closed = True

    def _post_acks(self) -> None:
        if self._done:
            self._mailbox.post(self._leases.ack, self._done)
            self._done = []

    async def _ask(self, question: Coroutine[Any, Any, T]) -> T:
        answer = asyncio.run_coroutine_threadsafe(question, self._mailbox.loop)
        return await asyncio.wrap_future(answer)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._mailbox.loop) as runner:
            runner.run(self._keep())

    async def _keep(self) -> None:
        # A worker whose loop was closed under it will never finish, so its leases must run out.
        while not (self._is_closed or self._workers_loop.is_closed()):
            self._leases.keep()
            await asyncio.sleep(CHECK_SECONDS)
