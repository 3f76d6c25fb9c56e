"""Whether a job that completed would have been killed under the time, memory or signal that a rule gave it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple

from slurmkit.model.advice import EARLY_SIGNAL_SECONDS
from slurmkit.model.defaults import ClusterDefaults
from slurmkit.model.job import Job
from slurmkit.model.peaks import Sampling, fullest_node_bytes, tasks_if_even
from slurmkit.notation import whole_number
from slurmkit.notation.options import MEMORY_OPTIONS, as_word
from slurmkit.notation.signal_names import signal_name
from slurmkit.notation.sizes import MIB, format_bytes, format_slurm_memory, parse_slurm_memory
from slurmkit.notation.times import format_duration, parse_duration, whole_minutes
from slurmkit.notation.warning_signal import parse_warning_signal
from slurmkit.site.simulator import Outcome

JOB_FIELDS = ("user", "partition", "nodes", "elapsed", "time_limit", "requested", "granted")
STEP_FIELDS = ("nodes", "tasks", "start", "end", "largest_peak_bytes", "smallest_peak_bytes", "summed_peak_bytes")
_CHECK_SECONDS = 30  # how often slurmctld looks at time limits
_COUNTS = set("cpus-per-gpu cpus-per-task gpus gpus-per-node gpus-per-task nodes ntasks ntasks-per-node".split())
_OF_SHAPE = {*_COUNTS, *"exclusive gres hint mincpus oversubscribe partition threads-per-core".split()}
_LIMITING = {"time", "time-min", "signal", "partition", *MEMORY_OPTIONS, *_COUNTS}
_HARMLESS_SIGNALS = ("URG", "CONT", "CHLD")
_FATAL_SIGNALS = ("HUP", "ABRT", "KILL", "ALRM", "TERM", "USR1", "USR2", "XCPU", "PIPE")  # bash outlives INT and QUIT
_SHELL = re.compile(r"#!.*\b(ba|da|k|z)?sh\b")
_MAY_CATCH = re.compile(r"\b(trap|source|exec|eval)\b|(^|[;&|({]|\b(then|do|else))\s*\.\s", re.M)

# Why accounting cannot tell. Each ends a sentence of the report's notes.
HAD_ANOTHER = "they had a limit that neither their command nor Slurm's default gives, which a variable may have set"
NOT_HELD = "they outran their own limit too"
MAY_BE_CUT = "Slurm may cut a time limit to --time-min"
NOT_SAMPLED = "no memory was sampled, or they ended before the first interval"
HAS_CACHE = "their peak is above the new memory, but may count page cache"
ADDS_UP = "their tasks' peaks add up to more than the new memory, but need not have come at one time"
OTHER_SHAPE = "their memory would depend on CPUs or GPUs that are not on record"
OTHER_COUNT = "with other CPUs or GPUs than they asked for, they may be slower or have less memory"
MAY_CATCH = "the signal would have come, and their script or programs may catch it"
MAY_COME_EARLY = "they ended in the minute by which Slurm may send the signal early"


class Harm(NamedTuple):
    rule: str
    detail: str
    doubt: str | None = None  # None if it is certain
    is_memory: bool = False


class Request(NamedTuple):
    """One component of a job, as the policy left it."""

    options: Mapping[str, str]
    set_by: Mapping[str, str]  # the rule behind each option that the policy set
    typed: frozenset[str] | None  # the options that the user typed; None if the job was rebuilt from its record
    script: str | None

    def memory_option(self) -> str | None:
        return next((name for name in MEMORY_OPTIONS if name in self.options), None)

    def rule_for_memory(self) -> str | None:
        if not (name := self.memory_option()):
            return self.set_by.get("partition")
        return self.set_by.get(name)


def setters(outcome: Outcome) -> list[dict[str, str]]:
    """Return for each component the rule that set each option. Empty if none of those can kill a job."""
    if outcome.refused or _LIMITING.isdisjoint(outcome.set_by):
        return []
    return [{name: rule for name, rule in outcome.set_by.items() if name in added} for added in outcome.added]


def _limit(text: str) -> timedelta | None:
    duration = parse_duration(text)
    return timedelta(minutes=whole_minutes(duration)) if duration else None


def new_time_limit(request: Request, run: Job, defaults: ClusterDefaults) -> tuple[str | None, timedelta | None]:
    """Return the rule that decides the job's time limit, if one does, and the limit."""
    if rule := request.set_by.get("time"):
        return rule, _limit(request.options["time"])
    if (rule := request.set_by.get("partition")) and "time" not in request.options:
        return rule, defaults.time_in(request.options["partition"])
    return None, run.time_limit


