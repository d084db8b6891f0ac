"""Telling workers to stop."""

import asyncio
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Stop(Protocol):
    """A `threading.Event` or an `asyncio.Event`."""

    def is_set(self) -> bool: ...


def _is_of_asyncio_run(handler: object) -> bool:
    """`asyncio.run` swaps Python's own SIGINT handler for one that only cancels its task."""
    method = getattr(handler, "func", None)
    return isinstance(getattr(method, "__self__", None), asyncio.Runner)


class _Signals:
    """A process has one handler for each signal, so all its workers share this."""

    def __init__(self) -> None:
        self.workers: set[object] = set()
        # The workers that have us listen for signals.
        self.listeners: set[object] = set()
        self.has_come = False
        self.earlier_handlers: dict[signal.Signals, Any] = {}
        # For each thread that is forking, the signals that it had blocked before.
        self.masks: dict[int, set[int | signal.Signals]] = {}

    def is_set(self) -> bool:
        return self.has_come

    def listen(self) -> None:
        self.has_come = False
        for number in STOP_SIGNALS:
            self.earlier_handlers[number] = signal.signal(number, self.note)

    def note(self, *_: object) -> None:
        self.has_come = True
        # A second signal then does what it would have done without us.
        self.restore()

    def restore(self) -> None:
        while self.earlier_handlers:
            number, handler = self.earlier_handlers.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def before_fork(self) -> None:
        # Python drops a signal that reaches the child before `after_fork_in_child`. A blocked
        # signal waits.
        if self.workers:
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            self.masks[threading.get_ident()] = mask

    def unblock(self) -> None:
        if (mask := self.masks.pop(threading.get_ident(), None)) is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def after_fork_in_child(self) -> None:
        """The child has no worker, so a signal must do there what it would do without one."""
        self.restore()
        if self.workers:
            # Before Python 3.12, the child's signals would go through this to the parent's loop.
            signal.set_wakeup_fd(-1)
            if _is_of_asyncio_run(signal.getsignal(signal.SIGINT)):
                signal.signal(signal.SIGINT, signal.default_int_handler)
        self.workers.clear()
        self.listeners.clear()
        self.has_come = False
        self.unblock()


_SIGNALS = _Signals()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_SIGNALS.before_fork,
        after_in_parent=_SIGNALS.unblock,
        after_in_child=_SIGNALS.after_fork_in_child,
    )


@contextmanager
def stop_or_signal(stop: Stop | None) -> Iterator[Stop]:
    worker = object()
    # Only the main thread may listen. Workers in other threads stop with one that runs there.
    listens = stop is None and threading.current_thread() is threading.main_thread()
    _SIGNALS.workers.add(worker)
    if listens:
        if not _SIGNALS.listeners:
            _SIGNALS.listen()
        _SIGNALS.listeners.add(worker)
    try:
        yield _SIGNALS if stop is None else stop
    finally:
        _SIGNALS.workers.discard(worker)
        _SIGNALS.listeners.discard(worker)
        if listens and not _SIGNALS.listeners:
            _SIGNALS.restore()
