"""Looking for a request that gets past a refusal or a cap, because the rule cannot tell or cannot act."""

from __future__ import annotations

import itertools
import math
import random
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from slurmkit.findings import Finding
from slurmkit.notation.options import as_word
from slurmkit.notation.releases import Release
from slurmkit.notation.updates import OPTION_OF_KEY, update_words
from slurmkit.site.config import settable
from slurmkit.site.config.rules import Rule
from slurmkit.site.config.settings import Settings
from slurmkit.site.filters.validate import simulator_of_rules
from slurmkit.site.simulator import Outcome, Simulator, Submission
from slurmkit.site.users import User
from slurmkit.slurm.sacctmgr import USUAL_QOS

KIND = "can_be_passed"
MOST_REQUESTS = 250  # for each rule
_MOST_NUMBERS, _MOST_PARTITIONS = 4, 8
_REFUSE_UNKNOWN = 'give the rule unknown = "refuse", if such {}'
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
_GRANTED = {"cpus", "cpus_per_node", "gpus", "gpus_per_node", "memory_gb"}
_OPTION_OF_FACT = {"account": "account", "qos": "qos", "job_name": "job-name", "directory": "chdir"}
_SHAPES = """ntasks=N; cpus-per-task=N; nodes=1-N; gpus=N; gres=gpu:N; exclusive=; ntasks=N gres=gpu:1
    nodes=1-N gres=gpu:1; ntasks=N gpus=1; cpus-per-task=N gpus=1; nodes=N gres=gpu:1; ntasks=N gpus=N
    gpus=1 ntasks-per-gpu=N; mincpus=N gpus=1; gpus=1 exclusive=; sockets-per-node=2 gpus-per-socket=1
    ntasks=N gpus-per-task=1"""
_MEMORIES = "mem=0; mem=NG; mem-per-cpu=NG; mem-per-gpu=NG"
# What other rules often want of a job, and so may refuse it for.
_WANTED: Sequence[Mapping[str, str]] = (
    {},
    {"time": "1"},
    {"account": "a"},
    {"time": "1", "account": "a"},
    {"time": "1", "account": "a", "gpus": "1"},
)
_UPDATED = set(OPTION_OF_KEY.values()) - {"time"}  # a user can only lower that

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


def _numbers(rule: Rule) -> list[int]:
    """Return numbers that are just past those that the rule names."""
    past = sorted({math.floor(one) + 1 for one in rule.mentions.numbers if 1 <= one < 9999} | {2})
    return past if len(past) <= _MOST_NUMBERS else [*past[: _MOST_NUMBERS - 1], past[-1]]


def _dimensions(rule: Rule, partitions: Sequence[str]) -> Iterator[Sequence[Options]]:
    """Yield the ways to vary each thing that the rule reads or sets."""
    facts, numbers, options = rule.mentions.facts, _numbers(rule), {*rule.mentions.options, *rule.insists_on}
    texts = sorted(rule.mentions.texts)
    named = [text for fact, text in texts if fact == "partition" and (text in partitions or not partitions)]
    names = list(dict.fromkeys([*named, *partitions]))[:_MOST_PARTITIONS]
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
    if "array_size" in facts:
        yield _spelt("array=1-N", numbers)


def _commands(rule: Rule) -> list[str]:
    commands = [command for command in settable.JOBS if command in rule.commands] or ["sbatch"]
    if not rule.mentions.facts & {"command", "interactive"}:
        return commands[:1]
    return [*commands, "srun --pty"] if "srun" in commands else commands


def _requests(rule: Rule, partitions: Sequence[str]) -> list[Request]:
    """Return requests that may meet the rule, the simplest first."""
    dimensions: list[Sequence[Any]] = [_commands(rule), *_dimensions(rule, partitions)]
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


def _granting_more(partition: Mapping[str, int], number: int) -> Iterator[tuple[str, Options, Options]]:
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


