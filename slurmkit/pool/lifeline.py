"""Starting the pool's own programs, and ending them when whoever started them is killed."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable


def python_command(module: str, function: str, *arguments: str) -> list[str]:
    """A command that calls `function(*arguments)` in this interpreter, able to import what this process can."""
    path = [os.path.abspath(entry) for entry in sys.path]
    code = f"import sys; sys.path[:] = {path!a}; from {module} import {function}; {function}(*sys.argv[1:])"
    return [sys.executable, "-c", code, *arguments]


def when_orphaned(parent_pid: int, action: Callable[[], object]) -> None:
    # Not a pipe, which the parent's forks would hold open, nor PR_SET_PDEATHSIG, which follows a thread.
    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        action()

    threading.Thread(target=watch, name="slurmkit-lifeline", daemon=True).start()
