"""The driver's own classes and functions. A result names them by token, so that it brings no copy to replace them."""

from __future__ import annotations

import itertools
import os
import weakref
from typing import Any

_tokens = itertools.count(int.from_bytes(os.urandom(3), "big") << 32)  # a task's own pool must not repeat them
_originals: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def new_token(value: object) -> int:
    token = next(_tokens)
    _originals[token] = value
    return token


def original(token: int) -> Any:
    try:
        return _originals[token]
    except KeyError:
        raise LookupError("it holds a class or function that the driver no longer has") from None


def original_global(token: int, name: str) -> Any:
    return original(token).variables[name]
