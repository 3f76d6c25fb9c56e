"""The driver's own classes and functions. A result names them by token, so that it brings no copy to replace them."""

from __future__ import annotations

import itertools
import os
import weakref
from typing import Any

TOKENS = itertools.count(int.from_bytes(os.urandom(6), "big") << 32)  # a task's own pool must not repeat them
_originals: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def new_token(value: object) -> int:
    token = next(TOKENS)
    _originals[token] = value
    return token


def original(token: int) -> Any:
    try:
        return _originals[token]
    except KeyError:
        raise LookupError("it holds a class or function that the driver no longer has") from None
