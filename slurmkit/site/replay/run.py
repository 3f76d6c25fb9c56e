"""Replaying a cluster's history, on several CPUs if it is long."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple

from slurmkit.errors import SlurmCommandError, SlurmkitError
from slurmkit.notation import whole_number
from slurmkit.notation.releases import Release
from slurmkit.site.cli_filter.render import render
from slurmkit.site.config.settings import Settings
from slurmkit.site.replay.history import JOBS_IN_A_QUERY, History, PastJob, add_scripts
from slurmkit.site.replay.rebuild import ClusterDefaults, submissions_of
from slurmkit.site.replay.report import ReplayReport, Tally
from slurmkit.site.simulator import Simulator
from slurmkit.sizing.cpus import cpus
from slurmkit.slurm.clusters import require_known
from slurmkit.slurm.commands import installed_release
from slurmkit.slurm.controller import connect
from slurmkit.slurm.scontrol import BRIEF_TIMEOUT_SECONDS

if TYPE_CHECKING:
    from concurrent.futures import Future

MOST_PROCESSES = 8  # it runs on a login node
_BATCHES_AHEAD = 20  # enough to keep the processes busy while sacct reads the next stretch of time


class Replayer(NamedTuple):
    """All that a process needs to replay a batch of jobs."""

    settings: Settings
    release: Release
    lua: bytes
    defaults: ClusterDefaults
    cluster: str | None = None
    stores_scripts: bool = False

    def tally(self, jobs: Sequence[PastJob]) -> Tally:
        tally, simulator = Tally(self.settings, self.release), _simulator(self.lua, self.release)
        try:
            jobs = add_scripts(jobs, self.cluster) if self.stores_scripts else jobs
        except SlurmCommandError as error:
            tally.report.notes.append(f"The stored scripts could not be read ({error}).")
        for job in sorted(jobs, key=lambda job: job.job_id):  # so that few examples are made and then dropped
            submissions = submissions_of(job, self.defaults, self.release)
            tally.add(job, submissions[0], [simulator.submit(submission) for submission in submissions])
        return tally


@functools.lru_cache(maxsize=1)
def _simulator(lua: bytes, release: Release) -> Simulator:
    return Simulator(lua, release)


def _end_with_parent() -> None:
    """Leave Ctrl-C to the parent, and do not outlive one that is killed."""
    import multiprocessing

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def _in_processes(replayer: Replayer, batches: Iterable[list[PastJob]], count: int) -> Iterator[Tally]:
    import concurrent.futures  # slow to import, and a short history needs no process
    import multiprocessing

    pool = concurrent.futures.ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _end_with_parent)
    waiting: deque[Future[Tally]] = deque()
    try:
        for batch in batches:
            waiting.append(pool.submit(replayer.tally, batch))
            while waiting and (waiting[0].done() or len(waiting) > _BATCHES_AHEAD):
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)
    except concurrent.futures.BrokenExecutor:
        raise SlurmkitError("one of replay's processes was killed; SLURMKIT_CPUS=1 makes it use only its own") from None
    finally:
        pool.shutdown(cancel_futures=True)


def tallies(replayer: Replayer, jobs: Iterator[PastJob]) -> Iterator[Tally]:
    """Yield a tally for each batch of the jobs."""
    batches = iter(lambda: list(itertools.islice(jobs, JOBS_IN_A_QUERY)), [])
    first, processes = list(itertools.islice(batches, 3)), min(cpus(), MOST_PROCESSES)
    if len(first) < 3 or processes == 1:
        return map(replayer.tally, itertools.chain(first, batches))
    return _in_processes(replayer, itertools.chain(first, batches), processes)


def _read_cluster(settings: Settings, cluster: str | None) -> tuple[dict[str, str], ClusterDefaults]:
    """The controller's settings, and its defaults. Empty where it does not answer."""
    controller = connect(cluster, BRIEF_TIMEOUT_SECONDS)
    with contextlib.suppress(SlurmCommandError):
        if controller.is_up():
            config, partitions = controller.config(), controller.partitions()
            return config, ClusterDefaults(
                partition=next((one.name for one in partitions if one.is_default), None),
                partitions={one.name: one for one in partitions},
                mib_per_cpu=whole_number(config.get("defmempercpu", "")),
                mib_per_node=whole_number(config.get("defmempernode", "")),
                node_sizes_mib=frozenset(node.installed_mib for node in controller.nodes()),
                records_gpus="gres/gpu" in config.get("accountingstoragetres", "").split(","),
            )
    return {}, ClusterDefaults(partition=settings.default_partition)


def _notes(report: ReplayReport, defaults: ClusterDefaults, release: Release, stores_scripts: bool) -> Iterator[str]:
    if rebuilt := report.jobs - report.sources["submit_line"]:
        yield (
            f"Jobs that were rebuilt from what Slurm recorded of their request: {rebuilt}. For those, a partition, "
            "time limit or memory that equals Slurm's default is taken as not given."
        )
    if report.sources["recorded_request"] and release.accounting_keeps_submit_line and not stores_scripts:
        yield "With AccountingStoreFlags=job_script in slurm.conf, later jobs can be replayed from their scripts."
    if report.sources["recorded_request"] and not defaults.records_gpus:
        yield "Those records show no GPUs unless slurm.conf has AccountingStorageTRES=gres/gpu."
    if report.outside_rollout:
        yield f"Jobs left alone because of [rollout]: {report.outside_rollout}. --everyone includes them."


def replay(
    settings: Settings,
    release: Release,
    since: datetime,
    cluster: str | None,
    on_progress: Callable[[int, datetime], None],
) -> ReplayReport:
    """Replay that cluster's history. `on_progress` gets the number of jobs so far, and how far back they go."""
    require_known([cluster])
    config, defaults = _read_cluster(settings, cluster)
    here = installed_release()
    stores_scripts = here.accounting_keeps_submit_line and "job_script" in config.get(
        "accountingstoreflags", "job_script"
    )
    history = History(since, here, cluster, controller_answers=bool(config))
    replayer = Replayer(settings, release, render(settings, release).encode(), defaults, cluster, stores_scripts)
    total, troubles = Tally(settings, release, since.isoformat(timespec="seconds")), list[str]()
    for tally in tallies(replayer, history.jobs()):
        total.merge(tally)
        troubles += tally.report.notes
        on_progress(total.report.jobs, history.read_back_to)
    report = total.finish()
    report.notes = [*history.notes, *troubles[:1], *_notes(report, defaults, here, stores_scripts)]
    return report