def _by_time(request: Request, run: Job, defaults: ClusterDefaults) -> Iterator[Harm]:
    rule, limit = new_time_limit(request, run, defaults)
    ran = run.elapsed or timedelta()
    if rule and limit and ran - limit > defaults.over_time and limit < (run.time_limit or timedelta.max):
        doubt = None
        if run.time_limit and ran - run.time_limit - timedelta(seconds=2 * _CHECK_SECONDS) > defaults.over_time:
            doubt = NOT_HELD
        elif request.typed is not None and "time" not in request.typed and not defaults.is_time(run):
            doubt = HAD_ANOTHER
        yield Harm(rule, f"it ran for {format_duration(ran)}, and its limit would be {format_duration(limit)}", doubt)
    if (rule := request.set_by.get("time-min")) and (least := _limit(request.options["time-min"])) and ran > least:
        yield Harm(rule, f"it ran for {format_duration(ran)}, over --time-min={format_duration(least)}", MAY_BE_CUT)


def _why_it_may_survive(name: str, is_for_script: bool, script: str | None) -> str | None:
    is_plain_shell = script and _SHELL.match(script) and not _MAY_CATCH.search(_without_comments(script))
    return None if is_for_script and is_plain_shell and name in _FATAL_SIGNALS else MAY_CATCH


def _without_comments(script: str) -> str:
    return re.sub(r"^[ \t]*#.*", "", script, flags=re.M)


def _by_signal(request: Request, run: Job, defaults: ClusterDefaults) -> Iterator[Harm]:
    if not (rule := request.set_by.get("signal")) or not (warning := parse_warning_signal(request.options["signal"])):
        return
    name = (signal_name(whole_number(warning.signal) or 0) or warning.signal).upper().removeprefix("SIG")
    limit, ran = new_time_limit(request, run, defaults)[1], run.elapsed or timedelta()
    if not limit or name in _HARMLESS_SIGNALS:
        return
    due_seconds = limit.total_seconds() - warning.lead_seconds
    is_trapped = re.search(rf"\btrap\b.*\b(SIG)?{re.escape(name)}\b", _without_comments(request.script or ""), re.I)
    if ran.total_seconds() <= due_seconds - EARLY_SIGNAL_SECONDS or (warning.is_for_script and is_trapped):
        return
    doubt = _why_it_may_survive(name, warning.is_for_script, request.script)
    if ran.total_seconds() <= max(due_seconds, _CHECK_SECONDS):
        doubt = doubt or MAY_COME_EARLY
    signal = as_word("signal", request.options["signal"])
    detail = f"with a limit of {format_duration(limit)}, {signal} would have come in its run of {format_duration(ran)}"
    yield Harm(rule, detail if doubt else f"{detail}, and its script has no trap", doubt)


def new_memory(request: Request, defaults: ClusterDefaults) -> tuple[str, int]:
    """Return the option that decides the job's memory, and its MiB. 0 is no limit, or one that is not known."""
    if name := request.memory_option():
        return name, (parse_slurm_memory(request.options[name]) or 0) // MIB
    return defaults.memory_in(request.options["partition"])


