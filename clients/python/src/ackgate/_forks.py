"""Lets the child of a handler's fork end as a process should, and not go on as a second worker."""

import concurrent.futures.thread
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

if sys.version_info < (3, 13, 1) and hasattr(os, "register_at_fork"):
    # A multiprocessing child that was forked in a pool's thread would try to join that thread,
    # which is its own, and exit with 1. Later versions of Python have this same line.
    _pool_threads: Any = concurrent.futures.thread._threads_queues
    os.register_at_fork(after_in_child=_pool_threads.clear)


@contextmanager
def exit_if_forked() -> Iterator[None]:
    """A child that was forked inside the block exits where it would leave the block."""
    pid = os.getpid()
    try:
        yield
    except BaseException as error:
        if os.getpid() == pid:
            raise
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            _exit(error.code or 0)
        traceback.print_exception(error)
        _exit(1)
    if os.getpid() != pid:
        _exit(0)


def _exit(code: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
    os._exit(code)
