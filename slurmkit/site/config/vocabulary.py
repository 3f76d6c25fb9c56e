"""The facts and functions that a rule's expressions may name, and the record of those that they do name."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from slurmkit.escaping import quoted
from slurmkit.notation.options import all_option_names, options_of
from slurmkit.notation.releases import NEWEST
from slurmkit.site.config.tables import nearest
from slurmkit.site.config.values import (
    NUMBER,
    TEXT,
    TRUTH,
)

FACTS = {
    **dict.fromkeys("command user partition account qos job_name directory gpu_type".split(), TEXT),
    **dict.fromkeys("nodes tasks cpus cpus_per_task cpus_per_node gpus gpus_per_node".split(), NUMBER),
    **dict.fromkeys("memory_gb memory_per_cpu_gb time_minutes array_size".split(), NUMBER),
    **dict.fromkeys(("exclusive", "interactive"), TRUTH),
}
FROM_THE_CLUSTER = frozenset({"partition", "time_minutes", "memory_gb", "memory_per_cpu_gb"})  # if a job gives none
EXAMPLES = {
    "given": 'given("time")',
    "option": 'option("constraint")',
    "in_group": 'in_group("staff")',
    "matches": 'matches(partition, "gpu*")',
    "part": 'part(directory, "/", 2)',
    "licenses": 'licenses("matlab")',
    "min": "min(gpus, 4)",
    "max": "max(gpus, 1)",
    "ceil": "ceil(memory_gb / 4)",
}
RESERVED_NAMES = frozenset({*FACTS, *EXAMPLES, "true", "false"})
IN_LOWER_CASE = ("account", "qos")  # Slurm takes these in any case
# What people call a fact, where its spelling would not lead them to it.
SYNONYMS = {"mem": "memory_gb", "time": "time_minutes", "ntasks": "tasks", "name": "job_name"}


@dataclass
class Mentions:
    """The names that a rule's expressions spell out."""

    commands: set[str] = field(default_factory=set)
    partitions: set[str] = field(default_factory=set)  # as patterns of matches()
    groups: set[str] = field(default_factory=set)
    facts: set[str] = field(default_factory=set)
    options: set[str] = field(default_factory=set)
    option_values: set[str] = field(default_factory=set)  # the options whose value it reads
    texts: set[tuple[str, str]] = field(default_factory=set)  # each with the fact that it is compared with
    numbers: set[float] = field(default_factory=set)


class Scope(NamedTuple):
    """What a rule's expressions may name, and where to note what they do name."""

    values: Mapping[str, Any]
    mentions: Mentions


def no_such_option(name: str) -> str:
    by_letter = {option.letter: option.name for option in options_of("sbatch", NEWEST).values()}
    right = by_letter.get(name.lstrip("-") or "?") or nearest(name.lstrip("-"), all_option_names())
    return f'Slurm has no option {quoted(name)}; did you mean "{right}"?'
