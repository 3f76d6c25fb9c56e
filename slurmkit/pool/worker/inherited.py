"""What multiprocessing gives a child, so that its managers, shared memory, queues and locks work in a local pool."""

from __future__ import annotations

import functools
import os
import pickle
import sys
import threading
from collections.abc import Callable
from typing import Any

from slurmkit.pool.wire.messages import Parent

_TRACKER = "multiprocessing.resource_tracker"
_inherited: dict[int, Any] = {}
_connections = threading.local()


class _AfterImport:
    """A finder that has `action` called with one module, as soon as that has been imported."""

    def __init__(self, name: str, action: Callable[[Any], None]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: Any = None, target: object = None) -> Any:
        if name != self._name:
            return None
        from importlib.machinery import PathFinder

        spec: Any = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), self._action(module))
        return spec


def _when_imported(name: str, action: Callable[[Any], None]) -> None:
    """Call `action` once the module is imported.

    Importing multiprocessing in advance would add a tenth to a worker's start.
    """
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, action))


def adopt_parent(parent: Parent | None) -> None:
    if parent:
        _when_imported("multiprocessing.process", lambda it: setattr(it.current_process(), "authkey", parent.authkey))
        for descriptor in parent.descriptors:
            os.set_inheritable(descriptor, False)
    if parent and parent.resource_tracker:
        _when_imported(_TRACKER, lambda it: setattr(it._resource_tracker, "_fd", parent.resource_tracker))
    else:
        _when_imported(_TRACKER, _track_only_what_is_created)


def _track_only_what_is_created(tracker: Any) -> None:
    """A tracker of this process's own would delete, as it ends, all the shared memory that a task has opened."""
    register, unregister, tracked = tracker.register, tracker.unregister, set()

    def register_if_created(name: str, rtype: str) -> None:
        if rtype != "shared_memory" or sys._getframe(1).f_locals.get("create", True):
            tracked.add(name)
            register(name, rtype)

    tracker.register = register_if_created
    tracker.unregister = lambda name, rtype: unregister(name, rtype) if name in tracked else None


# The pickles of tasks use the rest.


def inherited(number: int, pickled: bytes) -> Any:
    """Load an inherited object. Each is loaded once, since it owns its descriptors."""
    if number not in _inherited:
        _inherited[number] = pickle.loads(pickled)
    return _inherited[number]


class Descriptor:
    """One that this process was started with."""

    def __init__(self, number: int) -> None:
        self._number = number

    def detach(self) -> int:
        return self._number


class DriversSemaphore:
    """Stands for a semaphore of multiprocessing's fork context, which has no name by which to open it."""

    def __init__(self, address: str, number: int, maxvalue: int) -> None:
        self._address, self._number, self.maxvalue = address, number, maxvalue

    def _ask(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """Call a method in the driver.

        Each thread has its own connection, and its own thread in the driver, which is then the lock's owner.
        """
        from multiprocessing import connection, current_process

        key = f"{os.getpid()}{self._address}"
        if key not in vars(_connections):
            vars(_connections)[key] = connection.Client(self._address, authkey=current_process().authkey)
        driver = vars(_connections)[key]
        driver.send((self._number, method, args, kwargs))
        value, error = driver.recv()
        if error:
            raise error
        return value

    def __getattr__(self, method: str) -> Any:
        if method.startswith("__"):
            raise AttributeError(method)
        return functools.partial(self._ask, method)

    def __enter__(self) -> Any:
        return self._ask("acquire")

    def __exit__(self, *_: object) -> None:
        self._ask("release")


def make_lock(kind: type, semaphore: DriversSemaphore) -> Any:
    lock: Any = object.__new__(kind)
    lock._semlock, lock.acquire, lock.release = semaphore, semaphore.acquire, semaphore.release
    return lock
