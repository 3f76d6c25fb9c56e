"""Ending the pool's own processes when whoever started them is killed."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable


def when_orphaned(parent_pid: int, action: Callable[[], object]) -> None:
    # Not a pipe, which the parent's forks would hold open, nor PR_SET_PDEATHSIG, which follows a thread.
    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        action()

    threading.Thread(target=watch, name="slurmkit-orphan-watch", daemon=True).start()
