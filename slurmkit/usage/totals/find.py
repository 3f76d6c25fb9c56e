"""Choosing where a job's totals come from: its own cgroup, its nodes, accounting, or the controller alone."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta, timezone
from typing import NamedTuple

from slurmkit.context import SALLOC, Place, job_id_in
from slurmkit.errors import SlurmCommandError, SlurmkitError
from slurmkit.host import Host
from slurmkit.host.kernel import keeps_memory_peak
from slurmkit.model import peaks
from slurmkit.model.advice import may_lower
from slurmkit.model.job import ON_NODES, WAITING, Job
from slurmkit.notation.releases import Release
from slurmkit.slurm import sacct, squeue
from slurmkit.slurm.clusters import chosen_clusters, cluster_of_own_job, names_in, on_several, require_known
from slurmkit.slurm.commands import installed_release
from slurmkit.slurm.conf import settings_of
from slurmkit.slurm.controller import connect, parts_on
from slurmkit.slurm.node_facts import NodeFacts, node_facts
from slurmkit.usage.live.measurements import NodeUsage
from slurmkit.usage.live.sources import NodeResults, ProbeSettings, from_step, from_this_machine
from slurmkit.usage.totals import accounting, on_nodes
from slurmkit.usage.totals.report import CGROUP, NODES, TRAP_LINE, Measured, Totals

WINDOW_SECONDS = 0.2  # totals need no window, but a probe takes one
NODE_SECONDS = 60.0
CONTROLLER_SECONDS = 10.0  # in an EXIT trap after the time limit, the job has only KillWait left
LAST_JOBS = 10
_LAST_DAYS = (1, 7, 30)  # the periods in which to look for them, so that a busy user's history is not read
MOST_QUESTIONS = 32  # to the controller
_UNRECORDED = "PrivateData may hide a job, and a task that was cancelled before it started has no record."
_NO_ACCOUNTING = "This site keeps no accounting."
_WITHOUT_ACCOUNTING = f"put {TRAP_LINE} in the script, or ask for the plugin's report"


class NamedJobs(NamedTuple):
    jobs: list[Measured]
    not_found: SlurmkitError | None = None  # if Slurm knows only some of the ids


def _accounting(cluster: str | None, release: Release) -> sacct.Accounting:
    return sacct.Accounting(release, accounting.OF_A_JOB, accounting.OF_A_STEP, cluster)


class Measurer:
    """Measures one cluster's jobs as that site samples them. It asks for `nodes` only if it needs them."""

    def __init__(self, release: Release, cluster: str | None, nodes: Callable[[], Mapping[str, NodeFacts]]) -> None:
        self.sampling = peaks.sampling_of(lambda key: settings_of(cluster).get(key) or "", release)
        facts = functools.cache(nodes)
        self._keeps_peak = functools.cache(lambda n: n in facts() and keeps_memory_peak(facts()[n].kernel, Host()))

    def measure(self, job: Job) -> Measured:
        return accounting.measure(job, peaks.sampling_for(job, self.sampling, self._keeps_peak))


def _measure(jobs: Sequence[Job], release: Release) -> list[Measured]:
    def nodes_of(cluster: str | None) -> dict[str, NodeFacts]:
        return node_facts({node for job in jobs if job.cluster == cluster for node in job.nodes}, cluster)

    measurers = {one: Measurer(release, one, functools.partial(nodes_of, one)) for one in {j.cluster for j in jobs}}
    return [measurers[job.cluster].measure(job) for job in jobs]


def _measure_nodes(granted: on_nodes.Grant, usages: Mapping[str, NodeUsage], source: str) -> tuple[Totals, bool]:
    with_gpus = [node for node, usage in usages.items() if usage.gpus and granted.job and granted.totals.gpus]
    slurms_gpus = {node: facts.gpus for node, facts in node_facts(with_gpus, granted.totals.cluster).items()}
    return on_nodes.measure(granted, usages, source, slurms_gpus)


def _look_here(host: Host, python: str) -> NodeUsage:
    results = NodeResults()
    from_this_machine(results, [""], ProbeSettings(WINDOW_SECONDS, True, NODE_SECONDS, python), host)
    usage = results.latest[""]
    assert isinstance(usage, NodeUsage)
    return usage


def _look_through_step(granted: on_nodes.Grant, nodes: Sequence[str], python: str) -> dict[str, NodeUsage]:
    if not nodes or not granted.job or granted.totals.state != "RUNNING":
        return {}
    results = NodeResults()
    from_step(results, nodes, ProbeSettings(WINDOW_SECONDS, True, NODE_SECONDS, python), granted.job)
    failures = [f"{node} could not be read: {why}." for node, why in results.latest.items() if isinstance(why, str)]
    granted.totals.notes += failures[:1]
    return {node: usage for node, usage in results.latest.items() if isinstance(usage, NodeUsage)}


