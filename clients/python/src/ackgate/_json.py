"""Writes and reads JSON. A value that would be changed or dropped on the way is an error."""

import json
import math
from collections.abc import Callable, Mapping
from datetime import date
from decimal import Context, Decimal, InvalidOperation
from typing import Any, NoReturn
from uuid import UUID

# The program's own context might give NaN for a number that is out of range.
_STRICT = Context(traps=[InvalidOperation])


def encode(body: object, name: str = "the body") -> bytes:
    try:
        text = json.dumps(plain(body, name), ensure_ascii=False, separators=(",", ":"))
    except RecursionError:
        raise ValueError("a circular or very deep value cannot be sent as JSON") from None
    # UTF-8 has no form for a lone surrogate. Python's escape for one is also JSON's.
    return text.encode(errors="backslashreplace")


def plain(value: object, name: str) -> object:
    """Gives the value in JSON's own types. An error calls it `name`."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, list | tuple):
        return [plain(item, name) for item in value]
    if isinstance(value, Mapping):
        return _plain_object(value, name)
    if isinstance(value, float) and math.isfinite(value):
        return value
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, UUID) or (isinstance(value, Decimal) and value.is_finite()):
        return str(value)
    if isinstance(value, float | Decimal):
        raise ValueError(f"{name} holds {value}, which cannot be sent as JSON")  # noqa: TRY004
    raise TypeError(f"{name} holds a {type(value).__name__}, which cannot be sent as JSON")


def _plain_object(fields: Mapping[object, object], name: str) -> dict[str, object]:
    written: dict[str, object] = {}
    for key, value in fields.items():
        text = key if isinstance(key, str) else _field_name(key, name)
        if text in written:
            raise ValueError(f"{name} has two keys that JSON writes as {text!r}")
        written[text] = plain(value, text)
    return written


def _field_name(key: object, name: str) -> str:
    written = plain(key, f"a key of {name}")
    if isinstance(written, list | dict):
        raise TypeError(f"{name} has a {type(key).__name__} as a key, which JSON cannot have")
    return written if isinstance(written, str) else json.dumps(written)


def _whole_number(text: str) -> int | Decimal:
    # `int` refuses thousands of digits, and one such payload would fail a whole pull.
    return int(text) if len(text) < 600 else Decimal(text)


def _exact_fraction(text: str) -> Decimal | str:
    try:
        return Decimal(text, _STRICT)
    except InvalidOperation:
        # The exponent is too large, and an error would reach every message of the same pull.
        return text


def _refuse(word: str) -> NoReturn:
    raise ValueError(f"{word} is not JSON")


def decode(body: bytes, fraction: Callable[[str], object] = float) -> Any:
    """Raises `ValueError` for all that is not JSON in UTF-8, which `json.loads` alone does not."""
    text = body.decode("utf-8-sig")
    try:
        return json.loads(
            text, parse_int=_whole_number, parse_float=fraction, parse_constant=_refuse
        )
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


class Document:
    """A JSON text and its value. Fractions are floats in `value`, and `Decimal` in `exact()`."""

    def __init__(self, text: bytes) -> None:
        self.value = decode(text)
        self._text = text
        self._exact: Any = None

    def exact(self) -> Any:
        if self._exact is None:
            self._exact = decode(self._text, _exact_fraction)
        return self._exact