def times_granted(option: str, request: Request, run: Job) -> tuple[int, bool]:
    """Return how many times the run would get a memory option's amount, and whether that count is only a guess."""
    nodes, cpus = max(len(run.nodes), 1), run.granted.tres.get("cpu", 0)
    count = {"mem": nodes, "mem-per-cpu": cpus, "mem-per-gpu": run.granted.gpus}[option]
    return count, option != "mem" and (not count or not _OF_SHAPE.isdisjoint(request.set_by))


def lowers_memory(request: Request, record: Job, defaults: ClusterDefaults) -> bool:
    """Whether its steps are worth reading. A move to a partition with the same default changes nothing."""
    if not request.rule_for_memory() or not (new := new_memory(request, defaults))[1]:
        return False
    return bool(request.memory_option()) or new != defaults.memory_in(record.partition)


def _by_memory(request: Request, run: Job, defaults: ClusterDefaults, sampling: Sampling | None) -> Iterator[Harm]:
    if not (rule := request.rule_for_memory()) or not lowers_memory(request, run, defaults):
        return
    (name, mib), nodes = new_memory(request, defaults), max(len(run.nodes), 1)
    count, is_reshaped = times_granted(name, request, run)
    # Accounting does not record how CPUs were spread, so a node may have had all but one for each other node.
    usual_mib, most_mib = mib * max(count // nodes, 1), mib * max(count - nodes + 1, 1)
    had_mib = run.granted.tres.get("mem", 0)
    if had_mib and mib * count >= had_mib and not is_reshaped:
        return
    limit = f"its memory would be {format_slurm_memory(usual_mib)} on a node"
    # Only one task's peak is known to have been on one node at one time.
    peak = max((step.largest_peak_bytes or 0 for step in run.steps), default=0)
    estimate = fullest_node_bytes(run.steps, tasks_if_even) if sampling else 0
    if not sampling or max(peak, estimate) <= usual_mib * MIB:
        is_brief = sampling and (run.elapsed or timedelta()).total_seconds() < (sampling.interval_seconds or 0)
        if not peak or is_brief or not sampling or sampling.interval_seconds == 0:
            yield Harm(rule, limit, NOT_SAMPLED)
        return
    had_default = defaults.is_memory(run) or run.requested.mib_per_node in defaults.node_sizes_mib
    doubts = (
        (OTHER_SHAPE, is_reshaped),
        (ADDS_UP, peak <= most_mib * MIB),
        (HAS_CACHE, sampling.may_count_cache),
        (HAD_ANOTHER, request.typed is not None and request.typed.isdisjoint(MEMORY_OPTIONS) and not had_default),
        (NOT_HELD, 0 < had_mib * MIB < peak),
    )
    doubt = next((doubt for doubt, applies in doubts if applies), None)
    yield Harm(
        rule, f"it used {format_bytes(estimate if doubt == ADDS_UP else peak)}, and {limit}", doubt, is_memory=True
    )


def _by_count(request: Request) -> Iterator[Harm]:
    for name in _COUNTS.intersection(request.set_by, _COUNTS if request.typed is None else request.typed):
        yield Harm(request.set_by[name], as_word(name, request.options[name]), OTHER_COUNT)


def untold(requests: Sequence[Request], why: str) -> Iterator[Harm]:
    """Yield a doubt for each rule that limits a job whose run could not be read."""
    for request in requests:
        for name in _LIMITING.intersection(request.set_by):
            yield Harm(request.set_by[name], as_word(name, request.options[name]), why)


def harms(request: Request, run: Job, defaults: ClusterDefaults, sampling: Sampling | None) -> Iterator[Harm]:
    """Yield what the rules' options would have done to one completed run: a job, or a task of an array."""
    yield from _by_time(request, run, defaults)
    yield from _by_signal(request, run, defaults)
    yield from _by_memory(request, run, defaults, sampling)
    yield from _by_count(request)
