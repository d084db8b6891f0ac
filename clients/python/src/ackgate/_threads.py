"""Runs plain handlers in threads, so that the event loop stays free to start more."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue

from ._forks import exit_if_forked
from ._mailbox import Mailbox
from ._types import Handler, Message


def _settle(future: asyncio.Future[object], result: object, error: BaseException | None) -> None:
    if future.cancelled():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)


class _DaemonPool:
    """For handlers that may be given up on. A thread cannot be stopped, so one that hangs must
    neither keep a place in the pool nor keep the program from ending."""

    def __init__(self) -> None:
        self.calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self.idle = threading.Semaphore(0)

    def submit(self, call: Callable[[], None]) -> None:
        if not self.idle.acquire(blocking=False):
            threading.Thread(target=self._serve, name="ackgate", daemon=True).start()
        self.calls.put(call)

    def shutdown(self, wait: bool) -> None:
        self.calls.put(None)

    def _serve(self) -> None:
        while call := self.calls.get():
            call()
            self.idle.release()
        self.calls.put(None)


class Threads:
    def __init__(self, handle: Handler, count: int, has_timeout: bool) -> None:
        self.handle = handle
        self.pool = _DaemonPool() if has_timeout else ThreadPoolExecutor(count, "ackgate")
        self.mailbox = Mailbox(asyncio.get_running_loop())

    def call(self, message: Message) -> asyncio.Future[object]:
        future = self.mailbox.loop.create_future()
        self.pool.submit(partial(self._call_in_thread, message, future))
        return future

    def _call_in_thread(self, message: Message, future: asyncio.Future[object]) -> None:
        try:
            with exit_if_forked():
                result = self.handle(message)
        except (StopIteration, SystemExit) as error:
            # No future can hold the first, and the second would cut off all other handlers.
            failure = RuntimeError(f"the handler raised {error!r}")
            failure.__cause__ = error
            self.mailbox.post(_settle, future, None, failure)
        except BaseException as error:  # noqa: BLE001 - the future raises it on the loop
            self.mailbox.post(_settle, future, None, error)
        else:
            self.mailbox.post(_settle, future, result, None)
