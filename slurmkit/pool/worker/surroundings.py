"""A worker's folder, variables, `sys.path` and `sys.argv`: the driver's for each task, whatever the last one did.

A setting is kept as a global is: what a task or an initializer makes of it lasts until the driver changes it.
"""

from __future__ import annotations

import importlib
import os
import sys
from contextlib import suppress
from typing import Any

from slurmkit.host.environment import assign, raw_environment, working_folder
from slurmkit.pool.wire.messages import Surroundings
from slurmkit.pool.wire.settings import SETTINGS, read_setting, write_setting


class WorkerSurroundings:
    def __init__(self) -> None:
        self._given: Surroundings | None = None
        self._own_variables = dict(os.environ)  # with what an initializer or an import has set
        self._own_folders: dict[str | None, str | None] = {}  # where an initializer went, by the driver's folder
        self._own_path: list[str] = []
        self._reloads: dict[str, int] = {}
        self._variables: dict[str, str] = {}
        self._drivers_settings: dict[str, Any] = {}
        self._settings: dict[str, Any] = {}  # the same, with what an initializer has made of them
        self._modules = 0
        self._expected: tuple[Any, Any, Any, Any] = (None, None, None, None)

    @property
    def is_entered(self) -> bool:
        return self._given is not None

    def enter(self, given: Surroundings) -> None:
        """Raises OSError if the folder is not there."""
        if given != self._given:
            self._given = None
            self._apply(given)
            self._follow_reloads(given.reloads)
            self._follow_settings(given.settings)
            self._given = given

    def enter_folder_again(self) -> None:
        """Enter the working directory before a batch.

        The driver may have moved or deleted it, and made another of its name.
        """
        try:
            if self._given and (folder := self._own_folders.get(self._given.folder, self._given.folder)):
                os.chdir(folder)
        except OSError:
            self._given = None  # the next task is told, if that is still its folder

    def _apply(self, given: Surroundings) -> None:
        if folder := self._own_folders.get(given.folder, given.folder):
            os.chdir(folder)
        wanted = {**dict.fromkeys(os.environ), **self._own_variables, **given.variables}
        assign({name: value for name, value in wanted.items() if os.environ.get(name) != value})
        sys.path[:] = [*(entry for entry in self._own_path if entry not in given.path), *given.path]
        sys.argv = list(given.argv)
        self._remember()

    def _remember(self) -> None:
        self._variables = dict(os.environ)
        self._expected = working_folder(), dict(raw_environment()), list(sys.path), list(sys.argv)
        self._modules = len(sys.modules)

    def _follow_reloads(self, reloads: dict[str, int]) -> None:
        for name, count in reloads.items():
            if count > self._reloads.get(name, 0):
                self._reloads[name] = count
                if name in sys.modules:
                    importlib.invalidate_caches()
                    importlib.reload(sys.modules[name])
                    self.set_settings_again()

    def _follow_settings(self, settings: dict[str, Any]) -> None:
        for name in self._drivers_settings.keys() - settings.keys():  # for a task from before the driver's change
            write_setting(name, SETTINGS[name].default)
            del self._drivers_settings[name], self._settings[name]
        for name, value in settings.items():
            if name not in self._drivers_settings or value != self._drivers_settings[name]:
                write_setting(name, value)
                self._drivers_settings[name] = self._settings[name] = value

    def set_settings_again(self) -> None:
        """Apply the settings after an import. The driver has made it too, and may have changed since what it set."""
        for name, value in self._settings.items():
            write_setting(name, value)

    def keep_settings(self) -> None:
        """Keep the settings that an initializer has made."""
        self._settings = {name: read_setting(name) for name in self._settings}

    def _has_changed(self) -> bool:
        return (working_folder(), raw_environment(), sys.path, sys.argv) != self._expected

    def keep_changes(self) -> None:
        """Keep the changes of an initializer or an import, which are meant for every task."""
        if self._given and self._has_changed():
            self._own_folders[self._given.folder] = working_folder()
            for name in self._variables.keys() - os.environ.keys():
                self._own_variables.pop(name, None)
            self._own_variables.update(os.environ.items() - self._variables.items())
            self._own_path = [entry for entry in sys.path if entry not in self._given.path]
            self._remember()

    def restore(self) -> bool:
        """Undo a task's changes. Returns whether there were any."""
        if not self._given or not self._has_changed():
            return False
        given, self._given = self._given, None
        if len(sys.modules) != self._modules:  # a package that it imported may need its own entries later
            self._own_path += [entry for entry in sys.path[len(self._expected[2]) :] if "-packages" in str(entry)]
        with suppress(OSError):  # the next task is told
            self.enter(given)
        return True