def _own_grant(job_id: int, place: Place) -> on_nodes.Grant:
    try:
        # One task of each array has the array's id, and is listed with its siblings.
        parts = connect(timeout=CONTROLLER_SECONDS).jobs(str(job_id), details=True)
        if own := [job for job in parts if job.job_id == job_id]:
            return on_nodes.from_controller(own[0])
        trouble = "it does not show this job"
    except SlurmCommandError as error:
        trouble = str(error)
    granted = on_nodes.from_variables(job_id, place, datetime.now(timezone.utc))
    granted.totals.notes.append(f"There is no advice, as only the controller can say how the job ends, and {trouble}.")
    return granted


def is_own_job(job_ids: Sequence[str], place: Place) -> bool:
    """Whether the ids name just the job that this process is in, as in `slurmkit usage $SLURM_JOB_ID`."""
    return list(job_ids) == [str(job_id_in(place.job))]


def own_job(place: Place, python: str, *, failed: bool) -> Measured | None:
    """The totals of the job that this process is in, if it is in one."""
    usage = _look_here(place.host, python)  # first, as the controller may be slow
    # The kernel knows better than the variables in an ssh session, and in a heterogeneous job.
    own = next((job for job in usage.jobs if job.has_observer), None)
    if not (job_id := (own and own.job_id) or job_id_in(place.job)):
        return None
    if not own and place.context == SALLOC:
        return named_jobs([str(job_id)], [cluster_of_own_job(place)], python, place).jobs[0]
    granted, node = _own_grant(job_id, place), (own and own.node) or place.node()
    usages = {node: usage}
    # With no step but the script here, the other nodes most likely have none either, and so have no counters.
    if own and {step for _, step in own.pids} != {"batch"}:
        usages |= _look_through_step(granted, [other for other in granted.by_node if other != node], python)
    totals, is_whole = _measure_nodes(granted, usages, CGROUP)
    if granted.job and not is_whole and totals.nodes > 1:
        totals.notes.insert(0, f"CPUs and memory get no advice. Once it has ended, try `slurmkit usage {job_id}`.")
    first_limit = on_nodes.first_limit_seconds(place)
    run = on_nodes.run_so_far(totals, granted, own, first_limit, is_whole=is_whole, failed=failed)
    if run and may_lower(run) and place.job.text("SLURM_STEPMGR"):
        totals.notes.insert(0, "Under stepmgr the controller cannot say whether a step failed, so nothing is lowered.")
        return Measured(totals, None)
    return Measured(totals, run, job=granted.job)


def _running_job(job: Job, python: str, place: Place) -> Measured:
    granted, usages = on_nodes.from_controller(job), {}
    if not job.cluster:  # on this machine, another cluster's id is that of another job
        usage = _look_here(place.host, python)
        usages = {node: usage for node in usage.nodes if on_nodes.job_on(node, job.job_id, usage)}
    elsewhere = [node for node in job.nodes if node not in usages]
    if elsewhere and job.user_id != os.geteuid():
        granted.totals.notes.append(f"Only {job.user} can run a step in it. On its nodes, anyone can ask.")
    else:
        usages |= _look_through_step(granted, elsewhere, python)
    totals, _ = _measure_nodes(granted, usages, NODES)
    totals.notes.append("It has not ended, so it may yet need more, and gets no advice.")
    return Measured(totals, None)


def _from_controller(job: Job, why: str) -> Measured:
    totals = on_nodes.from_controller(job).totals
    if job.restarts and not totals.nodes:
        totals.notes.append("It was requeued, and has not run since.")
    if totals.nodes and totals.state not in ON_NODES:
        totals.measured = dict.fromkeys(("cpu", "memory"), why)
        totals.notes.append(f"{why} Next time, {_WITHOUT_ACCOUNTING}." if why == _NO_ACCOUNTING else why)
    return Measured(totals, None)


def _recorded(job_ids: Sequence[str], clusters: Sequence[str | None], release: Release) -> list[Job]:
    """Read accounting's records of the jobs. Raises if an id names a job on each of several clusters."""
    jobs = list(dict.fromkeys(job for cluster in clusters for job in _accounting(cluster, release).jobs(job_ids)))
    for job_id in job_ids if len(clusters) > 1 else ():
        if len(having := list(dict.fromkeys(job.cluster for job in jobs if job.answers_to(job_id)))) > 1:
            raise on_several(job_id, having)
    return jobs


def _not_recorded(job_ids: Sequence[str], recorded: Sequence[Job]) -> list[str]:
    """The ids that accounting lacks, or that of a lone job that has not ended, of which it has no figures yet."""
    if len(recorded) == len(job_ids) == 1 and not recorded[0].has_ended:
        return list(job_ids)
    known = {name for job in recorded for name in (str(job.job_id), job.display_id, str(job.leading_id))}
    waiting = [job for job in recorded if job.waiting_tasks]
    return [one for one in job_ids if one not in known and not any(job.answers_to(one) for job in waiting)]


