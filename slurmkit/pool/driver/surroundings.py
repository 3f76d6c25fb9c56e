"""The driver's folder, variables, `sys.path`, settings and reloaded modules, as each task is to see them."""

from __future__ import annotations

import itertools
import operator
import os
import sys
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

from slurmkit.host.environment import folder_reader, raw_environment, working_folder
from slurmkit.pool.driver.code import is_own
from slurmkit.pool.wire.messages import Surroundings
from slurmkit.pool.wire.settings import SettingsReader

LIBRARY_SECONDS = 0.005  # between two looks at the installed modules, of which there can be thousands


class Reloads:
    """Counts the reloads of modules. Each one gives its module a new `__spec__`."""

    def __init__(self) -> None:
        self.counts: dict[str, int] = {}
        self._specs: dict[str, Any] = {}
        self._own: list[str] = []
        self._libraries: dict[str, dict[str, Any]] = {}  # the variables of each
        self._library_specs: list[Any] = []
        self._modules = 0
        self._next_look = 0.0

    def look(self) -> None:
        for name in self._own:
            spec = getattr(sys.modules.get(name), "__spec__", None)
            if spec is not self._specs[name] and spec:
                self._count(name, spec)
        if (now := time.monotonic()) >= self._next_look:
            self._next_look = now + LIBRARY_SECONDS
            specs = list(map(dict.get, self._libraries.values(), itertools.repeat("__spec__")))
            for name, spec in itertools.compress(
                zip(self._libraries, specs), map(operator.is_not, specs, self._library_specs)
            ):
                self._count(name, spec)
            self._library_specs = specs
        if len(sys.modules) != self._modules:
            self._add_modules()

    def _count(self, name: str, spec: Any) -> None:
        self._specs[name] = spec
        earlier = {other: count for other, count in self.counts.items() if other != name}
        self.counts = {**earlier, name: self.counts.get(name, 0) + 1}

    def _add_modules(self) -> None:
        modules = sys.modules.copy()
        self._modules = len(modules)
        for name in modules.keys() - self._specs.keys() - {"__main__"}:
            module = modules[name]
            spec = self._specs[name] = vars(module).get("__spec__") if type(module) is ModuleType else None
            if spec and is_own(module):
                self._own.append(name)
            elif spec:
                self._libraries[name] = vars(module)
                self._library_specs.append(spec)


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
            current = Surroundings(working_folder(), variables, path, argv, now[4], self._settings.to_send(now[5]))
            if current != self._current:
                self._current = current
        return self._current
