"""What placements on other nodes have in common: a private directory, the engine, and groups that come and go."""

from __future__ import annotations

import json
import logging
import os
import pickle
import shutil
import sys
import tempfile
import time
from abc import abstractmethod
from contextlib import ExitStack
from pathlib import Path

from slurmkit.escaping import printable
from slurmkit.pool.errors import WorkerStartError
from slurmkit.pool.messages import BatchRequest, Reply
from slurmkit.pool.node import SETTINGS
from slurmkit.pool.options import Options
from slurmkit.pool.placements.address import default_address, given_address
from slurmkit.pool.placements.cleanup import CleanupProcess
from slurmkit.pool.placements.placement import OnReply, Placement, WorkerGroup

DIRECTORY_VARIABLE = "SLURMKIT_POOL_DIR"
FAILED_STARTS = 2  # in a row, after which no more are tried
START_SECONDS = 300  # from running to connected; importing from a busy file system can take minutes
LOG_LINES = 12

logger = logging.getLogger("slurmkit")


def _make_folder() -> Path:
    """For keys and logs. It must be the same directory on every node, which /tmp is not and a home usually is."""
    chosen = os.environ.get(DIRECTORY_VARIABLE)
    for parent in [chosen] if chosen else ["~/.cache/slurmkit", "."]:
        try:
            path = Path(parent).expanduser().resolve()
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            return Path(tempfile.mkdtemp(prefix="slurmkit-pool-", dir=path))
        except (OSError, RuntimeError) as error:  # RuntimeError is for a user without a home
            problem = printable(str(error))
    raise WorkerStartError(
        f"cannot keep the pool's keys in {printable(parent)}: {problem}. "
        f"Set {DIRECTORY_VARIABLE} to a directory that the nodes share"
    )


def end_of_log(path: Path) -> str:
    """To append to a message."""
    try:
        with path.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 4096, 0))
            lines = file.read().decode(errors="replace").strip().splitlines()[-LOG_LINES:]
    except OSError:
        return f". It left no log: if its node cannot write to {path.parent.parent}, set {DIRECTORY_VARIABLE}"
    return ". Its log ends:" + "".join(f"\n  {printable(line)}" for line in lines) if lines else ""


class Remote(Placement):
    def __init__(
        self, options: Options, on_reply: OnReply, nodes: list[str], threads: int, variables: dict[str, str]
    ) -> None:
        """`nodes` are where workers will run, if that is known. `variables` are for their environment."""
        super().__init__(on_reply)
        try:
            from slurmkit.pool.htex import Engine
        except ImportError as error:
            python = "" if sys.version_info >= (3, 10) else "Python 3.10 or later and "
            raise WorkerStartError(
                f"workers on other nodes need {python}the `cluster` extra ({error}). Install slurmkit-hpc[cluster], "
                "as with `pip install '.[cluster]'` in its checkout, or use where='local'"
            ) from None
        address = given_address(options.address) if options.address else default_address(nodes)
        self.known: set[str] = set()  # groups that have connected, or that must be ignored if they do
        self._all_ended = True
        self.folder = _make_folder()
        with ExitStack() as undo:
            undo.callback(self._tidy, CleanupProcess(self.folder))
            self._engine = Engine(self.folder, address)
            undo.callback(self._engine.close)
            settings = {"contact": self._engine.contact, "threads": threads, "memory_bytes": options.memory_bytes}
            (self.folder / SETTINGS).write_text(json.dumps({**settings, "variables": variables}))
            self._undo = undo.pop_all()

    def _tidy(self, cleanup: CleanupProcess) -> None:
        if self._all_ended:
            shutil.rmtree(self.folder, ignore_errors=True)
        cleanup.dismiss(self._all_ended)

    def send(self, group: WorkerGroup, worker: int, request: BatchRequest | None) -> None:
        def on_answer(answer: bytes | None) -> None:
            self.on_reply(group, worker, None if answer is None else pickle.loads(answer))

        self._engine.send(group.name, pickle.dumps((worker, request)), on_answer)

    def refresh_groups(self) -> dict[WorkerGroup, float | None]:
        """Returns the new groups, each with the seconds left to its job, if known.

        Groups that are no longer connected become unusable.
        """
        connected, now, new = self._engine.groups(), time.monotonic(), {}
        for name in connected.keys() - self.known:
            greeting = connected[name]
            label = self.label(name, printable(greeting["node"]))
            group = WorkerGroup(name, label, greeting["workers"], greeting["cpus"], now - greeting["age_seconds"])
            self.groups[name], new[group] = group, greeting["seconds_left"]
            self.known.add(name)
        for name in self.groups.keys() - connected.keys():
            self.groups[name].usable = False
        return new

    def disown(self, name: str) -> None:
        """Give this group nothing more, even if it has yet to connect."""
        self.known.add(name)
        if name in self.groups:
            self.dismiss(self.groups[name])

    def log(self, name: str) -> Path:
        return self.folder / f"{name}.log"

    def close(self) -> list[Reply]:
        with self._undo:
            self._all_ended = False
            self._all_ended = self.end_workers()
            for group in list(self.groups.values()):
                self.dismiss(group)
        return []

    @abstractmethod
    def label(self, name: str, node: str) -> str: ...

    @abstractmethod
    def end_workers(self) -> bool:
        """False if some may be left."""
