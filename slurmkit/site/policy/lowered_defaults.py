"""Finding the defaults that give a job less time or memory than Slurm gives it without the policy."""

from __future__ import annotations

import functools
import math
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple

from slurmkit.findings import Finding
from slurmkit.notation.options import MEMORY_OPTIONS, all_option_names, as_word
from slurmkit.notation.releases import Release
from slurmkit.notation.sizes import format_slurm_memory
from slurmkit.notation.times import format_duration
from slurmkit.site.config.settable import OPTIONS
from slurmkit.site.config.settings import Settings
from slurmkit.site.config.vocabulary import FACTS
from slurmkit.site.filters.render import DEFAULTS
from slurmkit.site.filters.validate import simulator_of_facts, simulator_of_rules
from slurmkit.site.simulator import Simulator, Submission
from slurmkit.site.users import User

_OPTIONS = ("time", *MEMORY_OPTIONS)
_COMMANDS = ("sbatch", "srun", "salloc", "srun --pty")
_ALL_BUT_THE_PLACE = frozenset(
    {*FACTS, *(f"--{name}" for name in all_option_names())} - {"command", "interactive", "partition", "--partition"}
)


class _Default(NamedTuple):
    """A default that the policy gives a job."""

    rule: str
    option: str
    value: str
    command: str
    others: Mapping[str, str]  # the job's other options, once the policy has run
    job: str | None  # in words; None if no sample job met the rule's condition


def _samples(settings: Settings) -> Iterator[Submission]:
    """Yield plain jobs first, so that a warning shows the simplest one."""
    partitions = settings.cluster["partitions"]
    for shape in ("", "--gpus=1", "--nodes=2", "--cpus-per-task={}"):
        for name, partition in [
            ("", partitions.get(settings.cluster.get("default_partition"), {})),
            *partitions.items(),
        ]:
            if shape != "--gpus=1" or not name or partition.get("most_gpus"):
                options = [f"--partition={name}"] if name else []
                options += shape.format(partition.get("most_cpus", 1)).split()
                for command in _COMMANDS:
                    yield Submission([*command.split(), *options, "program"], user=User("user", frozenset()))


def _of_samples(settings: Settings, release: Release) -> Iterator[_Default]:
    simulator, insists = simulator_of_rules(settings, release), {rule.name: rule.insists_on for rule in settings.rules}
    for submission in [*_samples(settings), *(test.submission_for(release) for test in settings.tests if not test.job)]:
        outcome, job = simulator.submit(submission), f"`{shlex.join(submission.words)}`"
        for added, options in zip(() if outcome.refused else outcome.added, outcome.options):
            for option in (name for name in _OPTIONS if name in added):
                if option not in insists.get(rule := outcome.set_by[option], ()):
                    others = {name: value for name, value in options.items() if name != option}
                    yield _Default(rule, option, added[option], submission.words[0], others, job)


def _of_other_jobs(settings: Settings, release: Release, seen: set[str]) -> Iterator[_Default]:
    """Yield the fixed defaults of the rules that no sample met, in each partition where they may apply."""
    for rule in settings.rules:
        fixed = {name: value for name in _OPTIONS if isinstance(value := rule.options.get(name), str)}
        if rule.name in seen or not (fixed := {name: fixed[name] for name in fixed if name not in rule.insists_on}):
            continue
        simulator = simulator_of_rules(replace(settings, rules=(rule,), enforce=False), release)
        for name in settings.cluster["partitions"]:
            for command, *flags in map(str.split, _COMMANDS):
                words = [command, *flags, f"--partition={name}", "program"]
                outcome = simulator.submit(Submission(words, user=User(None), unrecorded=_ALL_BUT_THE_PLACE))
                if rule.name in outcome.undecided:
                    others = {"partition": str(rule.options.get("partition") or name)}
                    others |= {"pty": "set"} if flags else {}
                    yield from (_Default(rule.name, *pair, command, others, None) for pair in fixed.items())


class _Slurm:
    """What a job gets from Slurm alone."""

    def __init__(self, settings: Settings, release: Release) -> None:
        # A QOS may lower MaxTime for some jobs, and the warning is for the others.
        cluster = {**settings.cluster, "has_no_limits": True}
        bare = Settings(cluster=cluster, node_gpus=settings.node_gpus)
        self._simulator: Simulator = simulator_of_facts(bare, release)
        self._bounds = functools.cache(self._bounds_of)

    def _bounds_of(self, fact: str, *words: str) -> tuple[float, float] | None:
        submission = Submission(["sbatch", *words, "program"], user=User("user", frozenset()))
        found = self._simulator.facts(submission, [fact])[0][fact]
        if isinstance(found, (int, float)):
            return found, found
        return (found[0], found[1]) if isinstance(found, list) else None

    def compare(self, default: _Default) -> tuple[float, float] | None:
        """Return the minutes or GiB that the job gets with the default and without it, if that is surely more."""
        fact = "time_minutes" if default.option == "time" else "memory_gb"
        words = [as_word(name, value) for name, value in default.others.items() if name in OPTIONS]
        ours, slurms = (self._bounds(fact, *words, *own) for own in ([as_word(default.option, default.value)], []))
        return (ours[1], slurms[0]) if ours and slurms and ours[1] < slurms[0] else None


def _amount(option: str, number: float) -> str:
    if option != "time":
        return format_slurm_memory(round(number * 1024))
    return "unlimited time" if number == math.inf else format_duration(timedelta(minutes=number))


def _finding(default: _Default, ours: float, slurms: float, partitions: list[str]) -> Finding:
    place = "[[defaults]]" if default.rule == DEFAULTS else f"rule {default.rule}"
    where = f"partition{'s' if partitions[1:] else ''} {', '.join(partitions)}"
    job = f"so {default.job} gets" if default.job else "so a job that it applies to may get"
    message = (
        f"{place} sets {as_word(default.option, default.value)}, {job} {_amount(default.option, ours)}, "
        f"where Slurm gives it {_amount(default.option, slurms)} in {where}"
    )
    return Finding("lowers_default", message, "raise it, or see with `slurmkit policy replay` which jobs would fail")


def lowered_defaults(settings: Settings, release: Release) -> list[Finding]:
    """Warn of each default that is below Slurm's own. There are no warnings if the cluster is not known."""
    if not settings.cluster.get("partitions") or not (settings.rules or settings.defaults):
        return []
    defaults = list(_of_samples(settings, release))
    defaults += _of_other_jobs(settings, release, {default.rule for default in defaults})
    slurm, first = _Slurm(settings, release), {}
    for default in defaults:
        partition = default.others.get("partition") or settings.cluster.get("default_partition", "")
        if (key := (default.rule, default.option, partition)) not in first and (amounts := slurm.compare(default)):
            # A forgotten shell should end, so it is no fault to give one a limit where Slurm gives none.
            is_interactive = default.command == "salloc" or "pty" in default.others
            if not (is_interactive and amounts[1] == math.inf):
                first[key] = default, amounts
    alike: dict[object, tuple[_Default, float, float, list[str]]] = {}
    for (rule, option, partition), (default, amounts) in first.items():
        alike.setdefault((rule, option, default.value, amounts), (default, *amounts, []))[3].append(partition)
    return [_finding(*each) for each in alike.values()]
