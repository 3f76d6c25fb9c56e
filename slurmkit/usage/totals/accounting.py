"""A finished job's totals, from what accounting recorded of its steps."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from slurmkit.model.advice import Run, cpus_for, mib_for
from slurmkit.notation.releases import Release
from slurmkit.notation.sizes import MIB, format_slurm_memory
from slurmkit.notation.times import real_limit
from slurmkit.notation.tres import gpus_in, mib_per_node
from slurmkit.slurm.records import ON_NODES, WAITING
from slurmkit.slurm.sacct_usage import JobUse, StepUse
from slurmkit.usage.sources import PROBE_STEP_NAME
from slurmkit.usage.totals.record import ACCOUNTING, Measured, Totals
from slurmkit.usage.totals.steps import fullest_node_bytes, tasks_at_most, tasks_if_even

DEFAULT_INTERVAL_SECONDS = 30
_RUNS_AGAIN = ("REQUEUED", "RESIZING", "NODE_FAIL", "PREEMPTED", "BOOT_FAIL")
_STEP_CUT_SHORT = ("FAILED", "TIMEOUT", "NODE_FAIL")
_IF_BY_TASKS = "If it was -n, then one task would do for its average."
_MOST_THREADS = 8  # of a core; a job that got more CPUs than rounding to cores explains was given whole nodes
_LEAST_WORK_SECONDS = 1  # of CPU time; a step that used less cannot have filled much memory


class Gathering(NamedTuple):
    """How the site measures its jobs."""

    interval_seconds: int | None  # None where it keeps the kernel's own peak; 0 samples only at a task's end
    may_count_cache: bool
    records_gpus: bool = True  # or has none to record

    def describe(self) -> str:
        if self.interval_seconds is None:
            how = "the kernel's peak for each task"
        elif self.interval_seconds:
            how = f"each task's peak in samples {self.interval_seconds} s apart"
        else:
            how = "each task's one sample, at its end"
        sentence = f"It adds up {how}, over the tasks that ran together on a node."
        if self.may_count_cache:
            sentence += " Accounting may count page cache, so a job that reads or writes much may need less."
        return sentence


def gathering_of(setting: Callable[[str], str], release: Release) -> Gathering:
    """`setting` reads slurm.conf. It gives nothing for a key that is unset, or for any where there is no file."""
    plugin = setting("JobAcctGatherType")
    counts_cache = not plugin.endswith("linux") and "no_file_cache" not in setting("JobAcctGatherParams").lower()
    has_no_gpus = bool(plugin) and "gpu" not in setting("GresTypes")
    records_gpus = has_no_gpus or "gres/gpu" in setting("AccountingStorageTRES").lower()
    if plugin.endswith("cgroup") and counts_cache and release.accounting_keeps_cgroup_peak:
        return Gathering(None, counts_cache, records_gpus)
    given = re.search(r"(?:^|task=)(\d{1,9})", setting("JobAcctGatherFrequency"), re.I | re.A)
    return Gathering(int(given[1]) if given else DEFAULT_INTERVAL_SECONDS, counts_cache, records_gpus)


def _was_sampled(step: StepUse, gathering: Gathering) -> bool:
    if (step.cpu_seconds or 0) < _LEAST_WORK_SECONDS and step.end is not None and step.start is not None:
        return step.largest_peak_bytes is not None or step.end - step.start < DEFAULT_INTERVAL_SECONDS
    if step.largest_peak_bytes is None or step.start is None or step.end is None:
        return False
    return gathering.interval_seconds is None or 0 < gathering.interval_seconds < step.end - step.start


def _add_memory(totals: Totals, steps: Sequence[StepUse], gathering: Gathering) -> None:
    if not any(step.largest_peak_bytes for step in steps):
        totals.measured["memory"] = "Accounting has no sample of it."
        return
    totals.measured["memory"] = gathering.describe()
    totals.peak_memory_bytes = peak = fullest_node_bytes(steps, tasks_if_even)
    if missed := [step for step in steps if step.step != "extern" and not _was_sampled(step, gathering)]:
        totals.notes.append(f"Accounting took no good sample of step {missed[0].step}, so --mem is not lowered.")
        if len(missed) == sum(step.step != "extern" for step in steps):
            totals.peak_memory_bytes = None  # the sample that Slurm takes as a task starts says nothing
            totals.measured["memory"] = "It ended before accounting could sample it."
        return
    uneven = [step for step in steps if tasks_at_most(step) > tasks_if_even(step)]
    totals.peak_memory_at_most_bytes = fullest_node_bytes(steps, tasks_at_most) if uneven else peak
    if uneven and totals.state == "COMPLETED":
        each = max(map(tasks_if_even, uneven))
        totals.notes.append(
            f"Accounting does not record how tasks were spread, and the peak assumes {each} on a node. "
            f"With --ntasks-per-node={each}, --mem={format_slurm_memory(mib_for(peak))} would do."
        )


def _tasks(use: JobUse, totals: Totals, numbered: Sequence[StepUse]) -> int | None:
    """Accounting does not record --ntasks, but a step that had all the job's CPUs shows it."""
    if whole := [step for step in numbered if step.cpus == totals.cpus]:
        widest = max(whole, key=lambda step: step.tasks)
        return widest.tasks if tasks_at_most(widest) == tasks_if_even(widest) else None
    if totals.busy_cpus is None or totals.nodes > 1:
        return None
    enough = cpus_for(round(1000 * totals.busy_cpus), 1)
    if 2 * enough <= (use.requested_cpus or 0) and totals.state == "COMPLETED":
        fewer = _IF_BY_TASKS if enough == 1 else f"About {enough} CPUs would do for its average."
        totals.notes.append(f"Accounting does not record whether it asked with -c or -n. {fewer}")
    return 1 if enough == 1 else None  # -c1 enlarges no job, whatever its tasks