def _in_queue(job_id: str, clusters: Sequence[str | None]) -> list[Job]:
    """Ask the controllers for a job that has no figures in accounting. One that is down matters only if none has it."""
    silent = None
    for cluster in clusters:
        try:
            if parts := parts_on(connect(cluster, CONTROLLER_SECONDS), job_id, details=True):
                return parts
        except SlurmCommandError as error:
            silent = error
    if silent:
        raise silent
    return []


def named_jobs(job_ids: Sequence[str], clusters: list[str | None], python: str, place: Place) -> NamedJobs:
    """The totals of these jobs. The controller is asked only about those that accounting cannot answer for."""
    recorded, found, trouble, why = [], [], None, "Accounting has no record of it yet."
    try:
        release = installed_release()
        recorded = _recorded(job_ids, clusters, release)
        found = _measure(recorded, release)
    except SlurmCommandError as error:
        trouble = error
        why = _NO_ACCOUNTING if sacct.is_disabled(error) else "Accounting did not answer."
    missing = _not_recorded(job_ids, recorded)
    if missing and not recorded:
        require_known(clusters)
    if len(missing) > MOST_QUESTIONS:
        raise SlurmkitError(f"accounting lacks {len(missing)} of these jobs; name up to {MOST_QUESTIONS} such jobs")
    known: list[Job] = []
    unknown = []
    for job_id in missing:
        parts = _in_queue(job_id, [recorded[0].cluster] if recorded and len(job_ids) == 1 else clusters)
        if not parts and not (found and len(job_ids) == 1):
            unknown.append(job_id)
        known += parts
    if not found and not known:
        raise _not_found(unknown, trouble)
    if len(known) == len(job_ids) == 1 and known[0].state in ON_NODES:
        return NamedJobs([_running_job(known[0], python, place)])
    latest = [*found, *(_from_controller(job, why) for job in known)]
    jobs = list({(job.totals.cluster, job.totals.job_id): job for job in latest}.values())
    return NamedJobs(jobs, _not_found(unknown, trouble) if unknown else None)


def _not_found(job_ids: Sequence[str], trouble: SlurmCommandError | None) -> SlurmkitError:
    subject = f"job {job_ids[0]} is" if len(job_ids) == 1 else f"jobs {', '.join(job_ids)} are"
    if trouble and sacct.is_disabled(trouble):
        return SlurmkitError(
            f"{subject} not in the queue, and this site keeps no accounting; next time, {_WITHOUT_ACCOUNTING}"
        )
    if trouble:
        return SlurmkitError(f"{subject} not in the queue, and {trouble}")
    return SlurmkitError(f"{subject} not in sacct or in the queue; check the id. {_UNRECORDED}")


def _jobs_since(since: datetime, users: Sequence[str], option: str | None) -> list[Job]:
    release, clusters, of_federation = installed_release(), chosen_clusters(option), not names_in(option)
    require_known(clusters)
    jobs = dict.fromkeys(
        job
        for cluster in clusters
        for job in _accounting(cluster, release).jobs_since(since, users, of_federation=of_federation)
    )
    return [job for job in jobs if job.nodes]


@contextmanager
def needing_accounting(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except SlurmCommandError as error:
        if sacct.is_disabled(error):
            raise SlurmkitError(f"{what} needs accounting, which this site does not keep; {remedy}") from None
        raise


def recent_jobs(since: datetime, users: Sequence[str], name: str | None, option: str | None) -> list[Measured]:
    """The totals of those users' jobs that have run since then. `option` is the value of --clusters."""
    with needing_accounting("--since", _WITHOUT_ACCOUNTING):
        jobs = _jobs_since(since, users, option)
    return _measure([job for job in jobs if name in (None, job.name)], installed_release())


def last_jobs(option: str | None) -> list[Measured]:
    """The totals of the last few jobs that this user ran. Without accounting, those that the controller remembers."""
    try:
        for days in _LAST_DAYS:
            if jobs := _jobs_since(datetime.now() - timedelta(days), [str(os.geteuid())], option):
                break
    except SlurmCommandError as error:
        if not sacct.is_disabled(error) or chosen_clusters(option) != [None]:
            raise
        started = [job for job in squeue.own_jobs("state").values() if job.state not in WAITING]
        last = sorted(started, key=lambda job: job.job_id)[-LAST_JOBS:]
        parts = (part for job in last for part in _in_queue(job.display_id, [None]))
        return [_from_controller(job, _NO_ACCOUNTING) for job in dict.fromkeys(parts)]
    jobs.sort(key=lambda job: (job.start_time or job.first_submit_time, job.job_id))
    return _measure(jobs[-LAST_JOBS:], installed_release())
