"""A worker's process as its agent sees it: started on demand, listened to, and replaced when it dies."""

from __future__ import annotations

import os
import select
import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import IO, Any

from slurmkit.escaping import printable
from slurmkit.notation.signal_names import signal_name
from slurmkit.pool.agent.output import OutputBuffer
from slurmkit.pool.agent.spawn import Spawned, spawn_worker
from slurmkit.pool.agent.timeout import MARK_VARIABLE, TaskClock, end_programs
from slurmkit.pool.causes import OUT_OF_MEMORY, Cause, Kind
from slurmkit.pool.signals import WARNING_SIGNALS
from slurmkit.pool.wire import blocks
from slurmkit.pool.wire.messages import (
    NO_POSITION,
    Death,
    FailedStart,
    ForwardedRecord,
    KilledAtExit,
    Outcome,
    Reply,
    Results,
    Run,
    Setup,
    Share,
    TimedOut,
    WorkerBatch,
    WorkerSettings,
    is_final,
)
from slurmkit.pool.wire.payload import Pieces
from slurmkit.pool.worker.batch import RUNNING_TASK

REPLY_DELAY_SECONDS = 0.25  # how long printed lines and early results wait for company, or for the batch's end
REPLY_BYTES = 1 << 20
EXIT_SECONDS = 60.0  # for a worker's exit handlers, which may be writing to a busy file system
DEATH_SECONDS = 5.0  # for a process that has closed its socket, or has been killed
SIGNAL_SECONDS = 1.0  # Slurm signals a job's processes one after another


def describe_exit(status: int | None) -> str:
    """Say how a process ended.

    `status` is negative for a signal, as in subprocess, and None for a process that would not end.
    """
    if status is None:
        return "stopped answering"
    if status >= 0:
        return f"exited with status {status}"
    name = signal_name(-status) or f"signal {-status}"
    return f"was killed by {name}" + (", as happens when out of memory" if name == "SIGKILL" else "")


def _may_be_slurms_doing(status: int | None) -> bool:
    """Tell whether Slurm may have killed the process.

    Slurm ends a job with SIGTERM, and a step that is cancelled with SIGKILL.
    """
    return status == -signal.SIGTERM or (status == -signal.SIGKILL and "SLURM_JOB_ID" in os.environ)


def _make_first_to_be_killed(pid: int) -> None:
    """Have the kernel take this process or a child when memory runs out, and never the driver or the agent."""
    with suppress(OSError), open(f"/proc/{pid}/oom_score_adj", "wb", buffering=0) as file:
        file.write(b"1000")


def _readable(files: Iterable[Any], seconds: float) -> list[int]:
    """The descriptors of those that can be read or have closed, as soon as there is one."""
    poll = select.poll()
    for file in files:
        poll.register(file, select.POLLIN)
    return [descriptor for descriptor, _ in poll.poll(seconds * 1000)]