def _is_memory_divided(use: JobUse, totals: Totals, numbered: Sequence[StepUse]) -> bool:
    """Among steps that each had a part of it, or among nodes whose number Slurm chose."""
    if (use.requested_nodes or totals.nodes) < totals.nodes:
        totals.notes.append(
            f"Slurm chose its {totals.nodes} nodes. For advice on --mem, ask for a number with --nodes."
        )
        return True
    mib = use.tres.get("mem", 0)
    return any(0 < step.granted_mib * totals.nodes < mib * len(step.nodes) for step in numbered)


def _note_whole_nodes(use: JobUse, totals: Totals) -> None:
    asked, given, busy = use.requested_cpus, totals.cpus or 0, totals.busy_cpus
    if asked and given > _MOST_THREADS * asked and busy is not None and 2 * busy <= given:
        totals.notes.append(
            f"It was given {given} CPUs and asked for {asked}, as with --exclusive or in a partition of whole nodes. "
            "If it can share a node, ask for only the CPUs that it uses."
        )


def _failed_step(steps: Sequence[StepUse]) -> StepUse | None:
    """A helper in the background is CANCELLED too, but by its user or by the job's end."""
    script_end = next((step.end or 0 for step in steps if step.step == "batch"), 0)
    for step in steps:
        was_killed = step.state == "CANCELLED" and not step.was_cancelled_by_hand and (step.end or 0) < script_end
        if was_killed or step.state in _STEP_CUT_SHORT:
            return step
    return None


def _granted(use: JobUse, gathering: Gathering) -> Totals:
    mib = mib_per_node(use.tres)
    return Totals(
        job_id=use.job_id,
        display_id=use.display_id,
        name=use.name,
        user=use.user,
        state=use.state,
        source=ACCOUNTING,
        nodes=len(use.nodes),
        cpus=use.tres.get("cpu"),
        gpus=gpus_in(use.tres) or (0 if use.tres and gathering.records_gpus else None),
        elapsed_seconds=use.elapsed_seconds if use.nodes else None,
        time_limit_seconds=real_limit(60 * (use.limit_minutes or 0)),
        memory_bytes=mib and mib * MIB,
    )


def has_ended(state: str | None) -> bool:
    return state not in ON_NODES and state not in WAITING and state != "REQUEUED"


def measure(use: JobUse, gathering: Gathering, *, restarted: bool = False) -> Measured:
    totals = _granted(use, gathering)
    if not use.nodes or not has_ended(use.state):
        return Measured(totals, None)
    steps = [step for step in use.steps if step.name != PROBE_STEP_NAME]
    numbered = [step for step in steps if step.step[0].isdigit()]
    seconds = [step.cpu_seconds for step in steps if step.cpu_seconds is not None]
    totals.cpu_seconds = round(sum(seconds), 3) if seconds else None
    totals.measured["cpu"] = "It adds up its steps' CPU time." if seconds else "Accounting has no record of it."
    _add_memory(totals, steps, gathering)

    tracked = {node for step in steps if step.step != "extern" for node in step.nodes}
    if untracked := len(set(use.nodes) - tracked):
        totals.peak_memory_at_most_bytes = None
        totals.notes.append(
            f"No step ran on {untracked} of its {totals.nodes} nodes. Either they were idle, or the work reached them "
            "without srun and accounting missed it. So CPUs and memory are not lowered."
        )
    _note_whole_nodes(use, totals)
    tasks = None if untracked else _tasks(use, totals, numbered)
    if (failed := _failed_step(steps)) and use.state == "COMPLETED":
        totals.notes.append(f"Its step {failed.step} ended as {failed.state}.")
    run = Run(
        elapsed_seconds=use.elapsed_seconds,
        limit_seconds=totals.time_limit_seconds,
        memory_bytes=totals.memory_bytes,
        peak_bytes=None if gathering.may_count_cache else totals.peak_memory_bytes,
        most_bytes=totals.peak_memory_at_most_bytes,
        tasks=tasks,
        cpus_per_task=(tasks and (use.requested_cpus or 0) // tasks) or None,
        cpu_milliseconds=None if totals.cpu_seconds is None else round(1000 * totals.cpu_seconds),
        out_of_memory=use.state == "OUT_OF_MEMORY" or any(step.state == "OUT_OF_MEMORY" for step in steps),
        out_of_time=use.state == "TIMEOUT",
        cut_short=use.state not in ("COMPLETED", "TIMEOUT") or failed is not None,
        restarted=restarted,
        memory_is_per_cpu=True,  # accounting does not say
        memory_is_divided=_is_memory_divided(use, totals, numbered),
    )
    return Measured(totals, run)


def measure_last_runs(uses: Iterable[JobUse], gathering: Gathering) -> list[Measured]:
    latest: dict[int, Measured] = {}
    for use in uses:
        # Any other earlier record is of another job, from before the ids wrapped around.
        restarted = use.job_id in latest and latest[use.job_id].totals.state in _RUNS_AGAIN
        latest[use.job_id] = measure(use, gathering, restarted=restarted)
    return list(latest.values())
