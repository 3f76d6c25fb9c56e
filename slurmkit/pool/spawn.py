"""Two ways to start a worker's process. Neither forks its parent's threads or runs its __main__ again."""

from __future__ import annotations

import json
import os
import subprocess
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from slurmkit.pool.lifeline import python_command
from slurmkit.pool.worker import serve

# Takes the arguments of `serve`, and returns something like a multiprocessing.Process.
Spawn = Callable[[Connection, list[Connection], str, "dict[str, str | None]"], Any]


def with_loky(connection: Connection, outputs: list[Connection], *settings: object) -> Any:
    """For the driver's own machine, which may run any system."""
    from loky.backend.process import LokyProcess

    process = LokyProcess(target=serve, args=(connection, outputs, *settings, os.getpid()))
    process.start()
    return process


class Plainly(subprocess.Popen):  # type: ignore[type-arg]
    """For nodes. loky would add two resource trackers to each job, which take 35 MB and delay its end."""

    def __init__(self, connection: Connection, outputs: list[Connection], *settings: object) -> None:
        descriptors = [end.fileno() for end in (connection, *outputs)]
        arguments = json.dumps([descriptors, *settings, os.getpid()])
        super().__init__(python_command(__name__, "serve_plainly", arguments), pass_fds=descriptors)

    def is_alive(self) -> bool:
        return self.poll() is None

    @property
    def exitcode(self) -> int | None:
        return self.poll()


def serve_plainly(arguments: str) -> None:
    descriptors, *settings = json.loads(arguments)
    ends: list[Connection] = [Connection(descriptor) for descriptor in descriptors]
    serve(ends[0], ends[1:], *settings)