class _Search:
    """The search for the ways round one rule. It keeps the simplest request of each way."""

    def __init__(self, rule: Rule, settings: Settings, simulator: Simulator) -> None:
        self.rule, self.settings, self.simulator = rule, settings, simulator
        self.partitions = settings.cluster.get("partitions", {})
        self.ways: set[str] = set()
        self.found: list[Finding] = []
        self.user = User("user", frozenset(), "account", USUAL_QOS if settings.cluster.get("has_no_sole_qos") else None)

    def run(self, words: Sequence[str], **how: Any) -> Outcome:
        return self.simulator.submit(Submission(words, user=self.user, directory="/home/user", **how))

    def acts(self, outcome: Outcome) -> bool:
        return self.rule.name in outcome.refused_by | outcome.changed_by

    def keep(self, ways: Collection[str], request: str, why: str, fix: str) -> None:
        if not self.ways.issuperset(ways):
            self.ways.update(ways)
            self.found.append(
                Finding(KIND, f"{request} gets past rule {self.rule.name}, since {why}", fix, level="note")
            )

    def gaps(self, outcome: Outcome) -> set[str]:
        """Return the facts that the rule could not tell, or the reason why it could not act."""
        reason = outcome.passed.get(self.rule.name)
        return {reason} if reason else outcome.undecided.get(self.rule.name, set())

    def why(self, outcome: Outcome) -> str:
        reason = outcome.passed.get(self.rule.name)
        return (
            f"the rule must set {reason}" if reason else f"the rule cannot tell {', '.join(sorted(self.gaps(outcome)))}"
        )

    def accepted(self, request: Request) -> Iterator[tuple[Request, Outcome]]:
        """Yield the request, with what other rules want of it, if they then accept it."""
        for wanted in _WANTED:
            whole = request._replace(options={**wanted, **request.options})
            if not (outcome := self.run(whole.words)).refused:
                yield whole, outcome
            if not outcome.refused or self.rule.name in outcome.refused_by:
                return

    def try_submission(self, request: Request, outcome: Outcome) -> None:
        if gaps := self.gaps(outcome):
            self.keep(gaps, str(request), self.why(outcome), _REFUSE_UNKNOWN.format("jobs must not run"))
        later = {name: value for name, value in outcome.added[0].items() if name not in self.rule.mentions.options}
        setters = {setter for name, setter in outcome.set_by.items() if name in later} - {self.rule.name}
        if gaps or self.acts(outcome) or self.ways.issuperset(setters):
            return
        if self.acts(self.run(request.with_options(later).words)):
            changes = " ".join(as_word(name, value) for name, value in later.items())
            first = " and ".join(sorted(setters))
            self.keep(setters, str(request), f"it gets {changes} only afterwards", f"put {first} before it")

    def try_grants(self, command: str) -> None:
        """Slurm may grant more than a job asks for."""
        named = [text for fact, text in sorted(self.rule.mentions.texts) if fact == "partition"]
        names = dict.fromkeys([self.settings.cluster.get("default_partition", ""), *named, *self.partitions])
        for name in [name for name in names if name in self.partitions][:_MOST_PARTITIONS]:
            for number in _numbers(self.rule):
                for more, asked, granted in _granting_more(self.partitions.get(name, {}), number - 1):
                    request = Request(command, {"partition": name, **asked})
                    for whole, outcome in () if more in self.ways else self.accepted(request):
                        if not self.acts(outcome) and self.acts(self.run(whole.with_options(granted).words)):
                            fix = "refuse such jobs in another rule, or put the limit in a QOS"
                            self.keep([more], str(whole), f"Slurm grants it {more}", fix)

    def try_without_filter(self, request: Request, with_filter: Outcome) -> None:
        """Whatever only the filter knows, a user's own filter can deny."""
        if "client" in self.ways or self.gaps(with_filter):
            return
        if self.gaps(outcome := self.run(request.words, has_filter=False)):
            fix = "write the rule with what the controller knows, or put the limit in a partition or a QOS"
            self.keep(["client"], f"{request} from a client with another filter", self.why(outcome), fix)

    def earlier_jobs(self, request: Request, name: str) -> Iterator[Request]:
        """Yield the jobs that become this request when an update gives them the option."""
        without = request._replace(options={key: value for key, value in request.options.items() if key != name})
        yield without
        named = [text for fact, text in sorted(self.rule.mentions.texts) if fact == name == "partition"]
        yield from (without.with_options({name: text}) for text in named)

    def try_updates(self, request: Request) -> None:
        for name in sorted(request.options.keys() & _UPDATED):
            words = update_words({name: request.options[name]})
            for job, _ in itertools.chain(*map(self.accepted, self.earlier_jobs(request, name))):
                if not (outcome := self.run(words, updated_job=job.words[1:])).refused and self.gaps(outcome):
                    fix = _REFUSE_UNKNOWN.format("updates must not be made")
                    self.keep(["update"], f"{job}, and then `{shlex.join(words)}`,", self.why(outcome), fix)

    def findings(self) -> list[Finding]:
        rule, enforce = self.rule, self.settings.enforce
        if rule.skippable:
            self.keep(
                ["skip"], f"SLURMKIT_POLICY_SKIP={rule.name}", "it is skippable", "take that out, if it must hold"
            )
            return self.found
        if enforce and rule.needs_client:
            why = "it reads files or variables, which it cannot do in the controller"
            self.keep(["client", "update"], "a client with no filter", why, "put its data in [values]")
        elif enforce and settable.STEP in rule.commands:
            why = "the controller's Lua sees no steps"
            self.keep(["step"], "an srun with no filter, inside a job,", why, "put the limit on the job")
        for request in _requests(rule, list(self.partitions)):
            outcome = self.run(request.words)
            for failure in outcome.failures:
                if failure.rule == rule.name and not rule.needs_client:
                    self.keep(["error"], str(request), failure.message, "correct the rule")
                if "too long" in failure.message:  # and so would each of the other requests
                    return self.found
            if enforce:
                self.try_without_filter(request, outcome)
            if enforce and request.command == "sbatch" and "update" not in self.ways and self.acts(outcome):
                self.try_updates(request)
            for whole, its_outcome in self.accepted(request) if outcome.refused else [(request, outcome)]:
                self.try_submission(whole, its_outcome)
        if self.partitions and rule.mentions.facts & _GRANTED:
            for command in _commands(rule):
                self.try_grants(command)
        return self.found


def ways_round(settings: Settings, release: Release) -> list[Finding]:
    limits = [rule for rule in settings.rules if rule.is_a_limit and rule.is_for(release)]
    if not limits:
        return []
    simulator = simulator_of_rules(settings, release)
    return [finding for rule in limits for finding in _Search(rule, settings, simulator).findings()]
