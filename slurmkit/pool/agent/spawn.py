"""Starting a worker's process. It neither forks the driver's threads nor runs the driver's script again."""

from __future__ import annotations

import mmap
import os
import resource
import socket
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import IO, NamedTuple

from slurmkit.host.interpreter import python_command
from slurmkit.pool.wire.channel import Channel
from slurmkit.pool.worker import main
from slurmkit.pool.worker.batch import POSITION_BYTES
from slurmkit.pool.worker.file_guard import with_preload


class Spawned(NamedTuple):
    process: subprocess.Popen[bytes]
    channel: Channel
    position: memoryview


def allow_descriptors(count: int) -> None:
    """Raise the limit on open files, whose usual 1024 is too few for a large node's workers, if `count` needs it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < 2 * count:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + count, hard) if hard > 0 else soft + count, hard))


def _nameless_file() -> IO[bytes]:
    """Open a temporary file that has no name. It cannot be left behind, and on Linux it needs no room in /tmp."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("position"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def spawn_worker(environment: Mapping[str, str], inherited: Sequence[int]) -> Spawned:
    """Start a worker's process. `inherited` are further descriptors for it to have."""
    with ExitStack() as only_for_the_child, ExitStack() as undo:
        ours, theirs = socket.socketpair()
        only_for_the_child.enter_context(theirs)
        undo.enter_context(ours)
        file = only_for_the_child.enter_context(_nameless_file())
        file.write(bytes(POSITION_BYTES))
        memory = mmap.mmap(file.fileno(), POSITION_BYTES)
        descriptors = [theirs.fileno(), file.fileno()]
        process = subprocess.Popen(
            python_command(main.__name__, "serve", *map(str, (*descriptors, os.getpid()))),
            env={main.HASH_SEED_VARIABLE: main.HASH_SEED, **with_preload(environment)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            pass_fds=[*descriptors, *inherited],
            # A session of its own keeps Ctrl-C for the driver, and lets a task's children be killed with it. It also
            # makes a read of the terminal fail, which in the background of the driver's session would stop the task.
            start_new_session=True,
        )
        undo.pop_all()
    return Spawned(process, Channel(ours), memoryview(memory).cast("q"))
