"""Telling the user why tasks run again, in one line for each cause, and where the journal is unsure."""

from __future__ import annotations

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from slurmkit.escaping import printable

MOST_NAMES = 12
CHANGED, FILES, IGNORED, DAMAGED, UNLOADABLE, RENAMED = range(6)

logger = logging.getLogger("slurmkit")


class Cause(NamedTuple):
    kind: int
    function: str
    names: tuple[str, ...] = ()


def _listed(names: Iterable[str]) -> str:
    *first, last = all_names = sorted(names)
    if len(all_names) > MOST_NAMES:
        first, last = all_names[:MOST_NAMES], f"{len(all_names) - MOST_NAMES} more"
    return f"{', '.join(first)} and {last}" if first else last


def _line(cause: Cause, count: int, names: list[str]) -> str:
    if cause.kind == IGNORED:
        return f"results of {cause.function} reused despite a change to {_listed(names)}: {count}"
    if cause.kind == RENAMED:
        return (
            f"{cause.function} is new to the journal, which has results of {names[0]} for {count} of its calls. "
            "If you have renamed or moved that function, undo this to reuse them"
        )
    again = f"{count} tasks of {cause.function} run again" if count > 1 else f"1 task of {cause.function} runs again"
    if cause.kind == DAMAGED:
        return f"{again}, as the journal is damaged there"
    if cause.kind == UNLOADABLE:
        return f"{again}, as the stored result cannot be loaded: {names[0]}"
    is_few = cause.kind == CHANGED or len(names) <= MOST_NAMES
    option = f"ignore_changes={names!r}" if is_few else "their folder in ignore_changes"
    return f"{again}, as {_listed(names)} changed. To keep the old results instead, stop now and give {option}"


class Reruns:
    """It counts until it is asked to tell. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._counts: Counter[Cause] = Counter()
        self._names: dict[Cause, set[str]] = {}
        self._new: dict[str, tuple[int, Callable[[], int]]] = {}
        self._told_of_new: set[str] = set()
        self._warned: set[str] = set()
        self.noted = 0

    def warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            logger.warning(printable(message))

    def note(self, cause: Cause, names: Iterable[str]) -> None:
        """Count a task. `names` are further ones for its cause's line."""
        with self._lock:
            self.noted += 1
            self._counts[cause] += 1
            self._names.setdefault(cause, set(cause.names)).update(names)

    def note_new(self, function: str, unused: Callable[[], int]) -> None:
        """Note a call that has no result. `unused` counts the results of its version that no call has asked for."""
        with self._lock:
            self.noted += 1
            self._new[function] = self._new.get(function, (0,))[0] + 1, unused

    def tell(self) -> None:
        with self._lock:
            counts, names, new = self._counts, self._names, self._new
            self._counts, self._names, self._new = Counter(), {}, {}
        for cause, count in counts.items():
            logger.warning(printable(_line(cause, count, sorted(names[cause]))))
        for function, (count, unused) in new.items():
            if function not in self._told_of_new and (left := unused()):
                self._told_of_new.add(function)
                logger.warning(
                    f"the arguments of {printable(function)} changed (tasks that run: {count}, stored results that are "
                    f"unused so far: {left}). If you meant no change, look among them for a time, an unseeded random "
                    "number, or a list in the order of as_completed"
                )
