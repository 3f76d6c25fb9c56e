"""The driver's folder, variables, `sys.path`, settings and reloaded modules, as each task is to see them."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from slurmkit.host.environment import folder_reader, raw_environment, working_folder
from slurmkit.pool.driver.code import is_own
from slurmkit.pool.wire.messages import Surroundings
from slurmkit.pool.wire.settings import SettingsReader


class _ReloadFinder:
    """It finds nothing, but is asked first. Only `importlib.reload` gives a finder a `target`."""

    def __init__(self) -> None:
        self.reloaded: list[str] = []

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if target is not None:
            self.reloaded.append(name)


@functools.cache
def _reload_finder() -> _ReloadFinder:
    """Install one finder for good, since taking it out of `sys.meta_path` could upset another thread's import."""
    sys.meta_path.insert(0, finder := _ReloadFinder())
    return finder


class Reloads:
    """Counts the reloads of modules. Importing one of the user's own afresh counts too."""

    def __init__(self) -> None:
        self.counts: dict[str, int] = {}  # the latest last; a new object at each change
        self._reloaded = _reload_finder().reloaded
        self._counted = len(self._reloaded)
        self._own: dict[str, object] = {}
        self._names: set[str] = set()
        self._modules = 0

    def look(self) -> None:
        while self._counted < len(self._reloaded):
            self._count(self._reloaded[self._counted])
            self._counted += 1
        for name, module in self._own.items():
            if (current := sys.modules.get(name, module)) is not module:
                self._own[name] = current
                self._count(name)
        if len(sys.modules) != self._modules:
            modules = sys.modules.copy()
            self._own.update((name, modules[name]) for name in modules.keys() - self._names if is_own(modules[name]))
            self._names.update(modules)
            self._modules = len(modules)

    def _count(self, name: str) -> None:
        earlier = {other: count for other, count in self.counts.items() if other != name}
        self.counts = {**earlier, name: self.counts.get(name, 0) + 1}


class DriverSurroundings:
    """`workers_own` names the variables that the pool sets for each worker, whatever the driver's are."""

    def __init__(self, workers_own: Callable[[], set[str]]) -> None:
        self._workers_own = workers_own
        self._first = dict(os.environ)
        self._reloads, self._read_folder, self._settings = Reloads(), folder_reader(), SettingsReader()
        self._seen: tuple[Any, ...] = ()
        self._current = Surroundings(None, {}, [], [], {}, {})

    def read(self) -> Surroundings:
        """The same object for as long as nothing changes."""
        self._reloads.look()
        now = self._read_folder(), raw_environment(), sys.path, sys.argv, self._reloads.counts, self._settings.read()
        if now != self._seen:
            self._seen = now[0], dict(now[1]), list(sys.path), list(sys.argv), *now[4:]
            environ = dict(os.environ)
            names = {name for name, _ in environ.items() ^ self._first.items()}
            variables = {name: environ.get(name) for name in names and names - self._workers_own()}
            path, argv = [str(entry) for entry in sys.path], [str(word) for word in sys.argv]
            reloads, settings = now[4], self._settings.to_send(now[5])
            if (current := Surroundings(working_folder(), variables, path, argv, reloads, settings)) != self._current:
                self._current = current
        return self._current
