"""Runs plain handlers in threads, so that the event loop stays free to keep their leases."""

import asyncio
from collections import deque
from concurrent.futures import ThreadPoolExecutor

from ._types import Handler, Message


class Threads:
    """Unlike `run_in_executor`, this wakes the loop once for all handlers that end together."""

    def __init__(self, handle: Handler, count: int) -> None:
        self.handle = handle
        self.pool = ThreadPoolExecutor(count, "ackgate")
        self.ended: deque[tuple[asyncio.Future[object], object, BaseException | None]] = deque()
        self.is_loop_woken = False

    def call(self, message: Message) -> asyncio.Future[object]:
        future = asyncio.get_running_loop().create_future()
        self.pool.submit(self._call_in_thread, message, future)
        return future

    def _call_in_thread(self, message: Message, future: asyncio.Future[object]) -> None:
        try:
            self.ended.append((future, self.handle(message), None))
        except (StopIteration, SystemExit) as error:
            # No future can hold the first, and the second would cut off all other handlers.
            failure = RuntimeError(f"the handler raised {error!r}")
            failure.__cause__ = error
            self.ended.append((future, None, failure))
        except BaseException as error:  # noqa: BLE001 - the future raises it on the loop
            self.ended.append((future, None, error))
        if not self.is_loop_woken:
            self.is_loop_woken = True
            future.get_loop().call_soon_threadsafe(self._hand_back)

    def _hand_back(self) -> None:
        self.is_loop_woken = False
        while self.ended:
            future, result, error = self.ended.popleft()
            if future.cancelled():
                continue
            if error is None:
                future.set_result(result)
            else:
                future.set_exception(error)
