"""A finished job's totals, from what accounting recorded of its steps."""

from __future__ import annotations

from collections.abc import Sequence

from slurmkit.model.advice import Measurement, cpus_for, mib_for
from slurmkit.model.job import Job, Step
from slurmkit.model.peaks import (
    DEFAULT_INTERVAL_SECONDS,
    Sampling,
    bytes_if_nothing_was_freed,
    fullest_node_bytes,
    tasks_at_most,
    tasks_if_even,
)
from slurmkit.model.resources import MOST_THREADS
from slurmkit.notation.sizes import MIB, format_slurm_memory
from slurmkit.notation.times import real_limit
from slurmkit.usage.live.sources import PROBE_STEP_NAME
from slurmkit.usage.totals.report import ACCOUNTING, MEASURE_IT, ONLY_SAMPLES, Measured, Totals

# The fields of Job and Step that accounting is asked for.
OF_A_JOB = "name user nodes elapsed time_limit requested granted directory output_path error_path".split()
OF_A_STEP = """name state cancelled_by nodes tasks granted start end cpu_seconds largest_peak_bytes smallest_peak_bytes
    summed_peak_bytes gpu_percent has_virtual_size""".split()
_STEP_CUT_SHORT = ("FAILED", "TIMEOUT", "NODE_FAIL")
_IF_BY_TASKS = "If it was -n, then one task would do for its average."
_LEAST_WORK_SECONDS = 1  # of CPU time; a step that used less cannot have filled much memory
_MOST_BYTES = 64 << 40  # that any node has


def _was_sampled(step: Step, sampling: Sampling) -> bool:
    if (step.cpu_seconds or 0) < _LEAST_WORK_SECONDS and step.end is not None and step.start is not None:
        return step.largest_peak_bytes is not None or step.end - step.start < DEFAULT_INTERVAL_SECONDS
    if step.largest_peak_bytes is None or step.start is None or step.end is None:
        return False
    return sampling.interval_seconds is None or 0 < sampling.interval_seconds < step.end - step.start


def _add_memory(totals: Totals, steps: Sequence[Step], sampling: Sampling) -> list[str]:
    """Put the peak in the totals, and a bound on the need if one is known. Return what keeps --mem from being lower."""
    peak = fullest_node_bytes(steps, tasks_if_even)
    if not 0 < peak < _MOST_BYTES:
        lack = f"Accounting has {'an impossible figure for' if peak else 'no sample of'} its memory"
        totals.measured["memory"] = f"{lack}."
        return [f"{lack}, so --mem is not lowered."]
    totals.measured["memory"], totals.peak_memory_bytes = sampling.describe(), peak
    missed = [step for step in steps if step.step != "extern" and not _was_sampled(step, sampling)]
    if len(missed) == sum(step.step != "extern" for step in steps):
        totals.peak_memory_bytes = None  # the sample that Slurm takes as a task starts says nothing
        totals.measured["memory"] = "It ended before accounting could sample it."
    if sampling.interval_seconds is not None:
        return [ONLY_SAMPLES]
    if missed:
        return [f"Accounting has no peak for step {missed[0].step}, so --mem is not lowered."]
    if_even = bytes_if_nothing_was_freed(steps, tasks_if_even)
    uneven = [step for step in steps if tasks_at_most(step) > tasks_if_even(step)]
    totals.peak_memory_at_most_bytes = bytes_if_nothing_was_freed(steps, tasks_at_most) if uneven else if_even
    if uneven:
        each = max(map(tasks_if_even, uneven))
        return [
            f"Accounting does not record how tasks were spread, and the peak assumes {each} on a node. "
            f"With --ntasks-per-node={each}, --mem={format_slurm_memory(mib_for(if_even))} would do."
        ]
    if mib_for(if_even) > mib_for(peak):
        return [f"The advice adds up its steps' memory, since each may have left its own in /dev/shm. {MEASURE_IT}"]
    return []


def _add_gpus(totals: Totals, steps: Sequence[Step]) -> None:
    sampled = [step for step in steps if step.gpu_percent is not None]
    if not totals.gpus or not sampled:
        return
    totals.peak_gpu_utilization_percent = max(
        min((step.gpu_percent or 0) * (step.tasks or 1) / totals.gpus, 100) for step in sampled
    )
    totals.measured["gpu"] = "It is the highest sample of a step's busiest task, as if its other tasks were as busy."
    if not totals.peak_gpu_utilization_percent:
        totals.notes.append("Accounting saw no use of its GPUs. Either they were idle, or Slurm cannot read them here.")


def _requested_cpus(job: Job) -> int:
    return job.requested.tres.get("cpu", 0)


def _elapsed_seconds(job: Job) -> int:
    return int(job.elapsed.total_seconds()) if job.elapsed else 0


def _tasks(job: Job, totals: Totals, numbered: Sequence[Step], caveats: list[str]) -> int | None:
    """Work out the job's number of tasks.

    Accounting does not record --ntasks, but a step that had all the job's CPUs shows it.
    """
    if whole := [step for step in numbered if step.granted and step.granted.tres.get("cpu") == totals.cpus]:
        widest = max(whole, key=lambda step: step.tasks or 1)
        return widest.tasks or 1 if tasks_at_most(widest) == tasks_if_even(widest) else None
    if totals.busy_cpus is None or totals.nodes > 1:
        return None
    enough = cpus_for(round(1000 * totals.busy_cpus), 1)
    if 2 * enough <= _requested_cpus(job):
        fewer = _IF_BY_TASKS if enough == 1 else f"About {enough} CPUs would do for its average."
        caveats.append(f"Accounting does not record whether it asked with -c or -n. {fewer}")
    return 1 if enough == 1 else None  # -c1 enlarges no job, whatever its tasks


