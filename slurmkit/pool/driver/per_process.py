"""What a task's code may ask for that no worker can have as the driver does: addresses, hashes and hidden state."""

from __future__ import annotations

import functools
import gc
import io
import itertools
import logging
import os
import pickle
import subprocess
import sys
from contextlib import suppress
from types import ModuleType
from typing import Any

from slurmkit.pool.driver.code import Names, is_own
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


def _file_emptied_by(value: Any) -> str | None:
    """Name the file, if this is a file object that was opened for writing, and has been closed since."""
    with suppress(AttributeError, ValueError):  # it wraps something other than a file, or has been detached
        if type(value) in (io.TextIOWrapper, io.BufferedWriter) and value.closed and "w" in value.mode:
            return value.name if isinstance(value.name, str) and os.path.isfile(value.name) else None
    return None


class Doubts:
    """Warns once of each way in which the tasks' answers may differ from those of plain calls."""

    def __init__(self) -> None:
        self._minds_hashes = self._minds_seeds = True
        self.told: set[LibraryChange] = set()
        self._modules: set[ModuleType] = set()  # whose files have been looked at

    def look(self, found: Reach, driver_has_seeded: bool) -> None:
        names, modules = found.sure_names, {module.__name__ for module in found.modules}
        self._look_at_libraries(found)
        self._look_at_files(found)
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

    def _look_at_files(self, found: Reach) -> None:
        """Warn of a closed file that a worker may empty by importing a module. It refuses to empty an open one."""
        modules = [each.value for each in found.namespaces if is_own(each.value)]
        while modules:
            if (module := modules.pop()) not in self._modules:
                self._modules.add(module)
                modules += filter(is_own, values := list(vars(module).values()))
                for path in filter(None, map(_file_emptied_by, values)):
                    logger.warning(
                        f"the module {module.__name__} has opened {path!r} with mode 'w'. If it does so when it is "
                        "imported, each worker empties that file again. Open it in a function, or with mode 'a'"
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
