"""The driver's view of the nodes' programs: starting them, replacing those that end, and cleaning up after them."""

from __future__ import annotations

import json
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from subprocess import Popen

from slurmkit.errors import SlurmCommandError
from slurmkit.host.interpreter import python_command
from slurmkit.pool.agent.process import describe_exit
from slurmkit.pool.dask_cluster.scratch import new_tag
from slurmkit.pool.errors import WorkerStartError
from slurmkit.pool.options import Options
from slurmkit.pool.placements.placement import logger
from slurmkit.pool.placements.remote import FAILED_STARTS, START_SECONDS
from slurmkit.pool.transport.dask_setup import Contact
from slurmkit.slurm import controller, srun

STOP_SECONDS = 10
LOOK_SECONDS = 0.5


@dataclass
class NodeProgram:
    """The program that runs one node's workers."""

    name: str
    options: Options
    launch: Callable[..., Popen[bytes]]  # starts a command on that node in a `directory`, in a session of its own
    directory: str = field(default_factory=os.getcwd)
    variables: dict[str, str] | None = None  # those of the whole job, if it runs in a step
    tag: str = field(default_factory=new_tag)
    starts: int = 0
    failed_starts: int = 0  # in a row
    process: Popen[bytes] = field(init=False)

    @property
    def ready_event(self) -> str:
        """The name of the dask Event that it sets once its workers have all started."""
        return f"{self.tag}-ready-{self.starts}"

    def start(self, contact: Contact) -> None:
        self.starts += 1
        settings = map(json.dumps, (contact, asdict(self.options), self.variables))
        arguments = self.name, self.tag, self.ready_event, *settings
        command = python_command("slurmkit.pool.dask_cluster.workers", "run_workers", *arguments)
        self.process = self.launch(command, directory=self.directory)

    def end_orphans(self) -> None:
        """Call it as soon as the program has ended, while its id cannot be another's."""
        with suppress(OSError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def describe_end(self) -> str:
        return f"the program of dask's workers on {self.name} {describe_exit(self.process.returncode)}"


class Nodes:
    """One thread may call `replace_ended` while another calls `close`."""

    def __init__(self, contact: Contact, scheduler: Popen[bytes], job_id: int | None) -> None:
        self._contact, self._scheduler, self._job_id = contact, scheduler, job_id
        self._lock = threading.Lock()
        self._all: list[NodeProgram] = []
        self._in_use: list[NodeProgram] = []
        self.is_closed = False

    def add(self, node: NodeProgram) -> None:
        node.start(self._contact)
        self._all.append(node)
        self._in_use.append(node)

    def wait_until_ready(self, wait_for_event: Callable[[str, float], bool]) -> None:
        """Wait until each node's program has started all its workers."""
        deadline = time.monotonic() + START_SECONDS
        for node in self._all:
            while not wait_for_event(node.ready_event, LOOK_SECONDS):
                for other in self._all:
                    if other.process.poll() is not None:
                        cause = f"their program {describe_exit(other.process.returncode)}, and said why on stderr"
                        raise WorkerStartError(f"dask's workers cannot start on {other.name}: {cause}")
                if time.monotonic() > deadline:
                    raise WorkerStartError(f"dask's workers on {node.name} did not connect in {START_SECONDS} s")

    def are_suspended(self) -> bool:
        """Tell whether Slurm has suspended the workers.

        Under salloc, the driver runs on while its steps are suspended.
        """
        with suppress(SlurmCommandError):
            return self._job_id is not None and controller.is_paused(self._job_id)
        return False

    def _is_needed(self, node: NodeProgram) -> bool:
        """Whether it is the last node, or the last with GPUs, so that some tasks could run nowhere else."""
        others = [other for other in self._in_use if other is not node]
        return not any(other.options.gpus_per_worker or not node.options.gpus_per_worker for other in others)

    def replace_ended(self, is_event_set: Callable[[str], bool]) -> None:
        """Start again each program that has ended. Raises WorkerStartError once the cluster cannot go on."""
        for node in [node for node in self._in_use if node.process.poll() is not None]:
            node.end_orphans()
            node.failed_starts = 0 if is_event_set(node.ready_event) else node.failed_starts + 1
            with self._lock:
                if not self.is_closed:
                    self._replace(node)

    def _replace(self, node: NodeProgram) -> None:
        cause = node.describe_end()
        if node.process.returncode == 0 and not self._is_needed(node):  # as after `retire_workers`
            self._in_use.remove(node)
            return
        if node.failed_starts < FAILED_STARTS:
            logger.warning(f"{cause}; starting it again")
            try:
                node.start(self._contact)
                return
            except (OSError, SlurmCommandError) as error:
                cause += f", and then {error}"
        problem = f"{cause}, and cannot be started again; stderr has what it said"
        if self._is_needed(node):
            raise WorkerStartError(problem)
        logger.warning(f"going on without {node.name}: {problem}")
        self._in_use.remove(node)

    def close(self) -> None:
        """End the scheduler and the programs, and delete the files of those that could not."""
        with self._lock:
            self.is_closed = True
        self._scheduler.terminate()  # it closes the workers, so that their steps end well
        _let_end([node.process for node in self._all])
        cleaners = []
        for node in self._all:
            if node.process.returncode:
                with suppress(OSError, SlurmCommandError):
                    command = python_command("slurmkit.pool.dask_cluster.scratch", "delete_scratch", node.tag)
                    cleaners.append(
                        node.launch(command, directory=node.directory if os.path.isdir(node.directory) else "/")
                    )
        _let_end(cleaners)


def _let_end(processes: Sequence[Popen[bytes]]) -> None:
    srun.stop(srun.still_running(processes, STOP_SECONDS), STOP_SECONDS)
