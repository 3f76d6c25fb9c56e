"""Noticing that what some tasks use has changed while their iterator was still being read."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Hashable

from slurmkit.pool.driver.entries import UnpicklableGlobalError
from slurmkit.pool.driver.script import Snapshot
from slurmkit.pool.driver.submission import Submitter
from slurmkit.pool.worker.digests import digest_of

FREE_SECONDS = 0.005  # of looking, before it is rationed
LOOKING_SHARE = 0.05  # of the time, after that
SURE_LOOKS = 2  # however long they take. The first item often has the value that there was before.

_Marks = dict[tuple[int, str], object]  # of each thing's state, by its namespace's token and its description

logger = logging.getLogger("slurmkit")


def _marks_of(script: Snapshot) -> _Marks:
    changes = script.changes.items()
    return {(token, f"the global {name!r}" if name else "a class"): tick for (token, name), tick in changes}


class ChangeWatch:
    """Warns once for each pool and `warning`, which is given what has changed.

    It watches the surroundings, all that `reach` leads to, and the objects that the tasks have `in_common`.
    """

    def __init__(self, submitter: Submitter, reach: frozenset[Hashable], in_common: object, warning: str) -> None:
        self._submitter, self._reach, self._in_common, self._warning = submitter, reach, in_common, warning
        self._looks, self._seconds = 0, 0.0
        self.due = 0.0  # the `time.perf_counter()` from which another look is affordable
        self._first = self._read()

    def extend(self, reach: frozenset[Hashable], script: Snapshot) -> None:
        """Watch what the tasks' arguments lead to as well. `script` is the snapshot that they were given."""
        self._reach |= reach
        self._first = _marks_of(script) | self._first

    def _read(self) -> _Marks:
        with self._submitter.lock:
            surroundings = self._submitter.surroundings.read()
            marks: _Marks = {
                (0, "the working directory, a variable or a setting"): surroundings,
                (0, "an object that the tasks share"): digest_of(self._in_common),
            }
            try:
                return marks | _marks_of(self._submitter.watcher.snapshot(self._reach, surroundings, set()))
            except UnpicklableGlobalError:  # that is an error for the next task that uses it
                return marks

    def look(self) -> None:
        if self._warning in self._submitter.warned:
            self.due = math.inf
            return
        began = time.perf_counter()
        if changed := [key[1] for key, mark in self._read().items() if mark != self._first.get(key, 0)]:
            self._submitter.warned.add(self._warning)
            logger.warning(self._warning, changed[0])
        seconds = time.perf_counter() - began
        self._looks, self._seconds = self._looks + 1, self._seconds + seconds
        if self._looks >= SURE_LOOKS and self._seconds > FREE_SECONDS:
            self.due = began + seconds / LOOKING_SHARE
