"""The two clients. They differ only in how they wait."""

import asyncio
import base64
import json
import os
import uuid
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self, Unpack
from urllib.parse import quote, urlencode

from ._calls import Call
from ._connections import Connections
from ._json import encode, plain
from ._stop import Stop, stop_or_signal
from ._types import Event, Handler, Key, Options, Sent, Status
from ._worker import Worker

Goal = Literal["published", "consumed"]


def _key_as_text(name: str, given: object) -> str:
    key = plain(given, name)
    if isinstance(key, bool) or not isinstance(key, str | int):
        raise TypeError(f"{name} must be a string or a whole number, not a {type(given).__name__}")
    # `str` would give the name of an enum's member, where JSON gives its value.
    return key if isinstance(key, str) else json.dumps(key)


def _key_or_new(given: Key | None) -> str:
    return uuid.uuid4().hex if given is None else _key_as_text("idempotency_key", given)


def _envelope(event: Mapping[str, object]) -> dict[str, object]:
    envelope = dict(event)
    for name in ("idempotency_key", "ordering_key", "correlation_id"):
        if envelope.get(name) is not None:
            envelope[name] = _key_as_text(name, envelope[name])
    if isinstance(payload := envelope.get("payload"), bytes | bytearray | memoryview):
        del envelope["payload"]
        envelope["payload_base64"] = base64.b64encode(bytes(payload)).decode()
    return envelope


def _send(routing_key: str, payload: object, options: Options) -> Call:
    key = _key_or_new(options.get("idempotency_key"))
    event = {**options, "routing_key": routing_key, "payload": payload, "idempotency_key": key}
    return Call("events", "message_id", encode(_envelope(event)), idempotency_key=key)


def _send_batch(events: list[Event], given_key: Key | None) -> Call:
    key = _key_or_new(given_key)
    # In quotes, a header can carry any key as ASCII.
    headers = {"idempotency-key": json.dumps(key)}
    body = encode([_envelope(event) for event in events])
    return Call("events/batch", "messages", body, headers, idempotency_key=key)


def _status(message_id: str, wait: Goal | None, timeout: float) -> Call:
    query = f"?{urlencode({'wait': wait, 'timeout': timeout})}" if wait else ""
    path = f"messages/{quote(str(message_id), safe='')}{query}"
    return Call(path, "message_id", wait=timeout if wait else 0)


class _BaseClient:
    def __init__(
        self, url: str | None = None, key: str | None = None, *, deadline: float = 30
    ) -> None:
        if not deadline >= 0:
            raise ValueError("deadline must be a number of seconds, 0 or more")
        url = url or os.environ.get("ACKGATE_URL") or "http://127.0.0.1:8080"
        key = key or os.environ.get("ACKGATE_KEY", "")
        self._connections = Connections(url.strip(), key.strip())
        self._deadline = deadline


class Client(_BaseClient):
    """A gateway's client, which threads and forked processes may share, and which can be pickled.

    `url` and `key` default to ACKGATE_URL and ACKGATE_KEY. A call is tried again for up to
    `deadline` seconds.
    """

    def send(self, routing_key: str, payload: object, **options: Unpack[Options]) -> Sent:
        """Returns once the event is stored. It is stored once, however many tries that takes."""
        return Sent._read(self._run(_send(routing_key, payload, options)))

    def send_batch(
        self, events: Iterable[Event], *, idempotency_key: Key | None = None
    ) -> list[Sent]:
        """Stores up to 1,000 events, or none of them."""
        if not (batch := list(events)):
            return []
        answer = self._run(_send_batch(batch, idempotency_key))
        return [Sent._read(each) for each in answer["messages"]]

    def status(self, message_id: str, *, wait: Goal | None = None, timeout: float = 30) -> Status:
        """With `wait`, returns when the message gets there or ends, or after `timeout` seconds."""
        return Status._read(self._run(_status(message_id, wait, timeout)))

    def work(
        self,
        subscription: str,
        handle: Handler,
        *,
        concurrency: int = 1,
        per_key: int = 1,
        stop: Stop | None = None,
    ) -> None:
        """Handles messages until `stop` is set or, without one, until SIGTERM or SIGINT."""

        async def work(stop: Stop) -> None:
            await Worker(
                self._connections, self._deadline, subscription, handle, concurrency, per_key, stop
            ).run()

        with stop_or_signal(stop) as either:
            asyncio.run(work(either))

    def close(self) -> None:
        self._connections.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, call: Call) -> Any:
        return call.run(self._connections, self._deadline).value


class AsyncClient(_BaseClient):
    """The same as `Client`, for asyncio. Any number of event loops may share it."""

    async def send(self, routing_key: str, payload: object, **options: Unpack[Options]) -> Sent:
        return Sent._read(await self._run(_send(routing_key, payload, options)))

    async def send_batch(
        self, events: Iterable[Event], *, idempotency_key: Key | None = None
    ) -> list[Sent]:
        if not (batch := list(events)):
            return []
        answer = await self._run(_send_batch(batch, idempotency_key))
        return [Sent._read(each) for each in answer["messages"]]

    async def status(
        self, message_id: str, *, wait: Goal | None = None, timeout: float = 30
    ) -> Status:
        return Status._read(await self._run(_status(message_id, wait, timeout)))

    async def work(
        self,
        subscription: str,
        handle: Handler,
        *,
        concurrency: int = 1,
        per_key: int = 1,
        stop: Stop | None = None,
    ) -> None:
        """Cancelling its task is a clean stop too."""
        with stop_or_signal(stop) as signal:
            await Worker(
                self._connections,
                self._deadline,
                subscription,
                handle,
                concurrency,
                per_key,
                signal,
            ).run()

    async def close(self) -> None:
        await self._connections.close_async()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _run(self, call: Call) -> Any:
        return (await call.run_async(self._connections, self._deadline)).value
