"""Choosing where a job's totals come from: its own cgroup, its nodes, accounting, or the controller alone."""

from __future__ import annotations

import os
from collections.abc import Sequence
from datetime import datetime, timezone
from typing import NamedTuple

from slurmkit.context import SALLOC, Place, job_id_in
from slurmkit.errors import SlurmCommandError, SlurmkitError
from slurmkit.host import Host
from slurmkit.notation.job_ids import leading_id
from slurmkit.slurm import sacct, sacct_usage
from slurmkit.slurm.commands import installed_release
from slurmkit.slurm.conf import SlurmConf, find_conf_dir
from slurmkit.slurm.job_details import JobDetails
from slurmkit.slurm.records import ON_NODES
from slurmkit.slurm.scontrol import CommandBackEnd
from slurmkit.usage.records import NodeUsage
from slurmkit.usage.sources import NodeResults, ProbeSettings, from_step, from_this_machine
from slurmkit.usage.totals import accounting, grant, on_nodes
from slurmkit.usage.totals.record import CGROUP, NODES, Measured

WINDOW_SECONDS = 0.2  # totals need no window, but a probe takes one
NODE_SECONDS = 60.0
CONTROLLER_SECONDS = 10.0  # in an EXIT trap after the time limit, the job has only KillWait left
MOST_QUESTIONS = 32  # to the controller
_UNRECORDED = "PrivateData may hide a job, and a task that was cancelled before it started has no record."
_WITHOUT_ACCOUNTING = "put `trap 'slurmkit usage --exit-status $?' EXIT` in the script, or ask for the plugin's report"


class NamedJobs(NamedTuple):
    jobs: list[Measured]
    not_found: SlurmkitError | None = None  # if Slurm knows only some of the ids


def _gathering() -> accounting.Gathering:
    conf = SlurmConf(directory) if (directory := find_conf_dir()) else None
    return accounting.gathering_of(lambda key: conf.written_value(key) if conf else "", installed_release())


def _from_accounting(selection: Sequence[str]) -> list[Measured]:
    return accounting.measure_last_runs(sacct_usage.uses(selection), _gathering())


def _is_without_accounting(error: SlurmCommandError) -> bool:
    return sacct.DISABLED in error.stderr


def _look_here(host: Host, python: str) -> NodeUsage:
    results = NodeResults()
    from_this_machine(results, [""], ProbeSettings(WINDOW_SECONDS, True, NODE_SECONDS, python), host)
    usage = results.latest[""]
    assert isinstance(usage, NodeUsage)
    return usage


def _look_through_step(granted: grant.Grant, nodes: Sequence[str], python: str) -> dict[str, NodeUsage]:
    if not nodes or not granted.details or granted.totals.state != "RUNNING":
        return {}
    results = NodeResults()
    from_step(results, nodes, ProbeSettings(WINDOW_SECONDS, True, NODE_SECONDS, python), granted.details.job)
    failures = [f"{node} could not be read: {why}." for node, why in results.latest.items() if isinstance(why, str)]
    granted.totals.notes += failures[:1]
    return {node: usage for node, usage in results.latest.items() if isinstance(usage, NodeUsage)}


def _details(job_id: str) -> list[JobDetails]:
    return CommandBackEnd(CONTROLLER_SECONDS, local=True).job_details(job_id, layouts=True)


def _own_grant(job_id: int, place: Place) -> grant.Grant:
    try:
        # One task of each array has the array's id, and is listed with its siblings.
        if own := [details for details in _details(str(job_id)) if details.job.job_id == job_id]:
            return grant.from_controller(own[0])
        trouble = "it does not show this job"
    except SlurmCommandError as error:
        trouble = str(error)
    granted = grant.from_variables(job_id, place, datetime.now(timezone.utc))
    granted.totals.notes.append(f"There is no advice, as only the controller can say how the job ends, and {trouble}.")
    return granted


def is_own_job(job_ids: Sequence[str], place: Place) -> bool:
    """As in `slurmkit usage $SLURM_JOB_ID`."""
    return list(job_ids) == [str(job_id_in(place.job))]


