"""The child process in which pyslurm runs.

Importing pyslurm can end a process or change how it loads libraries, and its calls have no time limit. Loading it
takes as long as ten commands, so nothing waits for that. Once it has loaded, a question costs less than a command.
Its standard input is a socket, with a line of JSON for each question and answer.
"""

from __future__ import annotations

import atexit
import contextlib
import importlib.machinery
import json
import os
import socket
import subprocess
import sys
import threading
from typing import Any

from slurmkit.errors import SlurmkitError
from slurmkit.host.interpreter import python_command
from slurmkit.slurm.commands import installed_release

IDLE_SECONDS = 60  # after which it gives its memory back; the next question starts another
FIELDS = {
    "jobs": "id name user_name user_id state state_reason partition allocated_nodes cpus batch_host submit_time "
    "start_time end_time time_limit array_id array_task_id array_tasks_waiting heterogeneous_id "
    "heterogeneous_offset requeue_count is_batch_job standard_output account",
    "steps": "id name allocated_nodes cpus ntasks srun_host srun_process_id",
    "nodes": "name hostname address state total_cpus threads_per_core real_memory",
}


def _read(record: Any, field: str) -> Any:
    try:
        return getattr(record, field)
    except UnicodeDecodeError as error:  # a name need not be UTF-8
        return error.object.decode(errors="surrogateescape")


def _load(pyslurm: Any, kind: str, job_id: int | None) -> Any:
    try:
        if kind == "steps":
            job = pyslurm.Job.load(job_id)  # for an array's id, any one of its tasks
            return (job.steps if job.id == job_id else pyslurm.JobSteps.load_all().get(job_id, {})).values()
        if kind == "nodes":
            return pyslurm.Nodes.load().values()
        return [pyslurm.Job.load(job_id)] if job_id else pyslurm.Jobs.load().values()
    except pyslurm.RPCError as error:
        if "Invalid job id" not in str(error):
            raise
        return []


def serve() -> None:
    """What the child runs. Any failure ends this process, and the parent goes on with Slurm's commands."""
    import pyslurm

    year, month = map(int, pyslurm.__version__.split(".")[:2])
    if f"{year}.{month:02}" != installed_release():
        sys.exit("this pyslurm is for another release of Slurm")
    connection = socket.socket(fileno=0)
    connection.settimeout(IDLE_SECONDS)
    connection.sendall(b"\n")  # to say that it has loaded
    with contextlib.suppress(socket.timeout):
        for line in connection.makefile("rb"):
            kind, job_id = json.loads(line)
            records = _load(pyslurm, kind, job_id)
            rows = [{field: _read(record, field) for field in FIELDS[kind].split()} for record in records]
            connection.sendall(json.dumps(rows).encode() + b"\n")


class PyslurmError(SlurmkitError):
    """pyslurm gave no answer. Slurm's commands still may."""


class PyslurmProcess:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._asking, self._has_loaded = threading.Lock(), False
        with theirs:
            argv, null = python_command(__name__, "serve"), subprocess.DEVNULL
            self._process = subprocess.Popen(
                argv, stdin=theirs.fileno(), stdout=null, stderr=null, start_new_session=True
            )
        atexit.register(self._stop)

    def _stop(self) -> None:
        self._socket.close()
        self._process.kill()  # in a fork this does nothing, as the process is not its child
        self._process.wait()

    def has_retired(self) -> bool:
        """Whether it worked, and then ended for lack of questions."""
        return self._has_loaded and self._process.poll() == 0

    def is_ready(self, wait_seconds: float = 0) -> bool:
        if self._process.poll() is None and not self._has_loaded:
            self._socket.settimeout(wait_seconds)
            with contextlib.suppress(OSError):
                self._has_loaded = bool(self._socket.recv(1))
        return self._has_loaded and self._process.poll() is None and not self._asking.locked()

    def load(self, kind: str, job_id: int | None, timeout: float) -> list[dict[str, Any]]:
        with self._asking:
            try:
                self._socket.settimeout(timeout)
                self._socket.sendall(json.dumps([kind, job_id]).encode() + b"\n")
                with self._socket.makefile("rb") as answers:
                    return list(json.loads(answers.readline()))
            except BaseException as error:
                self._stop()  # or its late answer would pass for the next question's
                if isinstance(error, (OSError, ValueError)):
                    raise PyslurmError(f"pyslurm gave no answer: {error}") from None
                raise


# By process, since a fork must not share one, and by what names the cluster. One that failed is not replaced.
_started: dict[object, PyslurmProcess | None] = {}


def current(*, start_at_once: bool = False) -> PyslurmProcess | None:
    """None if there is no pyslurm to use. Most programs ask only once, so it starts at their second question."""
    if os.environ.get("SLURMKIT_PYSLURM", "").strip() == "0" or not sys.executable:
        return None
    key = os.getpid(), *map(os.environ.get, ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT"))
    is_wanted = start_at_once or key in _started
    process = _started.setdefault(key, None)
    # find_spec finds pyslurm without running it.
    if is_wanted and (not process or process.has_retired()) and importlib.machinery.PathFinder.find_spec("pyslurm"):
        with contextlib.suppress(OSError):
            _started[key] = PyslurmProcess()
    return _started[key]
