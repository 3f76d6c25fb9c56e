"""Where usage comes from: this machine, a step of the job, or ssh. Each source runs in a thread of its own."""

from __future__ import annotations

import shlex
import shutil
import subprocess
import threading
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any

from slurmkit.context.clean_env import clean_env
from slurmkit.errors import SlurmCommandError, SlurmkitError
from slurmkit.host import Host, nvml
from slurmkit.model.job import Job
from slurmkit.slurm import srun
from slurmkit.slurm.commands import cluster_options, installed_release, read_pipes
from slurmkit.usage.live.measurements import NodeUsage, decode
from slurmkit.usage.live.probe import Unframer
from slurmkit.usage.live.window import REFRESH_SECONDS, watch

FANOUT = 128
RETRY_SECONDS = 15.0
STOP_SECONDS = 3.0
PROBE_STEP_NAME = "slurmkit-probe"


@dataclass(frozen=True)
class ProbeSettings:
    window_seconds: float
    once: bool
    timeout_seconds: float
    python: str  # on the other nodes

    def probe(self, *arguments: object) -> list[str]:
        return [self.python, "-m", "slurmkit.usage.live.probe", *map(str, arguments)]


class NodeResults:
    """The newest usage of each node, or the reason why there is none."""

    def __init__(self) -> None:
        self.changed = threading.Event()
        self.closing = threading.Event()
        self.latest: dict[str, NodeUsage | str | None] = {}  # None until the node's first answer

    def post(self, node: str, result: NodeUsage | str) -> None:
        self.latest[node] = result
        self.changed.set()

    def post_message(self, node: str, message: str) -> None:
        try:
            self.post(node, decode(message))
        except ValueError as error:
            self.post(node, str(error))


def from_this_machine(results: NodeResults, nodes: Sequence[str], settings: ProbeSettings, host: Host) -> None:
    for usage in watch(host, settings.window_seconds, results.closing.wait, once=settings.once):
        for node in nodes:
            results.post(node, usage)


def _start_probe(job: Job, nodes: Sequence[str], command: Sequence[str], with_gpus: bool) -> subprocess.Popen[bytes]:
    options = [*srun.job_options(job.het_job_id or job.job_id, job.het_job_offset), *srun.OWN_PROGRAM]
    options += [f"--job-name={PROBE_STEP_NAME}", "--ntasks-per-node=1", "--chdir=/", "--quiet"]
    options += cluster_options(job.cluster)
    if not with_gpus:
        options.append("--gres=none")
    options += ["--kill-on-bad-exit=0", "--wait=0", "--no-kill"]  # one node's failure must not end the others' tasks
    argv = srun.overlapping(nodes, options, command)
    return srun.start(argv, clean_env(), stdin=subprocess.PIPE, output=subprocess.PIPE)


def step_messages(
    job: Job,
    nodes: Sequence[str],
    command: Sequence[str],
    patience: float,
    closing: Callable[[], bool],
    *,
    with_gpus: bool = False,
) -> Generator[tuple[str, str], None, None]:
    """Yield each node's messages from one overlapping step. Ends with a SlurmCommandError that says why."""
    step, unframer, rest = _start_probe(job, nodes, command, with_gpus), Unframer(), b""
    try:
        deadline = time.monotonic() + patience
        for piece, _ in read_pipes(step):
            if closing() or time.monotonic() > deadline:
                raise SlurmCommandError(unframer.complaint() or f"no answer in {patience:.0f} s")
            if not piece:
                yield "", ""  # lets the caller keep time too
            *lines, rest = (rest + piece).split(b"\n")
            for message in filter(None, map(unframer.feed, lines)):
                deadline = time.monotonic() + patience
                yield message
        raise SlurmCommandError(unframer.complaint() or "the step ended")
    finally:
        srun.stop([step], STOP_SECONDS)


def from_step(results: NodeResults, nodes: Sequence[str], settings: ProbeSettings, job: Job) -> None:
    command = settings.probe("-", "once" if settings.once else "follow", settings.window_seconds)
    patience = settings.timeout_seconds + settings.window_seconds
    heard = dict.fromkeys(nodes, time.monotonic())
    # Where devices are confined, only a step that shares the job's GPUs can see them.
    with_gpus = nvml.is_installed() and not installed_release().overlap_shares_only_cpus
    try:
        for node, message in step_messages(job, nodes, command, patience, results.closing.is_set, with_gpus=with_gpus):
            if node in heard:
                results.post_message(node, message)
                heard[node] = time.monotonic()
                if settings.once:
                    del heard[node]
            for silent in [name for name, when in heard.items() if time.monotonic() - when > patience]:
                results.post(silent, f"no answer in {patience:.0f} s")
                heard[silent] = time.monotonic()
    except SlurmCommandError as error:
        for node in heard:
            results.post(node, str(error))


def from_ssh(results: NodeResults, nodes: Sequence[str], settings: ProbeSettings, addresses: dict[str, str]) -> None:
    """Post each node's usage, as read over ssh.

    Each node is asked again when its own ssh ends, so a slow one delays no other, and none is left running.
    """
    if not shutil.which("ssh"):
        raise SlurmkitError("ssh is not installed here, or not on PATH; `slurmkit top JOB` needs none for your jobs")
    from ClusterShell.Event import EventHandler
    from ClusterShell.Task import task_self

    task = task_self()
    task.set_info("fanout", FANOUT)
    task.set_info("connect_timeout", max(round(settings.timeout_seconds), 1))
    task.set_default("stdout_msgtree", False)
    task.set_default("stderr_msgtree", False)

    class SshRun(EventHandler):  # type: ignore[misc]
        def __init__(self, node: str) -> None:
            self.node = node

        def start(self, seconds: float) -> None:
            self.unframer, self.answered, self.patience = Unframer(), False, settings.timeout_seconds + seconds
            command = "cd / && exec " + shlex.join(settings.probe(self.node, "once", seconds))
            task.shell(
                command, nodes=addresses[self.node], handler=self, timeout=self.patience, stdin=False, tree=False
            )

        def ev_read(self, worker: Any, node: str, sname: str, msg: bytes) -> None:
            if message := self.unframer.feed(msg):
                self.answered = True
                results.post_message(self.node, message[1])

        def ev_close(self, worker: Any, timedout: bool) -> None:
            if not self.answered:
                silence = f"no answer in {self.patience:.0f} s" if timedout else "ssh ended with no answer"
                results.post(self.node, self.unframer.complaint() or silence)
            if not settings.once:
                task.timer(REFRESH_SECONDS if self.answered else RETRY_SECONDS, handler=self)

        def ev_timer(self, timer: Any) -> None:
            self.start(settings.window_seconds)

    class Closer(EventHandler):  # type: ignore[misc]
        def ev_timer(self, timer: Any) -> None:
            if results.closing.is_set():
                task.abort(kill=True)

    for node in nodes:
        SshRun(node).start(settings.window_seconds if settings.once else min(settings.window_seconds, REFRESH_SECONDS))
    task.timer(0.2, handler=Closer(), interval=0.2, autoclose=True)
    task.resume()
