"""Turns an event into the envelope that the gateway takes."""

import base64
import json
from collections.abc import Mapping

from ._json import plain


def key_as_text(name: str, given: object) -> str:
    key = plain(given, name)
    if isinstance(key, bool) or not isinstance(key, str | int):
        raise TypeError(f"{name} must be a string or a whole number, not a {type(given).__name__}")
    # `str` would give the name of an enum's member, where JSON gives its value.
    return key if isinstance(key, str) else json.dumps(key)


def envelope(event: Mapping[str, object]) -> dict[str, object]:
    fields = dict(event)
    for name in ("idempotency_key", "ordering_key", "correlation_id"):
        if fields.get(name) is not None:
            fields[name] = key_as_text(name, fields[name])
    if isinstance(payload := fields.get("payload"), bytes | bytearray | memoryview):
        del fields["payload"]
        fields["payload_base64"] = base64.b64encode(bytes(payload)).decode()
    return fields
