"""Lending a task the parts of a global, or of a map's function, that are its arguments, and noticing their change."""

from __future__ import annotations

from collections.abc import Container
from contextlib import suppress
from typing import Any, Optional

from slurmkit.pool.wire.arrays import is_array, whole_of
from slurmkit.pool.wire.views import arrays_within
from slurmkit.pool.worker import script
from slurmkit.pool.worker.digests import digest_of

Key = script.Key
Place = tuple[Key, Optional[int]]  # a lender, and an index in what it has to lend or None for itself
FUNCTION: Key = (0, "")
MANY_PARTS = 16  # a lender with fewer is mostly arrays, which are mapped anew sooner than they are read

_borrowed: list[tuple[Key, Any]] = []  # by what is being loaded
_frozen: list[Any] = []


# The pickles of tasks call the functions from here to `keep_apart`.


def find(place: Place) -> Any:
    key, index = place
    return script.global_value(*key) if index is None else script.lendable[key][index]


def note(key: Key, value: Any) -> Any:
    _borrowed.append((key, value))
    return value


def borrow(place: Place) -> Any:
    return note(place[0], find(place))


def keep_apart(copy: Any, places: list[Place]) -> Any:
    """Make these arrays refuse writes, since `copy` has the same memory and would not show a write to them."""
    for array in map(find, places):
        if array.flags.writeable:
            array.flags.writeable = False
            _frozen.append(array)
    return note(places[0][0], copy)


def end() -> None:
    """End the loans, before another call or map is loaded."""
    _borrowed.clear()
    script.lendable.pop(FUNCTION, None)
    if _frozen:
        for array in sorted(_frozen, key=lambda array: array.base is not None):  # a view needs its owner writable
            with suppress(ValueError):
                array.flags.writeable = True
        _frozen.clear()


class Loans:
    """What some arguments have borrowed, as it was when they were loaded."""

    def __init__(self, borrowed: list[tuple[Key, Any]]) -> None:
        self._keys, self._values = {key for key, _ in borrowed}, [value for _, value in borrowed]
        self._covers_lenders = False
        self._digest = self._take_digest()

    def _take_digest(self) -> int | None:
        return digest_of((self._values, script.contents_of(self._keys)) if self._covers_lenders else self._values)

    def are_slow_to_load(self) -> bool:
        return sum(len(script.lendable.get(key, ())) for key in self._keys) >= MANY_PARTS

    def cover_lenders(self) -> None:
        """Watch the lenders whole. To undo only a part of what a task did to one could leave it in no valid state."""
        self._covers_lenders = True
        self._digest = self._take_digest()

    def owners(self) -> Container[int]:
        """The ids of the arrays whose memory they view."""
        return {id(whole_of(value)) for value in self._values if is_array(value)}

    def drop_if_changed(self) -> bool:
        """Have the lenders loaded anew if a task may have changed what it borrowed. Returns whether it may."""
        if self._digest is not None and self._digest == self._take_digest():
            return False
        script.drop(self._keys, has_changed=self._digest is not None)
        return True


def take(items: list[Any] | None = None) -> Loans | None:
    """Take the loans of what was loaded since the last call, or only of `items` if others were loaded on the way."""
    if not _borrowed:
        return None
    borrowed, _borrowed[:] = list(_borrowed), []
    if items is not None:
        seen: dict[int, object] = {}
        list(arrays_within(items, seen))
        borrowed = [(key, value) for key, value in borrowed if id(value) in seen]
    return Loans(borrowed) if borrowed else None
