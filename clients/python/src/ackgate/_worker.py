"""The loop behind `work`. It pulls as many messages as it can start, and runs their handlers."""

import asyncio
import inspect
from functools import partial

from ._connections import Connections
from ._errors import Error, GiveUp, Refused
from ._forks import exit_if_forked
from ._lease_thread import LeaseThread
from ._leases import Leases, log, warn
from ._stop import Stop
from ._threads import Threads
from ._types import Handler, Message

# Handlers that end within this time of one another make room for one pull, not one each.
GATHER_SECONDS = 0.01
PAUSE_SECONDS = 1.0


class Worker:
    def __init__(
        self,
        connections: Connections,
        deadline: float,
        subscription: str,
        handle: Handler,
        concurrency: int,
        stop: Stop,
    ) -> None:
        if concurrency < 1:
            raise ValueError("concurrency must be 1 or more")
        self.handle = handle
        self.is_async = inspect.iscoroutinefunction(handle)
        self.concurrency = concurrency
        self.stop = stop
        self.is_cancelled = False
        self.threads = Threads(handle, concurrency)
        self.running: set[asyncio.Task[None]] = set()
        self.last_in_line: dict[str, asyncio.Task[None]] = {}
        self.leases = LeaseThread(Leases(connections, deadline, subscription))

    async def run(self) -> None:
        work = asyncio.create_task(self._work())
        work.add_done_callback(lambda _: self.leases.close())
        try:
            await asyncio.shield(work)
        except asyncio.CancelledError:
            self.is_cancelled = True
            await work
            raise

    def _is_stopping(self) -> bool:
        return self.is_cancelled or self.stop.is_set()

    async def _work(self) -> None:
        try:
            await self._pull_until_stopped()
        finally:
            await asyncio.gather(*self.running, return_exceptions=True)
            self.threads.pool.shutdown(wait=False)
            await self.leases.until_reported()

    async def _pull_until_stopped(self) -> None:
        last_trouble, has_pulled = None, False
        while not self._is_stopping():
            try:
                messages = await self.leases.pull(self.concurrency - len(self.running))
            except Error as error:
                is_from_proxy = error.code == "unexpected_answer" and has_pulled
                if isinstance(error, Refused) and not is_from_proxy:
                    raise
                if error.code != last_trouble:
                    warn("cannot pull, and will keep trying: %s", error)
                last_trouble = error.code
                await asyncio.sleep(PAUSE_SECONDS)
                continue
            last_trouble, has_pulled = None, True
            if self._is_stopping():
                self.leases.release(messages)
                return
            for message in messages:
                self._start(message)
            await self._until_there_is_room()

    async def _until_there_is_room(self) -> None:
        if self.running:
            await asyncio.wait(self.running, timeout=GATHER_SECONDS)
        while len(self.running) >= self.concurrency:
            await asyncio.wait(self.running, return_when=asyncio.FIRST_COMPLETED)
        await self.leases.until_reported(but_for=2 * self.concurrency)

    def _start(self, message: Message) -> None:
        # A key's next message can come while a handler that has lost its lease is still at work.
        is_ordered = message.sequence is not None
        line = f"key {message.ordering_key}" if is_ordered else message.message_id
        task = asyncio.create_task(self._attempt(message, self.last_in_line.get(line)))
        self.running.add(task)
        self.last_in_line[line] = task
        task.add_done_callback(partial(self._forget, line))

    def _forget(self, line: str, task: asyncio.Task[None]) -> None:
        self.running.discard(task)
        if self.last_in_line.get(line) is task:
            del self.last_in_line[line]

    async def _attempt(self, message: Message, ahead: asyncio.Task[None] | None) -> None:
        if ahead:
            await asyncio.wait([ahead])
            if self._is_stopping() or message.lease_lost.is_set():
                self.leases.release([message])
                return
        try:
            with exit_if_forked():
                result = self.handle(message) if self.is_async else await self.threads.call(message)
                if inspect.isawaitable(result):
                    await result
            if inspect.isgenerator(result) or inspect.isasyncgen(result):
                raise TypeError("the handler is a generator, so none of it has run")
        except GiveUp as error:
            self.leases.nack(message, error)
        except (Exception, asyncio.CancelledError) as error:
            if (task := asyncio.current_task()) and task.cancelling():
                # The loop is being torn down, but a thread goes on. A nack would start a second one.
                self.leases.lose(message)
                raise
            self.leases.nack(message, error)
            log.exception("attempt %d at %s failed", message.attempt, message.message_id)
        else:
            self.leases.ack(message)
