"""The driver's folder, variables, `sys.path`, settings and reloaded modules, as each task is to see them."""

from __future__ import annotations

import functools
import os
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

from slurmkit.host.environment import folder_reader, raw_environment, working_folder
from slurmkit.pool.wire.messages import Surroundings
from slurmkit.pool.wire.settings import SettingsReader


class ReloadWatcher:
    """A finder that finds nothing. Only `importlib.reload` gives a finder a `target`."""

    def __init__(self) -> None:
        self.reloaded: list[str] = []

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if target is not None:
            self.reloaded.append(name)


@functools.cache
def _reloaded() -> list[str]:
    """The list to which each reload adds its module. Removing the finder could upset another thread's import."""
    sys.meta_path.insert(0, watcher := ReloadWatcher())
    return watcher.reloaded


class DriverSurroundings:
    """`workers_own` names the variables that the pool sets for each worker, whatever the driver's are."""

    def __init__(self, workers_own: Callable[[], set[str]]) -> None:
        self._workers_own = workers_own
        self._first = dict(os.environ)
        self._read_folder, self._settings = folder_reader(), SettingsReader()
        self._reloaded = _reloaded()
        self._earlier_reloads = len(self._reloaded)
        self._seen: tuple[Any, ...] = ()
        self._current = Surroundings(None, {}, [], [], {}, {})

    def read(self) -> Surroundings:
        """The same object for as long as nothing changes."""
        now = self._read_folder(), raw_environment(), sys.path, sys.argv, len(self._reloaded), self._settings.read()
        if now != self._seen:
            self._seen = now[0], dict(now[1]), list(sys.path), list(sys.argv), *now[4:]
            environ = dict(os.environ)
            names = {name for name, _ in environ.items() ^ self._first.items()}
            variables = {name: environ.get(name) for name in names and names - self._workers_own()}
            path, argv = [str(entry) for entry in sys.path], [str(word) for word in sys.argv]
            latest_first = Counter(reversed(self._reloaded[self._earlier_reloads :]))
            reloads, settings = dict(reversed(latest_first.items())), self._settings.to_send(now[5])
            if (current := Surroundings(working_folder(), variables, path, argv, reloads, settings)) != self._current:
                self._current = current
        return self._current
