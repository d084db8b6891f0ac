"""Where the gateway is, and the connections to it.

A connection must stay with the process and the event loop that opened it. Two processes that shared
one would read each other's answers. So each process and each loop gets a pool of its own, on first
use. Nothing here takes a lock, since a fork could copy the lock while another thread holds it.
"""

import asyncio
import base64
import os
import ssl
from collections.abc import AsyncGenerator, Callable
from functools import cache
from typing import Any

import httpx

Owner = tuple[int, asyncio.AbstractEventLoop]

# Keeps each async pool from the garbage collector until its loop has closed it. Otherwise the loop
# could be closing a socket that the collector has closed already, and whose number is in use again.
_UNCLOSED: dict[httpx.AsyncClient, Owner] = {}


def _parse_url(text: str) -> httpx.URL:
    """No error quotes the URL, which may hold a password."""
    if not text.lower().startswith(("http://", "https://")):
        raise ValueError("the gateway's URL must start with http:// or https://")
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        url = httpx.URL()
    if not url.host or b"@" in url.raw_path or "?" in text or "#" in text:
        raise ValueError(
            "the gateway's URL must have a valid host and port, and no query; "
            "percent-encode any / ? # or @ in a login"
        )
    return url


def _authorization(url: httpx.URL, key: str) -> dict[str, str]:
    if not (key.isascii() and key.isprintable()):
        raise ValueError("the API key holds a character that no key has")
    if not url.userinfo:
        return {"authorization": f"Bearer {key}"} if key else {}
    if key:
        raise ValueError("give a login in the URL or an API key, not both: they use one header")
    login = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
    return {"authorization": f"Basic {login}"}


class Connections:
    def __init__(self, url: str, key: str, certificates: ssl.SSLContext | None = None) -> None:
        parsed = _parse_url(url)
        self._arguments = (url, key)
        self._options: dict[str, Any] = {
            # httpx logs the URL of every request, so the login goes in a header.
            "base_url": parsed.copy_with(userinfo=b""),
            "headers": {"content-type": "application/json", **_authorization(parsed, key)},
            # Loading the certificates is most of the cost of a pool, so all pools share them.
            "verify": certificates or httpx.create_ssl_context(),
        }
        # A child keeps its parent's entries and never touches them. Closing an inherited
        # connection would remove it from the parent's event loop too.
        self._pools = {os.getpid(): httpx.Client(**self._options)}
        self._async_pools: dict[Owner, tuple[httpx.AsyncClient, AsyncGenerator[None, None]]] = {}

    def __reduce__(self) -> tuple[Callable[[str, str], "Connections"], tuple[str, str]]:
        return _unpickle, self._arguments

    def pool(self) -> httpx.Client:
        pid = os.getpid()
        return self._pools.get(pid) or self._pools.setdefault(pid, httpx.Client(**self._options))

    async def async_pool(self) -> httpx.AsyncClient:
        owner = (os.getpid(), asyncio.get_running_loop())
        if owner not in self._async_pools:
            self._forget_closed_loops()
            pool = httpx.AsyncClient(**self._options)
            closer = self._close_with_loop(owner, pool)
            self._async_pools[owner] = (pool, closer)
            await anext(closer)
        return self._async_pools[owner][0]

    def close(self) -> None:
        if pool := self._pools.pop(os.getpid(), None):
            pool.close()

    async def close_async(self) -> None:
        if entry := self._async_pools.get((os.getpid(), asyncio.get_running_loop())):
            await entry[1].aclose()

    async def _close_with_loop(
        self, owner: Owner, pool: httpx.AsyncClient
    ) -> AsyncGenerator[None, None]:
        """asyncio has no hook for a loop's end, but `asyncio.run` closes open generators then."""
        _UNCLOSED[pool] = owner
        try:
            yield
        finally:
            if owner[0] == os.getpid():
                self._async_pools.pop(owner, None)
                await pool.aclose()
                _UNCLOSED.pop(pool, None)

    def _forget_closed_loops(self) -> None:
        """A loop that was closed by hand leaves its pool to the garbage collector."""
        for pool, (pid, loop) in _UNCLOSED.copy().items():
            if pid == os.getpid() and loop.is_closed():
                _UNCLOSED.pop(pool, None)
        for pid, loop in self._async_pools.copy():
            if pid == os.getpid() and loop.is_closed():
                self._async_pools.pop((pid, loop), None)


_certificates_of_copies = cache(httpx.create_ssl_context)


def _unpickle(url: str, key: str) -> Connections:
    """A process pool unpickles a client for each task, so the copies share their certificates."""
    return Connections(url, key, _certificates_of_copies())
