"""Objects that hold nothing, such as `object()` and `dataclasses.MISSING`. A copy cannot stand for one."""

from __future__ import annotations

import functools
import importlib
import sys
import threading
from types import ModuleType
from typing import Any

from slurmkit.pool.wire.originals import TOKENS
from slurmkit.pool.wire.values import drop_unheld

FEWEST_KEPT = 1024  # before those that nothing holds are forgotten


@functools.lru_cache(maxsize=16)
def _in_modules(kind: type, _modules: int) -> dict[int, tuple[object, str, str]]:
    """List the globals of this class that imported modules have, each with its module and name, by its id."""
    found: dict[int, tuple[object, str, str]] = {}
    for name, module in sys.modules.copy().items():
        if type(module) is ModuleType and name == module.__name__ != "__main__" and module.__spec__:
            for key, value in vars(module).copy().items():
                if type(value) is kind:
                    found.setdefault(id(value), (value, name, key))
    return found


def _of_module(module: str, name: str, kind: type) -> object:
    variables = vars(importlib.import_module(module))
    if type(variables.get(name)) is not kind:  # it was made after the import
        variables[name] = object.__new__(kind)
    return variables[name]


class _Tokens:
    """The bare objects that have travelled, each under the same token in every process."""

    def __init__(self) -> None:
        self._objects: dict[int, object] = {}
        self._tokens: dict[int, int] = {}  # by id
        self._most, self._lock = FEWEST_KEPT, threading.RLock()

    def _add(self, token: int, new: object) -> None:
        if len(self._objects) > self._most:
            drop_unheld(self._objects)
            self._tokens = {id(value): token for token, value in self._objects.items()}
            self._most = 2 * len(self._objects) + FEWEST_KEPT
        self._objects[token], self._tokens[id(new)] = new, token

    def token_of(self, value: object) -> int:
        with self._lock:
            if id(value) not in self._tokens:
                self._add(next(TOKENS), value)
            return self._tokens[id(value)]

    def find(self, token: int) -> object:
        with self._lock:
            if token not in self._objects:
                self._add(token, object())
            return self._objects[token]


_tokens = _Tokens()


def _of_token(token: int) -> object:
    return _tokens.find(token)


def reduce_sentinel(value: object) -> Any:
    """Reduce a bare `object()`, or a library's object that has no attributes. Only a module's own of those is one."""
    kind: Any = type(value)
    if place := _in_modules(kind, len(sys.modules)).get(id(value)):
        return _of_module, (*place[1:], kind)
    return (_of_token, (_tokens.token_of(value),)) if kind is object else NotImplemented
