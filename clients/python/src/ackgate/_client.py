"""The two clients. They differ only in how they wait."""

import asyncio
import json
import os
import uuid
from collections.abc import Iterable
from typing import Any, Literal, Self, Unpack
from urllib.parse import quote, urlencode

import httpx

from ._calls import Call, encode
from ._stop import Stop, stop_or_signal
from ._types import Event, Handler, Options, Sent, Status
from ._worker import Worker

Goal = Literal["published", "consumed"]


def _connection(url: str | None, key: str | None) -> dict[str, Any]:
    url = (url or os.environ.get("ACKGATE_URL") or "http://127.0.0.1:8080").strip()
    if not url.lower().startswith(("http://", "https://")):
        raise ValueError("the gateway's URL must start with http:// or https://")
    key = (key or os.environ.get("ACKGATE_KEY", "")).strip()
    if not (key.isascii() and key.isprintable()):
        raise ValueError("the API key holds a character that no key has")
    headers = {"content-type": "application/json"}
    if key:
        headers["authorization"] = f"Bearer {key}"
    return {"base_url": url, "headers": headers}


def _key_or_new(given: str | None) -> str:
    return uuid.uuid4().hex if given is None else given


def _send(routing_key: str, payload: object, options: Options) -> Call:
    key = _key_or_new(options.get("idempotency_key"))
    event = {**options, "routing_key": routing_key, "payload": payload, "idempotency_key": key}
    return Call("events", encode(event), idempotency_key=key)


def _send_batch(events: list[Event], given_key: str | None) -> Call:
    key = _key_or_new(given_key)
    # In quotes, a header can carry any key as ASCII.
    headers = {"idempotency-key": json.dumps(key)}
    return Call("events/batch", encode(events), headers, idempotency_key=key)


def _status(message_id: str, wait: Goal | None, timeout: float) -> Call:
    query = f"?{urlencode({'wait': wait, 'timeout': timeout})}" if wait else ""
    return Call(f"messages/{quote(str(message_id), safe='')}{query}", wait=timeout if wait else 0)


class Client:
    """A gateway's client, which threads may share.

    `url` and `key` default to ACKGATE_URL and ACKGATE_KEY. A call is tried again for up to
    `deadline` seconds.
    """

    def __init__(
        self, url: str | None = None, key: str | None = None, *, deadline: float = 30
    ) -> None:
        self._connection = _connection(url, key)
        self._http = httpx.Client(**self._connection)
        self._deadline = deadline

    def send(self, routing_key: str, payload: object, **options: Unpack[Options]) -> Sent:
        """Returns once the event is stored. It is stored once, however many tries that takes."""
        return Sent._read(_send(routing_key, payload, options).run(self._http, self._deadline))

    def send_batch(
        self, events: Iterable[Event], *, idempotency_key: str | None = None
    ) -> list[Sent]:
        """Stores up to 1,000 events, or none of them."""
        if not (batch := list(events)):
            return []
        answer = _send_batch(batch, idempotency_key).run(self._http, self._deadline)
        return [Sent._read(each) for each in answer["messages"]]

    def status(self, message_id: str, *, wait: Goal | None = None, timeout: float = 30) -> Status:
        """With `wait`, returns when the message gets there or ends, or after `timeout` seconds."""
        return Status._read(_status(message_id, wait, timeout).run(self._http, self._deadline))

    def work(
        self, subscription: str, handle: Handler, *, concurrency: int = 1, stop: Stop | None = None
    ) -> None:
        """Handles messages until `stop` is set or, without one, until SIGTERM or SIGINT."""

        async def work(stop: Stop) -> None:
            async with httpx.AsyncClient(**self._connection) as http:
                await Worker(http, self._deadline, subscription, handle, concurrency, stop).run()

        with stop_or_signal(stop) as either:
            asyncio.run(work(either))

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """The same as `Client`, for asyncio."""

    def __init__(
        self, url: str | None = None, key: str | None = None, *, deadline: float = 30
    ) -> None:
        self._http = httpx.AsyncClient(**_connection(url, key))
        self._deadline = deadline

    async def send(self, routing_key: str, payload: object, **options: Unpack[Options]) -> Sent:
        return Sent._read(await self._run(_send(routing_key, payload, options)))

    async def send_batch(
        self, events: Iterable[Event], *, idempotency_key: str | None = None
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
        self, subscription: str, handle: Handler, *, concurrency: int = 1, stop: Stop | None = None
    ) -> None:
        """Cancelling its task is a clean stop too."""
        with stop_or_signal(stop) as signal:
            await Worker(
                self._http, self._deadline, subscription, handle, concurrency, signal
            ).run()

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _run(self, call: Call) -> Any:
        return await call.run_async(self._http, self._deadline)
