"""Making up requests that may meet a rule, from the facts, texts and numbers that it names."""

from __future__ import annotations

import itertools
import math
import random
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from slurmkit.notation.options import as_word
from slurmkit.site.config import settable
from slurmkit.site.config.rules import Rule

MOST_REQUESTS = 250  # for each rule
_MOST_NUMBERS, MOST_PARTITIONS = 4, 8
_OF_SHAPE = {
    "nodes",
    "tasks",
    "cpus",
    "cpus_per_task",
    "cpus_per_node",
    "gpus",
    "gpus_per_node",
    "gpu_type",
    "exclusive",
}
_OF_MEMORY = {"memory_gb", "memory_per_cpu_gb"}
_OPTION_OF_FACT = {"account": "account", "qos": "qos", "job_name": "job-name", "directory": "chdir"}
_SHAPES = """ntasks=N; cpus-per-task=N; nodes=1-N; gpus=N; gres=gpu:N; exclusive=; ntasks=N gres=gpu:1
    nodes=1-N gres=gpu:1; ntasks=N gpus=1; cpus-per-task=N gpus=1; nodes=N gres=gpu:1; ntasks=N gpus=N
    gpus=1 ntasks-per-gpu=N; mincpus=N gpus=1; gpus=1 exclusive=; sockets-per-node=2 gpus-per-socket=1
    ntasks=N gpus-per-task=1"""
_MEMORIES = "mem=0; mem=NG; mem-per-cpu=NG; mem-per-gpu=NG"

Options = Mapping[str, str]


class Request(NamedTuple):
    command: str
    options: Options

    @property
    def words(self) -> list[str]:
        program = ["job.sh"] if self.command == "sbatch" else ["bash"] if self.command != "salloc" else []
        options = (as_word(name, value) if value else f"--{name}" for name, value in self.options.items())
        return [*self.command.split(), *options, *program]

    def __str__(self) -> str:
        return f"`{shlex.join(self.words)}`"

    def with_options(self, more: Options) -> Request:
        return self._replace(options={**self.options, **more})


def _spelt(patterns: str, numbers: Sequence[int]) -> list[Options]:
    """Return the options of each pattern, with each number in place of its N."""
    texts = (one.replace("N", str(number)) for one in patterns.replace("\n", ";").split(";") for number in numbers)
    return [{}, *(dict(word.split("=", 1) for word in text.split()) for text in dict.fromkeys(texts))]


def numbers_to_try(rule: Rule) -> list[int]:
    """Return numbers that are just past those that the rule names."""
    past = sorted({math.floor(one) + 1 for one in rule.mentions.numbers if 1 <= one < 9999} | {2})
    return past if len(past) <= _MOST_NUMBERS else [*past[: _MOST_NUMBERS - 1], past[-1]]


def _dimensions(rule: Rule, partitions: Sequence[str]) -> Iterator[Sequence[Options]]:
    """Yield the ways to vary each thing that the rule reads or sets."""
    facts, numbers, options = rule.mentions.facts, numbers_to_try(rule), {*rule.mentions.options, *rule.insists_on}
    texts = sorted(rule.mentions.texts)
    named = [text for fact, text in texts if fact == "partition" and (text in partitions or not partitions)]
    names = list(dict.fromkeys([*named, *partitions]))[:MOST_PARTITIONS]
    yield [{}, *({"partition": name} for name in names), *([{"partition": ",".join(names[:2])}] if named else [])]
    for fact, option in _OPTION_OF_FACT.items():
        yield [{}, *({option: text} for of, text in texts if of == fact and text)][:4]
    if facts & (_OF_SHAPE | _OF_MEMORY) or rule.insists_on:
        types = [{"gres": f"gpu:{text}:1,gpu:other:1"} for fact, text in texts if fact == "gpu_type" and text]
        yield [*_spelt(_SHAPES, numbers), *types]
    else:  # a later rule may change such jobs
        yield _spelt("gpus=1; nodes=4; mem=200G", numbers)
    if facts & _OF_MEMORY or any(name.startswith("mem") for name in options):
        yield _spelt(_MEMORIES, numbers)
    if "time_minutes" in facts:
        yield _spelt("time=N", numbers)
    if "constraint" in rule.insists_on:
        yield _spelt("constraint=feature*2", numbers)
    if "array_size" in facts:
        yield _spelt("array=1-N", numbers)


def commands_to_try(rule: Rule) -> list[str]:
    commands = [command for command in settable.JOBS if command in rule.commands] or ["sbatch"]
    if not rule.mentions.facts & {"command", "interactive"}:
        return commands[:1]
    return [*commands, "srun --pty"] if "srun" in commands else commands


def requests_to_try(rule: Rule, partitions: Sequence[str]) -> list[Request]:
    """Return requests that may meet the rule, the simplest first."""
    dimensions: list[Sequence[Any]] = [commands_to_try(rule), *_dimensions(rule, partitions)]
    if math.prod(map(len, dimensions)) <= MOST_REQUESTS:
        picks: list[Sequence[Any]] = list(itertools.product(*dimensions))
    else:
        chance = random.Random(0)
        picks = [
            [chance.choice([one[0], *chance.choices(one, k=3)]) for one in dimensions] for _ in range(MOST_REQUESTS)
        ]
    requests = [Request(command, {k: v for one in parts for k, v in one.items()}) for command, *parts in picks]
    possible = {
        tuple(one.words): one
        for one in requests
        if ("array" not in one.options or one.command == "sbatch")
        and ("mem-per-gpu" not in one.options or any("gpu" in word for word in one.words if "mem-" not in word))
    }
    return sorted(possible.values(), key=lambda one: len(one.options))


def granting_more(partition: Mapping[str, int], number: int) -> Iterator[tuple[str, Options, Options]]:
    """Yield what Slurm grants beyond a request, such a request, and options that ask for it all.

    A rule may allow at most `number` of something.
    """
    whole = {"cpus-per-task": str(partition.get("most_cpus", 1))}
    exclusive = {} if partition.get("gives_whole_nodes") else {"exclusive": ""}
    yield "a whole node", exclusive, whole
    if gpus := partition.get("most_gpus"):
        yield "a whole node", {"gpus": "1", **exclusive}, {"gpus": str(gpus), **whole}
    if (threads := partition.get("cpus_per_core", 1)) > 1:
        whole = {"cpus-per-task": str(threads)}
        for gpus_option in ({}, {"gpus": "1"}):
            yield "a whole core", {"mem-per-cpu": f"{number}G", **gpus_option}, whole
            yield "a whole core", {"nodes": "1", "ntasks": str(number), "hint": "nomultithread", **gpus_option}, whole
    if mib := partition.get("most_mib_per_cpu"):
        yield (
            "CPUs for its memory",
            {"mem-per-cpu": f"{mib * (number + 1)}M"},
            {"cpus-per-task": str(number + 1), "mem-per-cpu": f"{mib}M"},
        )
