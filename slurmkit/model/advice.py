"""What a job should ask for next time: the one rule of `why`, `usage` and the plugin.

c_ext/spank/suggestion.c repeats it, and a test holds the two equal. All arithmetic is on whole numbers, so that they
agree exactly.
"""

from __future__ import annotations

from datetime import timedelta
from typing import NamedTuple

from slurmkit.notation.sizes import MIB, format_slurm_memory
from slurmkit.notation.times import format_duration

SHORTEST_RUN_SECONDS = 30
MEMORY_PERCENT = 125  # of the peak
SPARE_MIB = 32  # for slurmstepd, which counts against the job's limit
CPU_PERCENT = 125
TIME_PERCENT = 150
WORST_TIME_PERCENT = 110  # of the longest that it could take on fewer CPUs
TIGHT_PERCENT = 90
FULL_PERCENT = 95
IDLE_MILLICPUS = 20  # on average, in the whole job
POSSIBLE_PERCENT = 210  # of a grant; a site may count a core of two threads as one CPU
MOST_REMARKS = 2  # that a report shows unasked
EARLY_SIGNAL_SECONDS = 60  # Slurm may send a --signal this much sooner

# The remarks that go with a suggestion, in the order in which they are shown.
REMARKS = {
    "out_of_memory": "It ran out of memory, so its need is not known. If an srun has its own --mem, raise that too.",
    "out_of_time": "It ran out of time, so its need is not known.",
    "idle": "It ran out of time, but used next to no CPU. If it hung, more time will not help, so none is advised.",
    "impossible": "It shows far more use than it was granted. The figure is wrong, or nothing held the job to its "
    "grant. Nothing is lowered.",
    "past_limit": "It ran for longer than the time that it asked for. Nothing is lowered.",
    "cut_short": "It or a step failed or was stopped, so it may need more than it used. Nothing is lowered.",
    "restarted": "It was requeued, was resized or went on from earlier work, so this run may be only a part of the "
    "whole. Nothing is lowered.",
    "warned": "It ran until its --signal was due, so it may have stopped early. Nothing is lowered.",
    "too_short": f"It ran for under {SHORTEST_RUN_SECONDS} s, which is too short to tell what it needs.",
    "tight_memory": "It came close to its memory limit, or passed it. Ask for more if its input may grow.",
    "tight_time": "It came close to its time limit. Ask for more if its input may grow.",
    "bursty": "It used its CPUs in bursts, which fewer CPUs would slow down.",
    "may_be_bursty": "Fewer CPUs are advised from its average. If it works in bursts, or starts a worker for each CPU, "
    "it may need more time, or fail.",
    "divided_memory": "Its memory is divided among tasks or steps. If they are alike, lower it along with the peak.",
    "unseen_crash": "This holds only for the same work again, and if its programs ran to their end. A script can exit "
    "with 0 after one has failed.",
    "replaces_mem_per_cpu": "Remove any --mem-per-cpu or --mem-per-gpu: --mem replaces it. Each srun then gets all.",
    "unknown_signal": "Whether it has a --signal is not known. If it does, add that lead and a minute to --time.",
    "counts_in_script": "If the script or an srun in it names its own CPUs, threads or memory, lower those too.",
    "no_change": "Nothing that was measured calls for another request.",
}
# A page is charged to the cgroup that first read it. Only the plugin also knows how large the job's processes grew.
UNSEEN_FILES = "If it maps or locks a large file that the node had cached already, add that file's size to --mem."
# Without these the advice can fail a job. So they are shown as a part of it, beside the MOST_REMARKS others.
CONDITIONS = (REMARKS["unseen_crash"], REMARKS["replaces_mem_per_cpu"], REMARKS["unknown_signal"], UNSEEN_FILES)


