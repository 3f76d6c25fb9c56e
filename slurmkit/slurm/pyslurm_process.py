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
import time
from typing import Any

from slurmkit.host.interpreter import python_command
from slurmkit.slurm.commands import installed_release

IDLE_SECONDS = 60  # after which it gives its memory back; the next question starts another
PATIENCE_SECONDS = 0.5  # a command that asks a few questions and ends is over before pyslurm would have loaded
# The attributes of pyslurm's records that the child sends.
FIELDS = {
    "jobs": "id name user_name user_id state state_reason partition allocated_nodes cpus batch_host submit_time "
    "start_time end_time time_limit array_id array_task_id array_tasks_waiting array_tasks_parallel heterogeneous_id "
    "heterogeneous_offset requeue_count is_batch_job standard_output account memory_per_node federation_origin",
    "steps": "id name allocated_nodes cpus ntasks srun_host srun_process_id",
    "nodes": "name hostname address state reason reason_user reason_time partitions available_features total_cpus "
    "effective_cpus allocated_cpus sockets cores_per_socket real_memory memory_reserved_for_system allocated_memory "
    "configured_gres owner",
    "partitions": "name is_default max_time default_time default_memory_per_cpu default_memory_per_node state "
    "min_nodes max_nodes max_memory_per_node max_memory_per_cpu max_cpus_per_node nodes priority_tier qos is_hidden "
    "is_root_only requires_reservation oversubscribe allowed_groups allowed_accounts allowed_qos denied_accounts "
    "denied_qos",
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
        if kind == "jobs":
            return [pyslurm.Job.load(job_id)] if job_id else pyslurm.Jobs.load().values()
        return (pyslurm.Nodes if kind == "nodes" else pyslurm.Partitions).load().values()
    except pyslurm.RPCError as error:
        if "Invalid job id" not in str(error):
            raise
        return []


def _rows(pyslurm: Any, kind: str, job_id: int | None) -> list[dict[str, Any]] | None:
    """Load the records of one kind.

    None where this release of pyslurm lacks a class or an attribute, or cannot read a value such as a GRES.
    """
    try:
        if kind == "reservations":
            return [{"name": name, **row} for name, row in pyslurm.reservation().get().items()]
        fields = FIELDS[kind].split()
        return [{field: _read(record, field) for field in fields} for record in _load(pyslurm, kind, job_id)]
    except (AttributeError, IndexError, KeyError, ValueError):
        return None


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
            connection.sendall(json.dumps(_rows(pyslurm, *json.loads(line))).encode() + b"\n")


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

    def load(self, kind: str, job_id: int | None, timeout: float) -> list[dict[str, Any]] | None:
        """The records of that kind. None if pyslurm cannot tell, or gives no answer in time."""
        with self._asking:
            try:
                self._socket.settimeout(timeout)
                self._socket.sendall(json.dumps([kind, job_id]).encode() + b"\n")
                with self._socket.makefile("rb") as answers:
                    rows: list[dict[str, Any]] | None = json.loads(answers.readline())
                    return rows
            except BaseException as error:
                self._stop()  # or its late answer would pass for the next question's
                if isinstance(error, (OSError, ValueError)):
                    return None
                raise


# By process, since a fork must not share one, and by what names the cluster. One that failed is not replaced.
_started: dict[object, PyslurmProcess | None] = {}
_first_asked: dict[object, float] = {}


def current(*, start_at_once: bool = False) -> PyslurmProcess | None:
    """The child, or None if there is no pyslurm to use. It starts once this process has been asking a while."""
    if os.environ.get("SLURMKIT_PYSLURM", "").strip() == "0" or not sys.executable:
        return None
    key = os.getpid(), *map(os.environ.get, ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT"))
    is_wanted = start_at_once or time.monotonic() - _first_asked.setdefault(key, time.monotonic()) > PATIENCE_SECONDS
    process = _started.setdefault(key, None)
    # find_spec finds pyslurm without running it.
    if is_wanted and (not process or process.has_retired()) and importlib.machinery.PathFinder.find_spec("pyslurm"):
        with contextlib.suppress(OSError):
            _started[key] = PyslurmProcess()
    return _started[key]
