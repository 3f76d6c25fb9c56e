"""Starting a worker's process on a node."""

from __future__ import annotations

import json
import os
import subprocess
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from slurmkit.host.interpreter import python_command
from slurmkit.pool.worker import serve

# Takes the arguments of `serve`, and returns something like a multiprocessing.Process.
Spawn = Callable[[Connection, list[Connection], str, "dict[str, str | None]"], Any]


class PlainProcess(subprocess.Popen):  # type: ignore[type-arg]
    """loky, as in a local pool, would add two resource trackers to each job: 35 MB, and a slower end."""

    def __init__(self, connection: Connection, outputs: list[Connection], *settings: object) -> None:
        descriptors = [end.fileno() for end in (connection, *outputs)]
        arguments = json.dumps([descriptors, *settings, os.getpid()])
        super().__init__(python_command(__name__, "serve_on_descriptors", arguments), pass_fds=descriptors)

    def is_alive(self) -> bool:
        return self.poll() is None

    @property
    def exitcode(self) -> int | None:
        return self.poll()


def serve_on_descriptors(arguments: str) -> None:
    descriptors, *settings = json.loads(arguments)
    ends: list[Connection] = [Connection(descriptor) for descriptor in descriptors]
    serve(ends[0], ends[1:], *settings)