class Measurement(NamedTuple):
    """What is known of one run of a job. None is unknown, or was seen only in part."""

    elapsed_seconds: int  # without the time for which it was suspended
    limit_seconds: int | None = None
    memory_bytes: int | None = None  # granted, on the fullest node
    peak_bytes: int | None = None  # the best estimate, which is shown
    most_bytes: int | None = None  # the most that it can have needed
    tasks: int | None = None
    cpus_per_task: int | None = None
    cpu_milliseconds: int | None = None
    busiest_millicpus: int | None = None  # in any one second
    out_of_memory: bool = False
    out_of_time: bool = False
    cut_short: bool = False  # for any other reason
    restarted: bool = False  # by Slurm, or from a checkpoint or other finished work
    memory_is_per_cpu: bool = False  # or may be; a grant by the GPU counts too
    memory_is_divided: bool = False  # or may be, among steps or among nodes that Slurm chose, so --mem would not do
    mib_per_cpu: int | None = None
    cpus: int | None = None  # granted, on all its nodes
    peak_has_cache: bool = False  # or may have; page cache fills any grant
    used_gpus: bool = False  # as far as is known
    signal_seconds: int | None = 0  # how long before its limit it is sent its --signal; 0 if it has none


class Suggestion(NamedTuple):
    """None leaves an option as it is."""

    cpus_per_task: int | None = None
    mib: int | None = None
    minutes: int | None = None
    mib_per_cpu: int | None = None
    remarks: tuple[str, ...] = ()  # keys of REMARKS

    def options(self) -> dict[str, str]:
        """Return the options to change, by sbatch's long names."""
        values = {
            "cpus-per-task": self.cpus_per_task and str(self.cpus_per_task),
            "mem": self.mib and format_slurm_memory(self.mib),
            "mem-per-cpu": self.mib_per_cpu and format_slurm_memory(self.mib_per_cpu),
            "time": self.minutes and format_duration(timedelta(minutes=self.minutes)),
        }
        return {name: value for name, value in values.items() if value}


def _divide_up(number: int, divisor: int) -> int:
    return (number + divisor - 1) // divisor


def _round_up(number: int, step: int) -> int:
    return max(_divide_up(number, step), 1) * step


def mib_for(peak_bytes: int) -> int:
    mib = _divide_up(peak_bytes, MIB) * MEMORY_PERCENT // 100 + SPARE_MIB
    return _round_up(mib, 100 if mib <= 2000 else 1024)


def _mib_after_kill(limit_bytes: int, peak_bytes: int) -> int:
    """Return the memory to ask for after a kill.

    It was stopped as it grew, so its need is not known. Where Slurm only samples, it may have passed its limit.
    """
    mib = 2 * _divide_up(limit_bytes, MIB)
    return max(mib if mib <= 2048 else _round_up(mib, 1024), mib_for(peak_bytes) if peak_bytes > limit_bytes else 0)


def _round_minutes(seconds: int) -> int:
    minutes = _divide_up(seconds, 60)
    return _round_up(minutes, 5 if minutes <= 120 else 60)


def _warning_seconds(run: Measurement) -> int:
    """Return how much of its time limit may be left when its --signal comes."""
    return run.signal_seconds + EARLY_SIGNAL_SECONDS if run.signal_seconds else 0


