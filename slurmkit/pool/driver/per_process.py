"""What a task's code may ask for that no worker can have as the driver does: addresses, hashes and hidden state."""

from __future__ import annotations

import functools
import gc
import itertools
import logging
import os
import pickle
import subprocess
import sys
from typing import Any

from slurmkit.pool.driver.code import Names
from slurmkit.pool.driver.library_writes import LibraryChange, UnsentCall
from slurmkit.pool.driver.reach import Reach
from slurmkit.pool.wire.hashes import PROBE
from slurmkit.pool.wire.views import arrays_within

_ADDRESSES = range(1 << 24, 1 << 48, 8)
_OWN_GENERATORS = frozenset({"seed", "manual_seed", "default_rng", "Random", "RandomState"})

logger = logging.getLogger("slurmkit")


def _may_be_an_address(key: object) -> bool:
    return type(key) is int and key in _ADDRESSES


def refuse_stored_ids(value: object, names: Names) -> None:
    """Raise PicklingError if the value holds `id()`s that code with these names may look up or compare."""
    seen: dict[int, Any] = {}
    list(arrays_within(value, seen))
    first_keys = (
        key
        for table in seen.values()
        if isinstance(table, (dict, set, frozenset, list))
        for key in itertools.islice(table, 1)
    )
    parts = (part for key in first_keys for part in (key if type(key) is tuple else [key]))
    held = gc.get_referents(*seen.values()) if names.compares_ids else []
    if keys := set(filter(_may_be_an_address, itertools.chain(parts, held))):
        tracked = gc.get_objects()
        if not keys.isdisjoint(map(id, itertools.chain(seen.values(), tracked, gc.get_referents(*tracked)))):
            raise pickle.PicklingError(
                "it calls id(), and has stored the ids of the driver's objects, whose copies have others. "
                "Use the objects themselves as keys, or their positions in a list"
            )


@functools.cache
def _hashes_as_we_do(seed: str | None) -> bool:
    """Whether a Python that starts with this PYTHONHASHSEED hashes text as this one does."""
    command = [sys.executable, "-S", "-c", f"print(hash({PROBE!r}))"]
    return seed is not None and subprocess.run(command, capture_output=True, check=False).stdout.split() == [
        b"%d" % hash(PROBE)
    ]


class Doubts:
    """Warns once of each way in which the tasks' answers may differ from those of plain calls."""

    def __init__(self) -> None:
        self._minds_hashes = self._minds_seeds = True
        self.told: set[LibraryChange] = set()
        self._unsent_globals: set[str] = set()

    def look(self, found: Reach, driver_has_seeded: bool) -> None:
        names, modules = found.sure_names, {module.__name__ for module in found.modules}
        self._look_at_libraries(found)
        self._look_at_unsent_globals(found)
        if self._minds_hashes and names.calls_hash:
            self._minds_hashes = False
            if not _hashes_as_we_do(os.environ.get("PYTHONHASHSEED")):
                logger.warning(
                    "a task calls hash(), which gives text another value in the workers than in the driver. "
                    "If the two must agree, start Python with PYTHONHASHSEED=0, or use zlib.crc32"
                )
        self._minds_seeds &= _OWN_GENERATORS.isdisjoint(names.every)
        if self._minds_seeds and driver_has_seeded and not modules.isdisjoint(("random", "numpy.random")):
            self._minds_seeds = False
            logger.warning(
                "the driver's random.seed() does not reach the workers, so tasks draw other numbers in each run. "
                "To repeat a run, pass each task a seed or a generator, as in pool.map(simulate, rng.spawn(100))"
            )

    def _look_at_unsent_globals(self, found: Reach) -> None:
        """Warn of a global in the user's module that has no pickle, and may hold what the driver has put there."""
        for entry in found.entries:
            if entry.unsent_state and entry not in found.guesses and not entry.namespace.is_a_librarys:
                name = ".".join(filter(None, (entry.namespace.value.__name__, entry.name)))
                if name not in self._unsent_globals:
                    self._unsent_globals.add(name)
                    logger.warning(
                        f"{name} has a {entry.unsent_state} that cannot be pickled, so each worker uses the one that "
                        "its own import makes. If the driver has changed it, make that change in the pool's "
                        "initializer too"
                    )

    def _look_at_libraries(self, found: Reach) -> None:
        """Warn of state that cannot travel, in a library that the tasks use and do not set up themselves."""
        for state in [state for state in found.unsent if state not in self.told]:
            package = state.module.partition(".")[0]
            is_set_by_tasks = state.name in found.names.every and state.name not in ("set", "update")
            packages = (package, *state.packages) if isinstance(state, UnsentCall) else (package,)
            if not is_set_by_tasks and not found.packages().isdisjoint(packages):
                self.told.add(state)
                name = ".".join((state.module, *state.path, state.name))
                change = f"call of {name}()" if isinstance(state, UnsentCall) else f"change to {name}"
                logger.warning(
                    f"the driver's {change} does not reach the workers, which import their libraries afresh. "
                    "If the tasks depend on it, make it in the task, or in the pool's initializer too"
                )
