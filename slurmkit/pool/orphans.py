"""Starting the pool's own processes, and ending them when whoever started them is killed."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress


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


def when_orphaned(parent_pid: int, action: Callable[[], object]) -> None:
    # Not a pipe, which the parent's forks would hold open, nor PR_SET_PDEATHSIG, which follows a thread.
    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        action()

    threading.Thread(target=watch, name="slurmkit-lifeline", daemon=True).start()