def minutes_for(run: Measurement, cpus_per_task: int | None = None) -> int:
    """Return the time limit to ask for.

    With fewer `cpus_per_task`, it allows for the worst case: one task did all the work, on all its CPUs.
    """
    seconds = run.elapsed_seconds * TIME_PERCENT // 100
    if cpus_per_task and run.cpus_per_task and run.cpu_milliseconds:
        at_full_speed = min(_divide_up(run.cpu_milliseconds, 1000 * run.cpus_per_task), run.elapsed_seconds)
        delay = _divide_up(at_full_speed * (run.cpus_per_task - cpus_per_task), cpus_per_task)
        seconds = max(seconds, (run.elapsed_seconds + delay) * WORST_TIME_PERCENT // 100)
    return _round_minutes(seconds + _warning_seconds(run))


def cpus_for(millicpus: int, tasks: int) -> int:
    """Return the CPUs to ask for each task. It rounds to the nearest, so a program with one thread gets one CPU."""
    return max((millicpus * CPU_PERCENT // 100 // tasks + 500) // 1000, 1)


def is_idle(run: Measurement) -> bool:
    """Tell whether it used next to no CPU, and no GPU that we know of."""
    if run.cpu_milliseconds is None or run.used_gpus or run.elapsed_seconds < SHORTEST_RUN_SECONDS:
        return False
    return run.cpu_milliseconds < IDLE_MILLICPUS * run.elapsed_seconds


def _has_used(used: int | None, granted: int | None, percent: int) -> bool:
    return used is not None and granted is not None and 100 * used >= percent * granted


def is_impossible(run: Measurement) -> bool:
    # A short run's times are too coarse to compare.
    granted = run.cpus and 1000 * run.cpus * max(run.elapsed_seconds, SHORTEST_RUN_SECONDS)
    has_too_much_memory = not run.out_of_memory and _has_used(run.peak_bytes, run.memory_bytes, POSSIBLE_PERCENT)
    return has_too_much_memory or _has_used(run.cpu_milliseconds, granted, POSSIBLE_PERCENT)


def _is_past_limit(run: Measurement) -> bool:
    """Tell whether it ran on, as after its limit was raised, or where the site allows some overtime."""
    return not run.out_of_time and run.limit_seconds is not None and run.elapsed_seconds > run.limit_seconds


def _fewer_cpus(run: Measurement) -> tuple[int | None, list[str]]:
    if not run.tasks or not run.cpus_per_task or run.cpu_milliseconds is None:
        return None, []
    if run.memory_is_divided and run.memory_is_per_cpu and not run.mib_per_cpu:
        return None, []  # its memory might shrink along with the CPUs
    if run.memory_is_per_cpu and run.memory_bytes and (run.peak_bytes or 0) > run.memory_bytes:
        return None, []  # the memory that would go with them is less than its peak
    average = run.cpu_milliseconds // run.elapsed_seconds
    if 2 * cpus_for(average, run.tasks) > run.cpus_per_task:
        return None, []
    cpus = cpus_for(max(average, run.busiest_millicpus or 0), run.tasks)
    if 2 * cpus > run.cpus_per_task:
        return None, ["bursty"]
    if run.limit_seconds and 60 * minutes_for(run, cpus) > run.limit_seconds:
        return None, []
    return cpus, ["may_be_bursty"] if run.busiest_millicpus is None else []


def _less_memory(run: Measurement, cpus: int | None) -> Suggestion:
    """Suggest less memory. With fewer `cpus`, memory that was granted by the CPU must not shrink along with them."""
    enough = None if run.most_bytes is None else mib_for(max(run.most_bytes, run.peak_bytes or 0))
    has_spare = enough is not None and enough * MIB < (run.memory_bytes or 0)
    if run.memory_is_divided:
        for_each_task = (run.mib_per_cpu or 0) * (run.cpus_per_task or 0)
        per_cpu = _divide_up(for_each_task, cpus) if cpus and for_each_task else None
        return Suggestion(mib_per_cpu=per_cpu, remarks=("divided_memory",) if has_spare else ())
    if has_spare:
        return Suggestion(mib=enough)
    if cpus and run.memory_is_per_cpu and run.memory_bytes:
        return Suggestion(mib=_divide_up(run.memory_bytes, MIB))
    return Suggestion()


def _after_success(run: Measurement) -> Suggestion:
    """Suggest a request after a success. It is never more than the job had, which the partition might refuse."""
    cpus, cpu_remarks = _fewer_cpus(run)
    memory, minutes = _less_memory(run, cpus), minutes_for(run, cpus)
    is_shorter = not run.limit_seconds or 60 * minutes < run.limit_seconds
    remarks = []
    if not run.peak_has_cache and _has_used(run.peak_bytes, run.memory_bytes, TIGHT_PERCENT):
        remarks.append("tight_memory")
    if _has_used(run.elapsed_seconds, run.limit_seconds, TIGHT_PERCENT):
        remarks.append("tight_time")
    remarks += [*cpu_remarks, *memory.remarks]
    if cpus or memory.mib or is_shorter:  # no output can rule out a crash, which may be silent or sent elsewhere
        remarks.append("unseen_crash")
    return Suggestion(cpus, memory.mib, minutes if is_shorter else None, memory.mib_per_cpu, tuple(remarks))


def _more_memory(run: Measurement) -> Suggestion:
    # cgroup v1 forgets a step's memory kill along with the step, so a failure at the limit counts as one.
    is_full = not run.peak_has_cache and _has_used(run.peak_bytes, run.memory_bytes, FULL_PERCENT)
    if not run.out_of_memory and not (run.cut_short and is_full and not is_impossible(run)):
        return Suggestion()
    mib = mib_per_cpu = None
    if run.memory_is_divided and run.mib_per_cpu:
        share = (run.peak_bytes or 0) // MIB * run.mib_per_cpu // max((run.memory_bytes or 0) // MIB, 1)
        mib_per_cpu = _mib_after_kill(run.mib_per_cpu * MIB, share * MIB if run.memory_bytes else 0)
    elif run.memory_bytes:
        mib = _mib_after_kill(run.memory_bytes, run.peak_bytes or 0)
    return Suggestion(mib=mib, mib_per_cpu=mib_per_cpu, remarks=("out_of_memory",))


def _more_time(run: Measurement) -> Suggestion:
    if run.out_of_time and is_idle(run):
        return Suggestion(remarks=("idle",))
    if run.out_of_time:
        minutes = _round_minutes(2 * max(run.limit_seconds or 0, run.elapsed_seconds // 60 * 60))
        return Suggestion(minutes=minutes, remarks=("out_of_time",))
    if _is_past_limit(run) and not (run.cut_short and is_idle(run)):
        return Suggestion(minutes=minutes_for(run), remarks=("past_limit",))
    return Suggestion()


def _unless_lowered(run: Measurement) -> Suggestion | None:
    """Return the suggestion for a run from which nothing may be lowered, and None for any other."""
    memory, time = _more_memory(run), _more_time(run)
    if remarks := (*memory.remarks, *time.remarks, *(["impossible"] if is_impossible(run) else [])):
        return memory._replace(minutes=time.minutes, remarks=remarks)
    if run.cut_short:
        return Suggestion(remarks=("cut_short",))
    if run.restarted:
        return Suggestion(remarks=("restarted",))
    if run.signal_seconds and run.limit_seconds and run.elapsed_seconds + _warning_seconds(run) >= run.limit_seconds:
        return Suggestion(remarks=("warned",))
    if run.elapsed_seconds < SHORTEST_RUN_SECONDS:
        return Suggestion(remarks=("too_short",))
    return None


def may_lower(run: Measurement) -> bool:
    """Tell whether the run was whole, ended well and can be believed, so that it shows what the job needs."""
    return _unless_lowered(run) is None


def suggest(run: Measurement) -> Suggestion:
    found = _unless_lowered(run) or _after_success(run)
    remarks = list(found.remarks)
    if found.mib and run.memory_is_per_cpu:
        remarks.append("replaces_mem_per_cpu")
    if found.cpus_per_task or (found.mib and found.mib * MIB < (run.memory_bytes or 0)):
        remarks.append("counts_in_script")
    if found.minutes and not run.out_of_time and run.signal_seconds is None:
        remarks.append("unknown_signal")
    return found._replace(remarks=tuple(remarks)) if any(found) else Suggestion(remarks=("no_change",))
