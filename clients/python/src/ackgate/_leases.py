"""A worker's side of its leases: taking them, keeping them, and saying how each ended."""

import asyncio
import logging
import time
import traceback
from collections.abc import Coroutine
from typing import Any
from urllib.parse import quote

from ._calls import Call
from ._connections import Connections
from ._errors import Error, GiveUp
from ._json import encode
from ._types import Message

# A pull is never cut off, since its messages would lose an attempt. So a stop may take this long.
PULL_SECONDS = 2
MOST_IN_A_CALL = 1000
# How long an ack waits for a pull to go with.
ACK_SECONDS = 0.002

log = logging.getLogger("ackgate")


def warn(text: str, *arguments: object) -> None:
    """Logging lets the error of a filter through, which must not stop the keeping of leases."""
    try:
        log.warning(text, *arguments, stacklevel=2)
    except Exception:  # noqa: BLE001 - logging prints the error of a handler in the same way
        traceback.print_exc()


def _named(messages: list[Message]) -> list[dict[str, object]]:
    return [{"message_id": each.message_id, "lease_id": each.lease_id} for each in messages]


class Leases:
    def __init__(self, connections: Connections, deadline: float, subscription: str) -> None:
        self.connections = connections
        self.deadline = deadline
        self.path = f"subscriptions/{quote(subscription, safe='')}"
        self.seconds = 0.0
        # By id, each with when its lease began or was last extended, and for how many seconds.
        self.held: dict[str, tuple[Message, float, float]] = {}
        self.unsent_acks: list[dict[str, object]] = []
        self.is_pulling = False
        self.is_acking = False
        self.is_extending = False
        self.reports: set[asyncio.Task[None]] = set()

    async def pull(self, count: int, per_key: int) -> list[Message]:
        acks = self._take_acks()
        body: dict[str, object] = {"max": min(count, MOST_IN_A_CALL), "wait_seconds": PULL_SECONDS}
        body |= {"per_key": per_key, "ack": acks}
        call = Call(f"{self.path}/pull", "messages", encode(body), wait=PULL_SECONDS)
        self.is_pulling = True
        try:
            answer = await call.run_async(self.connections, deadline=0)
            if "stale" in answer.value:
                acks = []
        finally:
            self.is_pulling = False
            # A pull is tried only once, so the acks that it may not have recorded go by themselves.
            self._queue_acks(acks)
        self.seconds = answer.value["lease_seconds"]
        messages = [Message._read(answer, index) for index in range(len(answer.value["messages"]))]
        for message in messages:
            if earlier := self.held.get(message.message_id):
                self.lose(earlier[0])
            self.held[message.message_id] = (message, time.monotonic(), self.seconds)
        return messages

    def keep(self) -> None:
        """Extends each lease of which a third has gone."""
        now, due = time.monotonic(), []
        for message, since, seconds in list(self.held.values()):
            if now - since > seconds:
                self.lose(message)
            elif now - since > seconds / 3:
                due.append(message)
        if due and not self.is_extending:
            self.is_extending = True
            self._start(self._extend(due[:MOST_IN_A_CALL]))

    def ack(self, messages: list[Message]) -> None:
        self._queue_acks(_named([each for each in messages if self._let_go(each)]))

    def _take_acks(self) -> list[dict[str, object]]:
        taken, self.unsent_acks = (
            self.unsent_acks[:MOST_IN_A_CALL],
            self.unsent_acks[MOST_IN_A_CALL:],
        )
        return taken

    def _queue_acks(self, leases: list[dict[str, object]]) -> None:
        self.unsent_acks += leases
        if self.unsent_acks and not self.is_acking:
            self.is_acking = True
            self._start(self._send_acks())

    def nack(self, message: Message, error: BaseException) -> None:
        if self._let_go(message):
            gives_up = isinstance(error, GiveUp)
            text = str(error) if gives_up else f"{type(error).__name__}: {error}"
            text = text[:2048].encode(errors="replace").decode()
            body = {**_named([message])[0], "error": text, "retry": not gives_up}
            self._start(self._report("nack", None, body))

    def release(self, messages: list[Message]) -> None:
        if held := [each for each in messages if self._let_go(each)]:
            self._start(self._report("release", "stale", {"leases": _named(held)}))

    async def until_reported(self, but_for: int = 0) -> None:
        while len(self.reports) + len(self.unsent_acks) > but_for:
            await asyncio.wait(self.reports, return_when=asyncio.FIRST_COMPLETED)

    def _let_go(self, message: Message) -> bool:
        """False if the lease was lost. A handler that was told so may have returned half done."""
        return not message.lease_lost.is_set() and bool(self.held.pop(message.message_id, None))

    def lose(self, message: Message) -> None:
        if self._let_go(message):
            message.lease_lost.set()
            warn("lost the lease on %s, which will be handed out again", message.message_id)

    def lose_all(self) -> None:
        for message, _, _ in list(self.held.values()):
            self.lose(message)

    def _start(self, report: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(report)
        self.reports.add(task)
        task.add_done_callback(self.reports.discard)

    async def _extend(self, messages: list[Message]) -> None:
        asked_at, seconds = time.monotonic(), self.seconds
        body = {"leases": _named(messages), "lease_seconds": seconds}
        try:
            call = Call(f"{self.path}/extend", "stale", encode(body))
            stale = set((await call.run_async(self.connections, seconds / 3)).value["stale"])
        except Error as error:
            warn("cannot extend leases: %s", error)
            return
        finally:
            self.is_extending = False
        for message in messages:
            if self.held.get(message.message_id, [None])[0] is not message:
                continue
            if message.message_id in stale:
                self.lose(message)
            else:
                self.held[message.message_id] = (message, asked_at, seconds)

    async def _send_acks(self) -> None:
        """Whatever ends during one call goes in the next."""
        if not self.is_pulling:
            await asyncio.sleep(ACK_SECONDS)
        while leases := self._take_acks():
            await self._report("ack", "unknown", {"leases": leases})
        self.is_acking = False

    async def _report(self, action: str, expects: str | None, body: object) -> None:
        try:
            call = Call(f"{self.path}/{action}", expects, encode(body))
            await call.run_async(self.connections, self.deadline)
        except Error as error:
            if error.code != "stale_attempt":
                warn("cannot %s, so the lease will run out: %s", action, error)
