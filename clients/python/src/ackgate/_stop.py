"""Telling workers to stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol


class Stop(Protocol):
    """A `threading.Event` or an `asyncio.Event`."""

    def is_set(self) -> bool: ...


class _Signals:
    """A process has one handler for each signal, so all its workers share this."""

    def __init__(self) -> None:
        self.workers = 0
        self.has_come = False
        self.earlier_handlers: dict[signal.Signals, Any] = {}

    def is_set(self) -> bool:
        return self.has_come

    def listen(self) -> None:
        self.has_come = False
        for number in (signal.SIGTERM, signal.SIGINT):
            self.earlier_handlers[number] = signal.signal(number, self.note)

    def note(self, *_: object) -> None:
        self.has_come = True
        # A second signal then does what it would have done without us.
        self.restore()

    def restore(self) -> None:
        while self.earlier_handlers:
            number, handler = self.earlier_handlers.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


_SIGNALS = _Signals()


@contextmanager
def stop_or_signal(stop: Stop | None) -> Iterator[Stop]:
    # Only the main thread may listen. Workers in other threads stop with one that runs there.
    if stop is not None or threading.current_thread() is not threading.main_thread():
        yield _SIGNALS if stop is None else stop
        return
    if not _SIGNALS.workers:
        _SIGNALS.listen()
    _SIGNALS.workers += 1
    try:
        yield _SIGNALS
    finally:
        _SIGNALS.workers -= 1
        if not _SIGNALS.workers:
            _SIGNALS.restore()
