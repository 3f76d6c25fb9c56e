"""Choosing where a job's totals come from: its own cgroup, its nodes, accounting, or the controller alone."""

from __future__ import annotations

import os
from collections.abc import Sequence
from datetime import datetime, timezone

from slurmkit.context import NONE, SALLOC, Place, job_id_in
from slurmkit.errors import SlurmCommandError, SlurmkitError
from slurmkit.host import Host
from slurmkit.notation.job_ids import leading_id
from slurmkit.slurm import sacct, sacct_usage
from slurmkit.slurm.commands import installed_release
from slurmkit.slurm.conf import SlurmConf, find_conf_dir
from slurmkit.slurm.job_details import JobDetails
from slurmkit.slurm.records import ON_NODES, WAITING
from slurmkit.slurm.scontrol import CommandBackEnd
from slurmkit.usage.records import NodeUsage
from slurmkit.usage.sources import NodeResults, ProbeSettings, from_step, from_this_machine
from slurmkit.usage.totals import accounting, grant, on_nodes
from slurmkit.usage.totals.record import CGROUP, NODES, Measured

WINDOW_SECONDS = 0.2  # totals need no window, but a probe takes one
NODE_SECONDS = 60.0
CONTROLLER_SECONDS = 10.0  # in an EXIT trap after the time limit, the job has only KillWait left
MOST_QUESTIONS = 32  # to the controller
_GATHER_KEYS = ("JobAcctGatherType", "JobAcctGatherParams", "JobAcctGatherFrequency")
_WITHOUT_ACCOUNTING = "put `trap 'slurmkit usage --exit-status $?' EXIT` in the script, or ask for the plugin's report"


def _gathering() -> accounting.Gathering:
    conf = SlurmConf(directory) if (directory := find_conf_dir()) else None
    plugin, parameters, frequency = (conf.written_value(key) if conf else "" for key in _GATHER_KEYS)
    return accounting.gathering_of(plugin, parameters, frequency, installed_release())


def _from_accounting(selection: Sequence[str]) -> list[Measured]:
    return list(accounting.measure_last_runs(sacct_usage.uses(selection), _gathering()))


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


def own_job(place: Place, python: str, *, failed: bool) -> Measured:
    """The job that this process is in."""
    job_id = job_id_in(place.job)
    if place.context == NONE or not job_id:
        raise SlurmkitError("this is not inside a job; give a job's id, or --since 7d for your recent jobs")
    if place.context == SALLOC:
        return named_jobs([str(job_id)], python, place)[0]
    usage, node = _look_here(place.host, python), place.node()  # first, as the controller may be slow
    try:
        details = next(
            (found for found in _details(str(job_id)) if node in found.job.nodes and _is_part(found, job_id)), None
        )
    except SlurmCommandError as error:
        details, trouble = None, str(error)
    else:
        trouble = "the controller does not have the job on this node"
    granted = grant.from_controller(details) if details else grant.from_variables(place, datetime.now(timezone.utc))
    if not details:
        granted.totals.notes.append(f"There is no advice, as only the controller can say how it ends: {trouble}.")
    here = on_nodes.job_on(node, granted.totals.job_id, usage)
    usages = {node: usage}
    # With no step but the script here, the other nodes have none either, and so have no counters.
    if here and {step for _, step in here.pids} != {"batch"}:
        usages |= _look_through_step(granted, [other for other in granted.by_node if other != node], python)
    totals, is_whole = on_nodes.measure(granted, usages, CGROUP)
    if details and not is_whole and totals.nodes > 1:
        totals.notes.append(f"CPUs and memory get no advice. Once it has ended, try `slurmkit usage {totals.job_id}`.")
    return Measured(totals, on_nodes.run_so_far(totals, granted, here, is_whole=is_whole, failed=failed))


def _is_part(details: JobDetails, job_id: int) -> bool:
    """Not another task of its array. Every component of a heterogeneous job is told the first one's id."""
    return job_id in (details.job.job_id, details.job.het_job_id)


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


def named_jobs(job_ids: Sequence[str], python: str, place: Place, *, failed: bool = False) -> list[Measured]:
    """Accounting is asked first, and the controller only for a lone job that is running or a job that is not there."""
    if (
        place.context != SALLOC
        and list(job_ids) == [str(job_id_in(place.job))]
        and not place.job.text("SLURM_ARRAY_JOB_ID")
    ):
        return [own_job(place, python, failed=failed)]
    why, trouble = "Accounting has no record of it yet.", None
    try:
        found = _from_accounting(sacct.with_ids(job_ids))
    except SlurmCommandError as error:
        found, trouble = [], error
        why = "This site keeps no accounting." if _is_without_accounting(error) else "Accounting did not answer."
    recorded = {
        key
        for job in found
        for key in (job.totals.display_id, str(job.totals.job_id), str(leading_id(job.totals.display_id)))
    }
    missing = [job_id for job_id in job_ids if job_id not in recorded]
    if (
        len(found) == 1
        and not missing
        and not found[0].run
        and found[0].totals.state in ON_NODES | WAITING | {"REQUEUED"}
    ):
        found, missing = [], list(job_ids[:1])
    known: list[JobDetails] = []
    for job_id in missing[:MOST_QUESTIONS]:
        if not (parts := _details(job_id)):
            raise _not_found(job_id, trouble)
        known += parts
    if missing[MOST_QUESTIONS:]:
        raise SlurmkitError(
            f"accounting lacks {len(missing)} of these jobs; name up to {MOST_QUESTIONS} such at a time"
        )
    if not found and len(known) == 1 and known[0].job.state in ON_NODES:
        return [_running_job(known[0], python, place)]
    return found + [_from_controller(details, why) for details in known]


def _not_found(job_id: str, trouble: SlurmCommandError | None) -> SlurmkitError:
    if trouble and _is_without_accounting(trouble):
        return SlurmkitError(
            f"job {job_id} is not in the queue, and this site keeps no accounting; next time, {_WITHOUT_ACCOUNTING}"
        )
    if trouble:
        return SlurmkitError(f"job {job_id} is not in the queue, and {trouble}")
    return SlurmkitError(f"job {job_id} is not in sacct or in the queue; check the id, or whether PrivateData hides it")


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
