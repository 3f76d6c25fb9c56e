"""The child process in which pyslurm runs.

Importing pyslurm can end a process or change how it loads libraries, and its calls have no time limit. The child is
kept for later questions, each of which then costs less than starting a command.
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


class PyslurmError(SlurmkitError):
    """pyslurm gave no answer. Slurm's commands still may."""


class _Child:
    def __init__(self) -> None:
        self.socket, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                python_command("slurmkit.slurm.pyslurm_child", "serve"),
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        atexit.register(self.stop)

    def stop(self) -> None:
        self.socket.close()
        self.process.kill()  # in a fork this does nothing, as the process is not its child
        self.process.wait()


failures: list[PyslurmError] = []  # after one, this process does not wait for pyslurm again
_children: dict[object, _Child] = {}  # by process, since a fork must not share one, and by what names the cluster
_asking = threading.Lock()


def is_usable() -> bool:
    if failures or os.environ.get("SLURMKIT_PYSLURM", "").strip() == "0" or not sys.executable:
        return False
    if _asking.locked():  # by another thread, or for good if that thread was forked away
        return False
    return importlib.machinery.PathFinder.find_spec("pyslurm") is not None  # finds it without running it


def _start() -> _Child:
    key = os.getpid(), *map(os.environ.get, ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT"))
    if key not in _children or _children[key].process.poll() is not None:
        _children[key] = _Child()
    return _children[key]


def start_early() -> None:
    """Returns at once. A command calls this first, so that pyslurm loads while the command loads its own modules."""
    if is_usable():
        with contextlib.suppress(OSError):
            _start()


def ask(kind: str, job_id: int | None, timeout: float) -> list[dict[str, Any]]:
    with _asking:
        child = None
        try:
            child = _start()
            child.socket.settimeout(timeout)
            child.socket.sendall(json.dumps([kind, job_id]).encode() + b"\n")
            with child.socket.makefile("rb") as answers:
                return list(json.loads(answers.readline()))
        except BaseException as error:
            if child:
                child.stop()  # or its late answer would pass for the next question's
            if not isinstance(error, (OSError, ValueError)):
                raise
            failures.append(PyslurmError(f"pyslurm gave no answer: {error}"))
            raise failures[-1] from None