def own_job(place: Place, python: str, *, failed: bool) -> Measured:
    """The job that this process is in."""
    usage = _look_here(place.host, python)  # first, as the controller may be slow
    # The kernel knows better than the variables in an ssh session, and in a heterogeneous job.
    here = next((job for job in usage.jobs if job.has_observer), None)
    if not (job_id := (here and here.job_id) or job_id_in(place.job)):
        raise SlurmkitError("this is not inside a job; give a job's id, or --since 7d for your recent jobs")
    if not here and place.context == SALLOC:
        return named_jobs([str(job_id)], python, place).jobs[0]
    granted, node = _own_grant(job_id, place), (here and here.node) or place.node()
    usages = {node: usage}
    # With no step but the script here, the other nodes most likely have none either, and so have no counters.
    if here and {step for _, step in here.pids} != {"batch"}:
        usages |= _look_through_step(granted, [other for other in granted.by_node if other != node], python)
    totals, is_whole = on_nodes.measure(granted, usages, CGROUP)
    if granted.details and not is_whole and totals.nodes > 1:
        totals.notes.append(f"CPUs and memory get no advice. Once it has ended, try `slurmkit usage {job_id}`.")
    return Measured(totals, on_nodes.run_so_far(totals, granted, here, is_whole=is_whole, failed=failed))


def _running_job(details: JobDetails, python: str, place: Place) -> Measured:
    granted, usage = grant.from_controller(details), _look_here(place.host, python)
    usages = {node: usage for node in usage.nodes if on_nodes.job_on(node, details.job.job_id, usage)}
    elsewhere = [node for node in details.job.nodes if node not in usages]
    if elsewhere and details.job.user_id != os.geteuid():
        granted.totals.notes.append(f"Only {details.job.user} can run a step in it. On its nodes, anyone can ask.")
    else:
        usages |= _look_through_step(granted, elsewhere, python)
    totals, _ = on_nodes.measure(granted, usages, NODES)
    totals.notes.append("It has not ended, so it may yet need more, and gets no advice.")
    return Measured(totals, None)


def _from_controller(details: JobDetails, why: str) -> Measured:
    totals = grant.from_controller(details).totals
    if totals.nodes and totals.state not in ON_NODES:
        totals.measured = dict.fromkeys(("cpu", "memory"), why)
    return Measured(totals, None)


def _not_recorded(job_ids: Sequence[str], found: Sequence[Measured]) -> list[str]:
    """With a lone job that has not ended, of which accounting has no figures yet."""
    if len(found) == len(job_ids) == 1 and not accounting.has_ended(found[0].totals.state):
        return list(job_ids)
    recorded = {str(job.totals.job_id) for job in found}
    for job in found:
        recorded.update((job.totals.display_id, str(leading_id(job.totals.display_id))))
    return [job_id for job_id in job_ids if job_id not in recorded]


def named_jobs(job_ids: Sequence[str], python: str, place: Place) -> NamedJobs:
    """The controller is asked only about those that accounting cannot answer for."""
    trouble, why = None, "Accounting has no record of it yet."
    try:
        found = _from_accounting(sacct.with_ids(job_ids))
    except SlurmCommandError as error:
        found, trouble = [], error
        why = "This site keeps no accounting." if _is_without_accounting(error) else "Accounting did not answer."
    missing = _not_recorded(job_ids, found)
    if len(missing) > MOST_QUESTIONS:
        raise SlurmkitError(f"accounting lacks {len(missing)} of these jobs; name up to {MOST_QUESTIONS} such jobs")
    known: list[JobDetails] = []
    unknown = []
    for job_id in missing:
        if not (parts := _details(job_id)) and not (found and len(job_ids) == 1):
            unknown.append(job_id)
        known += parts
    if not found and not known:
        raise _not_found(unknown, trouble)
    if len(known) == len(job_ids) == 1 and known[0].job.state in ON_NODES:
        return NamedJobs([_running_job(known[0], python, place)])
    latest = [*found, *(_from_controller(details, why) for details in known)]
    jobs = list({job.totals.job_id: job for job in latest}.values())
    return NamedJobs(jobs, _not_found(unknown, trouble) if unknown else None)


def _not_found(job_ids: Sequence[str], trouble: SlurmCommandError | None) -> SlurmkitError:
    subject = f"job {job_ids[0]} is" if len(job_ids) == 1 else f"jobs {', '.join(job_ids)} are"
    if trouble and _is_without_accounting(trouble):
        return SlurmkitError(
            f"{subject} not in the queue, and this site keeps no accounting; next time, {_WITHOUT_ACCOUNTING}"
        )
    if trouble:
        return SlurmkitError(f"{subject} not in the queue, and {trouble}")
    return SlurmkitError(f"{subject} not in sacct or in the queue; check the id. {_UNRECORDED}")


def recent_jobs(since: datetime, users: Sequence[str], name: str | None) -> list[Measured]:
    selection = [*sacct.between(since, datetime.now()), f"--user={','.join(users)}"]
    try:
        found = _from_accounting(selection)
    except SlurmCommandError as error:
        if _is_without_accounting(error):
            raise SlurmkitError(
                f"--since needs accounting, which this site does not keep; {_WITHOUT_ACCOUNTING}"
            ) from None
        raise
    return [job for job in found if job.totals.nodes and name in (None, job.totals.name)]