def _is_memory_divided(job: Job, totals: Totals, numbered: Sequence[Step], caveats: list[str]) -> bool:
    """Tell whether its memory was divided among steps, or among nodes whose number Slurm chose."""
    if job.requested.tres.get("node", totals.nodes) < totals.nodes:
        caveats.append(f"Slurm chose its {totals.nodes} nodes. For advice on --mem, ask for a number with --nodes.")
        return True
    mib = job.granted.tres.get("mem", 0)
    granted = ((step, step.granted.tres.get("mem", 0)) for step in numbered if step.granted)
    return any(0 < step_mib * totals.nodes < mib * len(step.nodes) for step, step_mib in granted)


def _note_whole_nodes(job: Job, totals: Totals) -> None:
    asked, given, busy = _requested_cpus(job), totals.cpus or 0, totals.busy_cpus
    if asked and given > MOST_THREADS * asked and busy is not None and 2 * busy <= given:
        totals.notes.append(
            f"It was given {given} CPUs and asked for {asked}, as with --exclusive or in a partition of whole nodes. "
            "If it can share a node, ask for only the CPUs that it uses."
        )


def _failed_step(steps: Sequence[Step]) -> Step | None:
    """Find a step that did not end well, other than a helper that its user stopped.

    A crash is CANCELLED by nobody. So is a helper that the job's end stopped, and the two cannot be told apart.
    """
    for step in steps:
        was_killed = step.is_numbered and step.state == "CANCELLED" and step.cancelled_by is None
        if was_killed or step.state in _STEP_CUT_SHORT:
            return step
    return None


def _granted(job: Job, sampling: Sampling) -> Totals:
    granted = job.granted
    return Totals(
        job_id=job.job_id,
        display_id=job.display_id,
        name=job.name,
        user=job.user,
        state=job.state,
        source=ACCOUNTING,
        nodes=len(job.nodes),
        cpus=granted.tres.get("cpu"),
        gpus=granted.gpus or (0 if granted.tres and sampling.records_gpus else None),
        elapsed_seconds=_elapsed_seconds(job) if job.nodes else None,
        time_limit_seconds=real_limit(job.time_limit.total_seconds()) if job.time_limit else None,
        memory_bytes=granted.mib_per_node * MIB or None,
        cluster=job.cluster,
    )


def measure(job: Job, sampling: Sampling) -> Measured:
    """The totals of the job's last run, and what a suggestion for it rests on."""
    # A job that ended while it waited to run again is measured by the run before.
    ran = [run for run in job.earlier_runs if run.nodes] if job.has_ended and not job.nodes else []
    job = (ran[-1].changed(state=job.state, earlier_runs=ran[:-1]) if ran else job).whole_run
    totals = _granted(job, sampling)
    if not job.nodes or not job.has_ended:
        return Measured(totals, None)
    steps = [step for step in job.steps if step.name != PROBE_STEP_NAME]
    numbered = [step for step in steps if step.is_numbered]
    seconds = [step.cpu_seconds for step in steps if step.cpu_seconds is not None]
    totals.cpu_seconds = round(sum(seconds), 3) if seconds else None
    totals.measured["cpu"] = "It adds up its steps' CPU time." if seconds else "Accounting has no record of it."
    caveats = _add_memory(totals, steps, sampling)
    _add_gpus(totals, steps)

    tracked = {node for step in steps if step.step != "extern" for node in step.nodes}
    if untracked := len(set(job.nodes) - tracked):
        totals.peak_memory_at_most_bytes = None
        caveats = [
            f"No step ran on {untracked} of its {totals.nodes} nodes. Either they were idle, or the work reached them "
            "without srun and accounting missed it. So CPUs and memory are not lowered."
        ]
    _note_whole_nodes(job, totals)
    tasks = None if untracked else _tasks(job, totals, numbered, caveats)
    # Only samples have the CPU time of a killed script's commands.
    has_samples = sampling.interval_seconds != 0 and all(
        step.largest_peak_bytes for step in steps if step.step != "extern" and step.state != "COMPLETED"
    )
    cpu_seconds = totals.cpu_seconds if not untracked and (has_samples or job.state == "COMPLETED") else None
    if (failed := _failed_step(steps)) and job.state == "COMPLETED":
        totals.notes.append(f"Its step {failed.step} ended as {failed.state}.")
    run = Measurement(
        elapsed_seconds=_elapsed_seconds(job),
        limit_seconds=totals.time_limit_seconds,
        memory_bytes=totals.memory_bytes,
        peak_bytes=totals.peak_memory_bytes,
        most_bytes=totals.peak_memory_at_most_bytes,
        tasks=tasks,
        cpus_per_task=(tasks and _requested_cpus(job) // tasks) or None,
        cpu_milliseconds=None if cpu_seconds is None else round(1000 * cpu_seconds),
        out_of_memory=job.state == "OUT_OF_MEMORY" or any(step.state == "OUT_OF_MEMORY" for step in steps),
        out_of_time=job.state == "TIMEOUT",
        cut_short=job.state not in ("COMPLETED", "TIMEOUT") or failed is not None,
        restarted=bool(job.earlier_runs or ran),
        memory_is_per_cpu=True,  # accounting does not say
        memory_is_divided=_is_memory_divided(job, totals, numbered, caveats),
        cpus=totals.cpus,
        peak_has_cache=sampling.may_count_cache,
        used_gpus=bool(totals.peak_gpu_utilization_percent),
        signal_seconds=None,
    )
    return Measured(totals, run, caveats, recorded=job)
