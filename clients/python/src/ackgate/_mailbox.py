"""Hands calls from other threads to an event loop."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial


class Mailbox:
    """Unlike `call_soon_threadsafe`, this wakes the loop once for all calls that come together."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.calls: deque[Callable[[], object]] = deque()
        self.is_loop_woken = False

    def post(self, function: Callable[..., object], *arguments: object) -> None:
        """Once the loop is closed, nobody waits for the call, so it is never made."""
        self.calls.append(partial(function, *arguments))
        if not self.is_loop_woken:
            self.is_loop_woken = True
            with suppress(RuntimeError):
                self.loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self.is_loop_woken = False
        while self.calls:
            # Each is a callback of its own, so that one that raises holds up no other.
            self.loop.call_soon(self.calls.popleft())
