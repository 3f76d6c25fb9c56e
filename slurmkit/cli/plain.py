"""Records and other people's text, in forms that any JSON parser takes and no terminal obeys."""

from __future__ import annotations

import dataclasses
import json
import sys
from typing import Any

from slurmkit.errors import printable


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        # A name need not be UTF-8, and strict parsers refuse the lone surrogates that stand for its bytes.
        return value if value.isascii() else value.encode(errors="surrogateescape").decode(errors="backslashreplace")
    if dataclasses.is_dataclass(value):
        value = vars(value)
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, (list, tuple)) else value


def to_json(record: object) -> str:
    return json.dumps(_plain(record), indent=2)


def to_text(name: str) -> str:
    if name.isascii():
        return printable(name)
    encoding = sys.stdout.encoding or "ascii"
    return printable(_plain(name)).encode(encoding, "backslashreplace").decode(encoding)
