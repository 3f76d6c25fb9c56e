"""multiprocessing's queues, locks and shared values, which a process can be given only as it starts."""

from __future__ import annotations

import ctypes
import io
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
from contextlib import suppress
from multiprocessing import connection, context, reduction
from typing import Any

from slurmkit.pool.signals import WARNING_SIGNALS
from slurmkit.pool.wire.channel import start_thread
from slurmkit.pool.wire.messages import Parent
from slurmkit.pool.wire.pickler import Call
from slurmkit.pool.worker.inherited import Descriptor, DriversSemaphore, inherited, make_lock

_INHERITED = {f"multiprocessing.{name}" for name in ("connection", "queues", "sharedctypes", "synchronize")}
_ONLY_LOCAL = "works only on one machine. Use where='local', or have the task return what it has to tell"


def _is_inherited(value: object) -> bool:
    is_raw_value = isinstance(value, ctypes.c_int.__mro__[-2]) and hasattr(value, "_wrapper")
    return is_raw_value or any(kind.__module__ in _INHERITED for kind in type(value).__mro__)


def may_be_shared(kind: type) -> bool:
    """Whether `Inheritance.reduce` may have to do with its instances."""
    return any(base.__module__.startswith(("multiprocessing.", "_ctypes")) for base in kind.__mro__)


def _resource_tracker() -> int | None:
    """Return the tracker's descriptor.

    It keeps this signal mask, and so outlasts a warning that Slurm sends to every process.
    """
    from multiprocessing import resource_tracker

    mask = signal.pthread_sigmask(signal.SIG_BLOCK, WARNING_SIGNALS)
    try:
        return resource_tracker.getfd()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class _SemaphoreServer:
    """Uses the semaphores of multiprocessing's fork context on behalf of workers, which cannot open them."""

    def __init__(self) -> None:
        self.address = f"\0slurmkit-{os.urandom(8).hex()}"
        self.semaphores: list[Any] = []
        self._listener = connection.Listener(
            self.address, backlog=128, authkey=multiprocessing.current_process().authkey
        )
        self._is_closed = threading.Event()
        start_thread("locks", self._accept, lambda error: None)

    def _accept(self) -> None:
        with self._listener:
            while not self._is_closed.is_set():
                with suppress(OSError, EOFError, multiprocessing.AuthenticationError):
                    worker = self._listener.accept()
                    start_thread("lock", lambda worker=worker: self._serve(worker), lambda error: None)  # type: ignore[misc]

    def _serve(self, worker: Any) -> None:
        with worker:
            while True:
                number, method, args, kwargs = worker.recv()
                answer: tuple[Any, Exception | None]
                try:
                    answer = getattr(self.semaphores[number], method)(*args, **kwargs), None
                except Exception as error:
                    answer = None, error
                try:
                    worker.send(answer)
                except OSError:
                    if method == "acquire" and answer[0]:  # it died while it waited
                        self.semaphores[number].release()
                    raise

    def close(self) -> None:
        self._is_closed.set()
        with suppress(OSError), socket.socket(socket.AF_UNIX) as waker:
            waker.connect(self.address)


class _ChildPickler(reduction.ForkingPickler):
    inheritance: Inheritance
    top: object

    def reducer_override(self, value: Any) -> Any:
        if value is not self.top and _is_inherited(value):
            return self.inheritance.reduce(value)
        if getattr(getattr(value, "_semlock", None), "name", "") is None:
            return make_lock, (type(value), self.inheritance.serve(value._semlock))
        return NotImplemented


class Inheritance:
    """It takes such objects until `finish`. To multiprocessing, it is the process that is being started."""

    DupFd = Descriptor

    def __init__(self, is_local: bool) -> None:
        self._is_local, self._is_open = is_local, True
        self._objects: dict[int, tuple[object, bytes]] = {}  # by their ids
        self._descriptors: list[int] = []
        self._server: _SemaphoreServer | None = None

    def duplicate_for_child(self, descriptor: int) -> int:
        self._descriptors.append(os.dup(descriptor))
        return self._descriptors[-1]

    def serve(self, semaphore: Any) -> Any:
        self._server = self._server or _SemaphoreServer()
        self._server.semaphores.append(semaphore)
        return Call(DriversSemaphore, self._server.address, len(self._server.semaphores) - 1, semaphore.maxvalue)

    def reduce(self, value: Any) -> Any:
        """Reduce one of multiprocessing's objects, as a pickler's `reducer_override` does."""
        name = f"a multiprocessing {type(value).__name__}"
        if not _is_inherited(value):
            address = getattr(vars(value).get("_token"), "address", None) if hasattr(value, "__dict__") else None
            is_shared = isinstance(address, (str, bytes)) or type(value).__module__ == "multiprocessing.shared_memory"
            if is_shared and not self._is_local:
                raise pickle.PicklingError(f"{name} {_ONLY_LOCAL}")
            return NotImplemented
        if not self._is_local:
            raise pickle.PicklingError(f"{name} {_ONLY_LOCAL}")
        if id(value) not in self._objects:
            if not self._is_open and isinstance(value, connection.Connection):
                return connection.reduce_connection(value)  # type: ignore[attr-defined]
            if not self._is_open:
                raise pickle.PicklingError(
                    f"{name} can reach a worker only as it starts. Give it in initargs, or use a Manager's"
                )
            self._objects[id(value)] = value, self._pickle_for_child(value)
        return inherited, (id(value), self._objects[id(value)][1])

    def _pickle_for_child(self, value: object) -> bytes:
        pickler, before = _ChildPickler(file := io.BytesIO()), context.get_spawning_popen()
        pickler.inheritance, pickler.top = self, value
        context.set_spawning_popen(self)  # type: ignore[arg-type]
        try:
            pickler.dump(value)
        finally:
            context.set_spawning_popen(before)
        return file.getvalue()

    def finish(self) -> Parent | None:
        """What workers are to start with."""
        self._is_open = False
        if not self._is_local:
            return None
        authkey = bytes(multiprocessing.current_process().authkey)
        # The tracker is a process, so it is started only for a program that may need it.
        tracker = _resource_tracker() if "multiprocessing.shared_memory" in sys.modules else None
        return Parent(authkey, tracker, [*self._descriptors, *([tracker] if tracker else [])])

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())
        self._objects.clear()
        if self._server:
            self._server.close()
