"""Checking a push, which is signed as Standard Webhooks has it."""

import base64
import hmac
import re
import time
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Protocol
from urllib.parse import unquote

from ._errors import BadSignature
from ._json import Document
from ._types import Push

TOLERANCE_SECONDS = 300


class Headers(Protocol):
    """A dict, or any web framework's headers."""

    def items(self) -> Iterable[tuple[str, str]]: ...


def _key(secret: str) -> bytes:
    key = base64.urlsafe_b64decode(secret.strip().removeprefix("whsec_") + "==")
    if not key:
        raise ValueError("the push secret is empty")
    return key


def _json_in(body: bytes, headers: dict[str, str]) -> Document | None:
    # Bytes such as protobuf can happen to read as JSON, so the gateway marks them.
    if "ackgate-binary" in headers:
        return None
    is_cloud_event_without_data = not body and "ce-specversion" in headers
    try:
        return Document(b"null" if is_cloud_event_without_data else body)
    except ValueError:
        return None


def verify_push(secret: str, headers: Headers, body: bytes | str) -> Push:
    """Gives the message, or raises `BadSignature`. `body` must be the request's own bytes."""
    body = body.encode() if isinstance(body, str) else bytes(body)
    given = {name.lower(): value for name, value in headers.items()}
    message_id, signed_at = given.get("webhook-id", ""), given.get("webhook-timestamp", "")
    signed = f"{message_id}.{signed_at}.".encode() + body
    expected = b"v1," + base64.b64encode(hmac.digest(_key(secret), signed, "sha256"))
    signatures = given.get("webhook-signature", "").encode().split()
    if not any(hmac.compare_digest(expected, each) for each in signatures):
        raise BadSignature("bad_signature", "the signature does not fit the body and the secret")
    if not re.fullmatch(r"\d+", signed_at) or abs(time.time() - int(signed_at)) > TOLERANCE_SECONDS:
        raise BadSignature("bad_signature", "the timestamp is more than 5 minutes from now")

    def text(name: str) -> str | None:
        return unquote(given[f"ackgate-{name}"]) if f"ackgate-{name}" in given else None

    document = _json_in(body, given)
    sequence, accepted_at = text("sequence"), text("accepted-at")
    return Push(
        message_id=message_id,
        routing_key=text("routing-key") or "",
        payload=document.value if document else body,
        attempt=int(text("attempt") or 1),
        accepted_at=datetime.fromisoformat(accepted_at) if accepted_at else datetime.now(UTC),
        correlation_id=text("correlation-id"),
        ordering_key=text("ordering-key"),
        sequence=int(sequence) if sequence else None,
    )._found_in(document)
