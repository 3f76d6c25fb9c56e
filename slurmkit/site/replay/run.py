"""Replaying a cluster's history, on several CPUs if it is long."""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple

from slurmkit.errors import SlurmCommandError, SlurmkitError
from slurmkit.model.defaults import ClusterDefaults
from slurmkit.model.peaks import Sampling, sampling_of
from slurmkit.model.resources import most_gpus
from slurmkit.notation.releases import Release
from slurmkit.site import cluster_facts
from slurmkit.site.config.settings import Settings
from slurmkit.site.replay import would_fail
from slurmkit.site.replay.history import JOBS_IN_A_QUERY, History, PastJob, add_scripts, completed_runs
from slurmkit.site.replay.rebuild import script_of, submissions_of, typed_options
from slurmkit.site.replay.report import ReplayReport, Tally
from slurmkit.site.replay.savings import savings
from slurmkit.site.replay.trial import Policy, try_policy
from slurmkit.site.replay.would_fail import Harm, Request
from slurmkit.site.simulator import Outcome, Submission
from slurmkit.sizing.cpus import cpus
from slurmkit.slurm import sacct
from slurmkit.slurm.clusters import require_known
from slurmkit.slurm.commands import installed_release
from slurmkit.slurm.controller import connect
from slurmkit.slurm.scontrol import BRIEF_TIMEOUT_SECONDS

if TYPE_CHECKING:
    from concurrent.futures import Future

MOST_PROCESSES = 8  # it runs on a login node
_BATCHES_AHEAD = 20  # enough to keep the processes busy while sacct reads the next stretch of time


class _Limited(NamedTuple):
    """A job to which a rule gave an option that can kill it."""

    job: PastJob
    submission: Submission
    requests: list[Request]


class Replayer(NamedTuple):
    """All that a process needs to replay a batch of jobs."""

    settings: Settings
    release: Release
    policy: Policy
    defaults: ClusterDefaults
    cluster: str | None = None
    stores_scripts: bool = False
    sampling: Sampling | None = None
    sacct_release: Release | None = None  # if it is not that of the policy

    def tally(self, jobs: Sequence[PastJob]) -> Tally:
        tally, limited = Tally(self.settings, self.release), []
        try:
            jobs = add_scripts(jobs, self.cluster) if self.stores_scripts else jobs
        except SlurmCommandError as error:
            tally.report.notes.append(f"The stored scripts could not be read ({error}).")
        for job in sorted(jobs, key=lambda job: job.job_id):  # so that few examples are made and then dropped
            submissions = submissions_of(job, self.defaults, self.release)
            outcomes = [try_policy(self.policy, one, self.settings, self.release) for one in submissions]
            tally.add(job, submissions[0], outcomes)
            if job.may_have_completed and (requests := self._requests(job, submissions[0], outcomes)):
                limited.append(_Limited(job, submissions[0], requests))
        for one, harms in zip(limited, self._harms(limited, tally)):
            tally.add_harms(one.job, one.submission, harms)
        return tally

    def _requests(self, job: PastJob, submission: Submission, outcomes: Sequence[Outcome]) -> list[Request]:
        """Its components, if a rule limits it, and does so whichever command submitted it."""
        first, setters = outcomes[0], would_fail.setters(outcomes[0])
        if not setters or job.is_from_queue or any(one.added != first.added for one in outcomes[1:]):
            return []
        typed, script = typed_options(submission, self.release), script_of(job, first.options[0])
        return [
            Request(options, set_by, typed[offset] if typed else None, script)
            for offset, (options, set_by) in enumerate(zip(first.options, setters))
        ]

    def _harms(self, limited: Sequence[_Limited], tally: Tally) -> list[set[Harm]]:
        """Ask accounting how these jobs ran, and add what they would have saved to the tally.

        Steps cost the most, so they are read only where memory is at stake.
        """
        requests = {id(one.job): one.requests for one in limited}
        found = {key: set[Harm]() for key in requests}
        by_need: dict[bool, list[PastJob]] = {}
        for job, _, parts in limited:
            needs_steps = any(would_fail.lowers_memory(*pair, self.defaults) for pair in zip(parts, job.components))
            by_need.setdefault(needs_steps, []).append(job)
        for needs_steps, jobs in by_need.items():
            steps = would_fail.STEP_FIELDS if needs_steps else ()
            accounting = sacct.Accounting(
                self.sacct_release or self.release, would_fail.JOB_FIELDS, steps, self.cluster
            )
            try:
                for job, run in completed_runs(jobs, accounting):
                    for request in requests[id(job)][run.het_job_offset or 0 :][:1]:
                        harms = set(would_fail.harms(request, run, self.defaults, self.sampling))
                        found[id(job)] |= harms
                        if all(harm.doubt for harm in harms):
                            tally.add_savings(savings(request, run, self.defaults))
            except SlurmCommandError as error:
                for job in jobs:
                    found[id(job)].update(would_fail.untold(requests[id(job)], str(error)))
        return list(found.values())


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


def _read_cluster(settings: Settings, cluster: str | None) -> tuple[dict[str, str], ClusterDefaults, Settings]:
    """The controller's settings and its defaults, which are empty where it does not answer, and the site's for it."""
    controller = connect(cluster, BRIEF_TIMEOUT_SECONDS)
    with contextlib.suppress(SlurmCommandError):
        if controller.is_up():
            config, partitions, nodes = controller.config(), controller.partitions(), controller.nodes()
            defaults = ClusterDefaults.of(config, partitions, nodes)
            facts = cluster_facts.describe(config, partitions, nodes)
            return config, defaults, replace(settings, cluster=facts, node_gpus=most_gpus(nodes) or 0)
    # What the settings were installed with describes this machine's cluster.
    settings = replace(settings, cluster={}, node_gpus=0) if cluster else settings
    return {}, ClusterDefaults(partition=settings.default_partition), settings


def _may_kill_for_memory(config: Mapping[str, str]) -> bool:
    return "cgroup" in config.get("taskplugin", "") or "overmemorykill" in config.get("jobacctgatherparams", "").lower()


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
    if report.sources["queue"] and report.changed:
        yield "Without accounting, nothing tells which jobs would fail under what a rule set."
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
    config, defaults, settings = _read_cluster(settings, cluster)
    here = installed_release()
    stores_scripts = here.accounting_keeps_submit_line and "job_script" in config.get(
        "accountingstoreflags", "job_script"
    )
    history = History(since, here, cluster, controller_answers=bool(config))
    sampling = sampling_of(lambda name: config.get(name.lower(), ""), here)
    replayer = Replayer(
        settings, release, Policy.of(settings, release), defaults, cluster, stores_scripts, sampling, here
    )
    total, troubles = Tally(settings, release, since.isoformat(timespec="seconds")), list[str]()
    for tally in tallies(replayer, history.jobs()):
        total.merge(tally)
        troubles += tally.report.notes
        on_progress(total.report.jobs, history.read_back_to)
    report = total.finish()
    report.notes = [*history.notes, *troubles[:1], *_notes(report, defaults, here, stores_scripts)]
    report.notes += total.notes_on_doubts()
    if total.counts_memory and not _may_kill_for_memory(config):
        report.notes.append(
            "would_fail takes memory for a hard limit, but slurm.conf has neither task/cgroup nor OverMemoryKill. "
            "Here a job that is over its memory runs on, at the cost of its neighbours."
        )
    return report
