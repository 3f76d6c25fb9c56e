"""Noticing that a task has drawn from its copy of one of the driver's random generators."""

from __future__ import annotations

import functools
import importlib
import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_SEEDING = ("seed", "setstate", "set_state")
_collections: list[list[Watched]] = []


class Watched:
    """A copy. One that a task has seeded is that task's own, and no longer counts."""

    def __init__(self, number: int, generator: Any) -> None:
        self.number, self.copy, self._generator = number, os.urandom(8), generator
        self._state: bytes | None = pickle.dumps(generator)

    def take_draw(self) -> bool:
        """Whether the generator has moved on since the last call."""
        before, self._state = self._state, self._state and pickle.dumps(self._generator)
        return before != self._state

    def on_seeding(self, seed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._state = None
        return seed(*args, **kwargs)


@contextmanager
def collecting() -> Iterator[list[Watched]]:
    """Yields a list of the generators that are unpickled meanwhile."""
    _collections.append([])
    try:
        yield _collections[-1]
    finally:
        _collections.pop()


@functools.cache
def _with_attributes(kind: Any) -> type:
    return type(kind.__name__, (kind,), {"__module__": kind.__module__})


def watch(number: int, generator: Any) -> Any:
    """Watch a generator's draws. A task's pickle calls this."""
    is_numpys = type(generator).__module__ == "numpy.random.mtrand"
    if is_numpys and (state := generator.get_state(legacy=False))["bit_generator"] == "MT19937":
        generator = _with_attributes(generator.__class__)()
        generator.set_state(state)
    watched = Watched(number, generator)
    for name in _SEEDING if hasattr(generator, "__dict__") else ():
        if hasattr(generator, name):
            setattr(generator, name, functools.partial(watched.on_seeding, getattr(generator, name)))
    if _collections:
        _collections[-1].append(watched)
    return generator


def module_generator(module: str) -> Any:
    """The one behind the functions of `random` or `numpy.random`, which each process seeds by itself."""
    return importlib.import_module(module).random.__self__