class WorkerProcess:
    """One thread at a time may use this, but any may use `pid` and `kill`."""

    def __init__(
        self,
        worker: int,
        environment: Callable[[Share | None], Mapping[str, str]],
        settings: WorkerSettings,
        ran_out: Callable[[], bool],
    ) -> None:
        """`ran_out` is asked whether a SIGKILL was for lack of memory."""
        self._worker, self._environment, self._settings, self._ran_out = worker, environment, settings, ran_out
        self._share: Share | None = None
        self._killed: KilledAtExit | None = None
        self._child: Spawned | None = None
        self._stdout, self._stderr = OutputBuffer(), OutputBuffer()
        self._pipes: dict[IO[bytes], OutputBuffer] = {}
        self._records: list[ForwardedRecord] = []
        self._outcomes: list[Outcome] = []
        self._kept = 0
        self._mark = ""
        self._is_set_up = self._runs_a_chunk = False
        self._tasks_left: int | None = None  # until its process is replaced
        self._clock: TaskClock | None = None
        self.is_stopped = False  # its task must not go on, or begin

    @property
    def pid(self) -> int | None:
        child = self._child
        return child.process.pid if child else None

    def start(self, inherited: Sequence[int] = ()) -> FailedStart | None:
        self._mark, self._is_set_up = os.urandom(8).hex(), False
        try:
            child = self._child = spawn_worker({**self._environment(self._share), MARK_VARIABLE: self._mark}, inherited)
        except Exception as error:
            return FailedStart(f"a worker's process could not be started: {printable(str(error))}")
        _make_first_to_be_killed(child.process.pid)
        for pipe, buffer in ((child.process.stdout, self._stdout), (child.process.stderr, self._stderr)):
            if pipe:
                os.set_blocking(pipe.fileno(), False)
                self._pipes[pipe] = buffer
        try:
            child.channel.send(self._settings)
            while not self._wait_for_message(child, REPLY_DELAY_SECONDS):
                pass
            child.channel.receive()
        except (EOFError, OSError):
            status = self._reap(child)
            if status and -status in WARNING_SIGNALS:  # it came before the worker could shield itself
                return self.start(inherited)
            return FailedStart(f"a worker's process {describe_exit(status)} as it started")
        return None

    def send(self, order: Run, setup: Setup, copies: Mapping[int, blocks.Copy | Pieces]) -> None:
        """Start a batch. `listen` then tells how it goes."""
        if self._child and self._child.process.poll() is not None:
            self._reap(self._child)  # it died while idle, which is no fault of this batch
        if order.share != self._share:  # libraries read their threads and GPUs only once
            self.retire()
            self._share = order.share
        if not self._child and (failed := self.start(setup.parent.descriptors if setup.parent else ())):
            self._outcomes.append(failed)
        elif self._child:
            if self.is_stopped:
                self.kill()
            self._child.position[0], self._kept = NO_POSITION, 0
            with suppress(OSError):  # `listen` finds out why
                self._send(self._child, order, None if self._is_set_up else setup, copies)

    def _send(
        self, child: Spawned, order: Run, setup: Setup | None, copies: Mapping[int, blocks.Copy | Pieces]
    ) -> None:
        if setup:
            self._is_set_up, self._tasks_left = True, setup.max_tasks
        self._clock = TaskClock(order.timeout_seconds) if order.timeout_seconds else None
        self._runs_a_chunk = order.is_chunk
        needed = {number: copies[number] for number in (*order.blocks, *(setup.blocks if setup else ()))}
        listed, descriptors = blocks.for_a_worker(needed)
        most_tasks = None if self._runs_a_chunk else self._tasks_left
        batch = WorkerBatch(
            order.calls,
            order.worker,
            order.patience_seconds,
            order.loggers,
            listed,
            most_tasks,
            bool(self._clock),
            setup,
        )
        child.channel.send(batch.to_tuple())
        blocks.send_descriptors(child.channel.socket, descriptors)

    def listen(self) -> Reply:
        """Wait until there is something to tell."""
        if child := self._child:
            try:
                self._gather(child)
            except (EOFError, OSError):
                self._outcomes.append(Death(self._cause_of_death(child), child.position[0]))
        elif not self._outcomes:
            self._outcomes.append(Death(Cause(Kind.RELEASED, "its task was stopped"), NO_POSITION))
        if self._tasks_left == 0 and self._has_ended_its_batch():
            return self.close()
        return self._reply()

    def _cause_of_death(self, child: Spawned) -> Cause:
        status = self._reap(child)
        if status == -signal.SIGKILL and self._ran_out():
            return OUT_OF_MEMORY
        if not self.is_stopped and _may_be_slurms_doing(status):
            # Then we are next. The retry must not come here, and the cause is for Slurm to give.
            time.sleep(SIGNAL_SECONDS)
        kind = Kind.UNRESPONSIVE if status is None else Kind.EXITED if status >= 0 else Kind.KILLED
        return Cause(kind, f"process {child.process.pid} {describe_exit(status)}")

    def _gather(self, child: Spawned) -> None:
        due, size = time.monotonic() + REPLY_DELAY_SECONDS, 0
        while True:
            if self._wait_for_message(child, REPLY_DELAY_SECONDS / 2):
                message = self._receive(child)
                if isinstance(message, ForwardedRecord):
                    size += len(message.fields["msg"]) + 500
                elif is_final(message) or self._hands_back(message):
                    return
                else:
                    size += message.size_bytes + 1
            if self._clock and self._clock.is_overdue(child.position[RUNNING_TASK], time.monotonic()):
                self._time_out(child)
                return
            waiting = size + self._stdout.ready_bytes + self._stderr.ready_bytes
            if waiting > REPLY_BYTES or (waiting and time.monotonic() > due):
                self._read_output()
                return

    def _receive(self, child: Spawned) -> Any:
        if type(message := child.channel.receive()) is tuple:
            message = Results._make(message)
        (self._records if isinstance(message, ForwardedRecord) else self._outcomes).append(message)
        if self._tasks_left and isinstance(message, Results):
            self._tasks_left -= message.final if self._runs_a_chunk else message.length
        return message

    def _time_out(self, child: Spawned) -> None:
        position = child.position[0]
        end_programs(child.process.pid, self._mark)
        self.kill()
        with suppress(EOFError, OSError):
            while _readable([child.channel.socket], 0):
                self._receive(child)
        self._reap(child)
        if not self._has_ended_its_batch():  # as it may have, at the last moment
            self._outcomes.append(TimedOut(position))

    def _has_ended_its_batch(self) -> bool:
        return bool(self._outcomes) and is_final(self._outcomes[-1])

    def _hands_back(self, results: Results) -> bool:
        """Tell whether the results hand tasks back, which other workers may be waiting for."""
        kept, self._kept = self._kept, results.kept
        return results.kept != kept

    def _wait_for_message(self, child: Spawned, seconds: float) -> bool:
        """Wait for the worker's next message.

        Takes what was printed before that message: `poll` looks at the pipes after the socket.
        """
        ready = _readable([child.channel.socket, *self._pipes], seconds)
        if ready != [child.channel.socket.fileno()]:
            self._read_output()
        if child.channel.socket.fileno() in ready:
            return True
        # A fork that C code made can hold the socket open after the worker has died.
        if child.process.poll() is not None and not _readable([child.channel.socket], 0):
            raise EOFError
        return False

    def _read_output(self) -> None:
        """Read what the worker has printed.

        One read empties a pipe, so all that was printed before this call is taken.
        """
        ready = _readable(self._pipes, 0)
        for pipe in [pipe for pipe in self._pipes if pipe.fileno() in ready]:
            with suppress(BlockingIOError):
                if data := os.read(pipe.fileno(), REPLY_BYTES):
                    self._pipes[pipe].add(data)
                else:
                    del self._pipes[pipe]
                    pipe.close()

    def _reply(self, finished: bool = False) -> Reply:
        finished = finished or self._has_ended_its_batch()
        records, outcomes, self._records, self._outcomes = self._records, self._outcomes, [], []
        killed, self._killed = self._killed, None
        return Reply(self._worker, self._stdout.take(finished), self._stderr.take(finished), records, outcomes, killed)

    def give_up(self, error: BaseException) -> Reply:
        """Make the reply for an error in the agent itself, after which what the worker has done is not known."""
        self.kill()
        if self._child:
            self._reap(self._child)
        self._outcomes = [Death(Cause(Kind.KILLED, f"its agent failed with {error!r}"), NO_POSITION)]
        return self._reply()

    def _wait_for_exit(self, process: subprocess.Popen[bytes], seconds: float = DEATH_SECONDS) -> None:
        """Wait for the process to end. Time in which Slurm has suspended the job does not count."""
        pause = 0.0002
        while process.poll() is None and seconds > 0:
            began = time.monotonic()
            if _readable(self._pipes, pause):
                self._read_output()
                pause = 0.0001  # they close as it ends
            seconds -= min(time.monotonic() - began, 1.0)
            pause = min(pause * 1.5, 0.05)

    def _reap(self, child: Spawned) -> int | None:
        """Returns the exit status. Its children go too: they must not run beside the task's next attempt."""
        self._wait_for_exit(child.process)
        self.kill()
        self._wait_for_exit(child.process)
        self._forget(child)
        return child.process.returncode

    def _forget(self, child: Spawned) -> None:
        self._read_output()
        child.channel.close()
        for pipe in self._pipes:
            pipe.close()
        self._child, self._pipes = None, {}

    def kill(self) -> None:
        if child := self._child:
            with suppress(OSError):
                os.killpg(child.process.pid, signal.SIGKILL)

    def discard(self) -> None:
        """Make sure that a process that was told to stop is gone."""
        if self._child:
            self.kill()
            self._reap(self._child)

    def retire(self) -> None:
        """Let the process end by itself. What it prints goes with the next reply."""
        if child := self._child:
            with suppress(OSError):
                child.channel.send(None)
            self._wait_for_exit(child.process, EXIT_SECONDS)
            if child.process.poll() is None:
                self._killed = KilledAtExit(child.process.pid, EXIT_SECONDS)
                self.discard()
            else:
                self._forget(child)

    def close(self) -> Reply:
        """Let the process end by itself, and return what it printed last."""
        self.retire()
        return self._reply(finished=True)
