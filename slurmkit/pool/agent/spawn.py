"""Starting a worker's process. It neither forks the driver's threads nor runs the driver's script again."""

from __future__ import annotations

import mmap
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import IO, Any, NamedTuple

from slurmkit.host.interpreter import python_command
from slurmkit.pool.wire.channel import Channel
from slurmkit.pool.worker import main
from slurmkit.pool.worker.batch import POSITION_BYTES


class Spawned(NamedTuple):
    process: subprocess.Popen[bytes]
    channel: Channel
    position: memoryview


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


def _nameless_file() -> IO[bytes]:
    """It cannot be left behind, and on Linux it needs no room in /tmp."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("position"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def spawn_worker(environment: Mapping[str, str]) -> Spawned:
    with ExitStack() as only_for_the_child, ExitStack() as undo:
        ours, theirs = socket.socketpair()
        only_for_the_child.enter_context(theirs)
        undo.enter_context(ours)
        options: dict[str, Any]
        if sys.platform == "win32":
            # Windows cannot wait on pipes, so there a worker writes to the driver's console by itself.
            name = f"slurmkit-{os.urandom(8).hex()}"
            memory = mmap.mmap(-1, POSITION_BYTES, name)
            theirs.set_inheritable(True)
            options = {"startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": [theirs.fileno()]})}
        else:
            file = only_for_the_child.enter_context(_nameless_file())
            file.write(bytes(POSITION_BYTES))
            name, memory = str(file.fileno()), mmap.mmap(file.fileno(), POSITION_BYTES)
            # A session of its own keeps Ctrl-C for the driver, and lets a task's children be killed with it. It also
            # makes a read of the terminal fail, which in the background of the driver's session would stop the task.
            options = {"start_new_session": True, "pass_fds": [theirs.fileno(), file.fileno()]}
            options |= {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = python_command(main.__name__, "serve", str(theirs.fileno()), name, str(os.getpid()))
        process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, bufsize=0, **options)
        undo.pop_all()
    return Spawned(process, Channel(ours), memoryview(memory).cast("q"))
