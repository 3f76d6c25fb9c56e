"""Looking for a request that gets past a refusal or a cap, because the rule cannot tell or cannot act."""

from __future__ import annotations

import itertools
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from slurmkit.findings import Finding
from slurmkit.notation.options import as_word
from slurmkit.notation.releases import Release
from slurmkit.notation.updates import OPTION_OF_KEY, update_words
from slurmkit.site.config import settable
from slurmkit.site.config.rules import Rule
from slurmkit.site.config.settings import Settings
from slurmkit.site.filters.validate import simulator_of_rules
from slurmkit.site.policy.requests_to_try import (
    MOST_PARTITIONS,
    Request,
    commands_to_try,
    granting_more,
    numbers_to_try,
    requests_to_try,
)
from slurmkit.site.simulator import Outcome, Simulator, Submission
from slurmkit.site.users import User
from slurmkit.slurm.sacctmgr import USUAL_QOS

KIND = "can_be_passed"
_REFUSE_UNKNOWN = 'give the rule unknown = "refuse", if such {}'
_GRANTED = {"cpus", "cpus_per_node", "gpus", "gpus_per_node", "memory_gb"}
# What other rules often want of a job, and so may refuse it for.
_WANTED: Sequence[Mapping[str, str]] = (
    {},
    {"time": "1"},
    {"account": "a"},
    {"mem": "1M"},
    {"time": "1", "account": "a"},
    {"time": "1", "account": "a", "gpus": "1"},
    {"time": "1", "account": "a", "mem": "1M"},
)
_UPDATED = set(OPTION_OF_KEY.values()) - {"time"}  # a user can only lower that
_HIDDEN_FROM_UPDATES = {"constraint", "exclude"}  # a constraint must also join --prefer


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
        has_memory = any(name.startswith("mem") for name in request.options)
        for wanted in (one for one in _WANTED if not (has_memory and "mem" in one)):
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
        for name in [name for name in names if name in self.partitions][:MOST_PARTITIONS]:
            for number in numbers_to_try(self.rule):
                for more, asked, granted in granting_more(self.partitions.get(name, {}), number - 1):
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

    def has_updates_to_try(self) -> bool:
        """One unknown fact is enough to print, but an option that the job's record hides is another way."""
        return "update" not in self.ways or (
            bool(_HIDDEN_FROM_UPDATES.intersection(self.rule.insists_on)) and not self.rule.needs_client
        )

    def try_updates(self, request: Request) -> None:
        for name in sorted(request.options.keys() & _UPDATED):
            words = update_words({name: request.options[name]})
            if "array" in request.options:
                words[2] += "_[{}]".format(request.options["array"])
            for job, _ in itertools.chain(*map(self.accepted, self.earlier_jobs(request, name))):
                if not (outcome := self.run(words, updated_job=job.words[1:])).refused and self.gaps(outcome):
                    fix = _REFUSE_UNKNOWN.format("updates must not be made")
                    way = outcome.passed.get(self.rule.name, "update")
                    shown = job.with_options({"prefer": "feature"}) if way.startswith("--prefer") else job
                    self.keep([way], f"{shown}, and then `{shlex.join(words)}`,", self.why(outcome), fix)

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
        for request in requests_to_try(rule, list(self.partitions)):
            outcome = self.run(request.words)
            for failure in outcome.failures:
                if failure.rule == rule.name and not rule.needs_client:
                    self.keep(["error"], str(request), failure.message, "correct the rule")
                if "too long" in failure.message:  # and so would each of the other requests
                    return self.found
            if enforce:
                self.try_without_filter(request, outcome)
            if enforce and request.command == "sbatch" and self.has_updates_to_try() and self.acts(outcome):
                self.try_updates(request)
            for whole, its_outcome in self.accepted(request) if outcome.refused else [(request, outcome)]:
                self.try_submission(whole, its_outcome)
        if self.partitions and rule.mentions.facts & _GRANTED:
            for command in commands_to_try(rule):
                self.try_grants(command)
        return self.found


def ways_round(settings: Settings, release: Release) -> list[Finding]:
    limits = [rule for rule in settings.rules if rule.is_a_limit and rule.is_for(release)]
    if not limits:
        return []
    simulator = simulator_of_rules(settings, release)
    return [finding for rule in limits for finding in _Search(rule, settings, simulator).findings()]
