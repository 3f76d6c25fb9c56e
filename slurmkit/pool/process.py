"""A worker's process as its parent sees it: started on demand, listened to, and replaced when it dies."""

from __future__ import annotations

import mmap
import os
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from slurmkit.escaping import printable
from slurmkit.pool.messages import BatchRequest, Death, FailedStart, Reply
from slurmkit.pool.spawn import Spawn

OUTPUT_DELAY_SECONDS = 0.25  # how long printed lines wait for company, or for the result
OUTPUT_BYTES = 1 << 20
EXIT_SECONDS = 5.0
DESCRIPTORS = 6  # that a parent holds for each worker
_STARTING = threading.Lock()  # loky makes a child's descriptors inheritable while it starts


def allow_descriptors(count: int) -> None:
    """Raise the limit on open files, whose usual 1024 is too few for a large node's workers, if `count` needs it."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < 2 * count:
            with suppress(OSError, ValueError):
                resource.setrlimit(
                    resource.RLIMIT_NOFILE, (min(soft + count, hard) if hard > 0 else soft + count, hard)
                )


def describe_exit(status: int | None) -> str:
    """`status` is negative for a signal, as in subprocess, and None for a process that would not end."""
    if status is None:
        return "stopped answering"
    if status >= 0:
        return f"exited with status {status}"
    try:
        name = signal.Signals(-status).name
    except ValueError:
        name = f"signal {-status}"
    return f"was killed by {name}" + (", as happens when out of memory" if name == "SIGKILL" else "")


class OutputBuffer:
    """One of a worker's output streams, cut at line ends."""

    def __init__(self) -> None:
        self.held = bytearray()
        self.whole_bytes = 0

    def add(self, data: bytes) -> None:
        if (end := data.rfind(b"\n")) >= 0:
            self.whole_bytes = len(self.held) + end + 1
        self.held += data

    def take(self, finished: bool) -> bytes:
        if finished and len(self.held) > self.whole_bytes:
            self.add(b"\n")
        lines = bytes(self.held[: self.whole_bytes])
        del self.held[: self.whole_bytes]
        self.whole_bytes = 0
        return lines


class WorkerProcess:
    """One thread at a time may use this, but any may call `kill`."""

    def __init__(self, environment: dict[str, str | None], spawn: Spawn) -> None:
        self._environment, self._start_process = environment, spawn
        self._process: Any = None
        self._killed = False
        self._stdout, self._stderr = OutputBuffer(), OutputBuffer()
        self._pipes: dict[Connection, OutputBuffer] = {}

    def start(self) -> FailedStart | None:
        try:
            with tempfile.TemporaryDirectory(prefix="slurmkit-") as folder:
                self._spawn(os.path.join(folder, "position"))
                self._connection.recv()
        except (EOFError, ConnectionError):
            return FailedStart(f"a worker's process {describe_exit(self._reap())} as it started")
        except Exception as error:
            return FailedStart(f"a worker's process could not be started: {printable(str(error))}")
        if self._killed:
            self.kill()
        return None

    def _spawn(self, position_file: str) -> None:
        with open(position_file, "w+b", buffering=0) as file:
            file.write(bytes(8))
            self._position = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        self._connection, theirs = Pipe()
        # Windows cannot wait on these, so there a worker writes to the driver's console by itself.
        pipes = [] if sys.platform == "win32" else [Pipe(duplex=False), Pipe(duplex=False)]
        writers = [writer for _, writer in pipes]
        with _STARTING:
            process = self._start_process(theirs, writers, position_file, self._environment)
            for end in (theirs, *writers):
                end.close()
        self._process = process
        self._pipes = {reader: lines for (reader, _), lines in zip(pipes, (self._stdout, self._stderr))}
        for reader in self._pipes:
            os.set_blocking(reader.fileno(), False)

    def exchange(self, request: BatchRequest | None) -> Reply:
        """Start a batch, or with None go on with the current one, and wait until there is something to tell."""
        if request and self._process and not self._process.is_alive():
            self._reap()  # it died while idle, which is no fault of this batch
        if request and not self._process and (failed := self.start()):
            return self._reply(failed)
        try:
            if request:
                self._position[0] = 0
                self._connection.send(request)
            return self._reply(self._listen())
        except (EOFError, OSError):
            pid, status = self._process.pid, self._reap()
            return self._reply(Death(f"process {pid} {describe_exit(status)}", self._position[0], status))
        except MemoryError:
            self._kill_group()
            self._reap()
            return self._reply(Death("its parent had no memory for the task or its result", self._position[0]))

    def _listen(self) -> Any:
        due = time.monotonic() + OUTPUT_DELAY_SECONDS
        while True:
            ready = wait([self._connection, *self._pipes], OUTPUT_DELAY_SECONDS)
            if self._connection in ready:
                outcome = self._connection.recv()
                self._read_output()
                return outcome
            self._read_output()
            # A task's forks can hold the connection open after the worker has died.
            if not self._process.is_alive() and not self._connection.poll():
                raise EOFError
            waiting = self._stdout.whole_bytes + self._stderr.whole_bytes
            if waiting > OUTPUT_BYTES or (waiting and time.monotonic() > due):
                return None

    def _read_output(self) -> None:
        """One read empties a pipe, so all that was printed before this call is taken."""
        for pipe in list(self._pipes):
            with suppress(BlockingIOError):
                if data := os.read(pipe.fileno(), OUTPUT_BYTES):
                    self._pipes[pipe].add(data)
                else:
                    del self._pipes[pipe]
                    pipe.close()

    def _reply(self, outcome: Any) -> Reply:
        finished = Reply(b"", b"", outcome).final
        return Reply(self._stdout.take(finished), self._stderr.take(finished), outcome)

    def _wait_for_exit(self) -> None:
        deadline = time.monotonic() + EXIT_SECONDS
        while self._process.is_alive() and time.monotonic() < deadline:
            self._read_output()
            time.sleep(0.005)

    def _reap(self) -> int | None:
        """Returns the exit status. Its children go too: they must not run beside the task's next attempt."""
        self._wait_for_exit()
        self._kill_group()
        self._wait_for_exit()
        status: int | None = self._process.exitcode
        self._forget()
        return status

    def _forget(self) -> None:
        self._read_output()
        for end in (self._connection, *self._pipes):
            end.close()
        self._process, self._pipes = None, {}

    def _kill_group(self) -> None:
        if process := self._process:
            with suppress(OSError):
                if sys.platform == "win32":
                    process.terminate()
                else:
                    os.killpg(process.pid, signal.SIGKILL)

    def kill(self) -> None:
        self._killed = True
        self._kill_group()

    def close(self) -> Reply:
        """Let the process end by itself, and return what it printed last."""
        if self._process:
            with suppress(OSError):
                self._connection.send(None)
            self._wait_for_exit()
            if self._process.is_alive():
                self._reap()
            else:
                self._forget()
        return Reply(self._stdout.take(finished=True), self._stderr.take(finished=True), None)
