"""What a policy would have done to past submissions, rule by rule."""

from __future__ import annotations

import math
import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

from slurmkit.notation.options import COMMANDS, as_word
from slurmkit.notation.releases import Release
from slurmkit.site.config.rules import CHANGE
from slurmkit.site.config.settings import Settings
from slurmkit.site.filters.render import active_rules
from slurmkit.site.replay.history import PastJob
from slurmkit.site.replay.savings import Saving
from slurmkit.site.replay.would_fail import Harm
from slurmkit.site.simulator import Outcome, Submission

CHANGED, WARNED, REFUSED, COULD_NOT_TELL = "changed", "warned", "refused", "could_not_tell"
WOULD_FAIL, MAY_FAIL = "would_fail", "may_fail"
EXAMPLES_OF_EACH_OUTCOME = 3
_LONGEST_EXAMPLE = 300
_NEEDS_VARIABLES = "inherited_variables"  # which Slurm does not keep
_AS_TYPED = "the options as typed"


@dataclass
class Example:
    job_id: int
    user: str
    outcome: str
    command: str
    detail: str


@dataclass
class RuleReport:
    name: str
    changed: int = 0
    warned: int = 0
    refused: int = 0
    could_not_tell: int = 0
    would_fail: int = 0
    """The jobs that completed, and would have been killed under what it set."""
    may_fail: int = 0
    """Those of which accounting cannot tell that. The notes say why."""
    reserved_cpu_hours_saved: float = 0.0
    memory_gb_hours_saved: float = 0.0
    """Both are of the jobs that completed, less those that would fail."""
    users: list[str] = field(default_factory=list)
    """Those whose jobs it would have changed, warned or refused, the most affected first."""
    examples: list[Example] = field(default_factory=list)
    unknown: Counter[str] = field(default_factory=Counter)
    """For each fact or --option that kept it from deciding, the number of jobs."""


@dataclass
class ReplayReport:
    """This record is `slurmkit policy replay --json`."""

    since: str
    jobs: int = 0
    sources: dict[str, int] = field(default_factory=lambda: {"submit_line": 0, "recorded_request": 0, "queue": 0})
    changed: int = 0
    warned: int = 0
    refused: int = 0
    would_fail: int = 0
    outside_rollout: int = 0
    rules: list[RuleReport] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _verdicts(outcome: Outcome) -> dict[str, set[str]]:
    """By rule, what it did."""
    verdicts: dict[str, set[str]] = {}
    for verdict, rules in ((CHANGED, outcome.changed_by), (WARNED, outcome.warned_by), (REFUSED, outcome.refused_by)):
        for rule in rules:
            verdicts.setdefault(rule, set()).add(verdict)
    return verdicts


def _detail(rule: str, verdict: str, outcome: Outcome) -> str:
    if verdict != CHANGED:
        return next(finding.message for finding in outcome.findings if finding.kind == rule)
    changes = [
        as_word(name, value)
        for added in outcome.added
        for name, value in added.items()
        if outcome.set_by.get(name) == rule
    ]
    return " ".join(changes) or "a later rule changed it again"


class Tally:
    """Counts what the rules do to some jobs. Those of several processes add up."""

    def __init__(self, settings: Settings, release: Release, since: str = "") -> None:
        self.report = report = ReplayReport(since)
        rules = [rule for rule in active_rules(settings, release) if set(rule.commands) & set(COMMANDS)]
        report.rules = [RuleReport(rule.name) for rule in rules if rule.name != _NEEDS_VARIABLES]
        self.rules = {rule.name: rule for rule in report.rules}
        self.jobs_of_users = {name: Counter[str]() for name in self.rules}
        # The built-in warnings are about how options were spelt, which a recorded request does not show.
        self.about_spelling = [rule.name for rule in rules if not rule.is_sites and rule.level != CHANGE]
        self.doubts = Counter[tuple[str, str]]()  # by rule and reason, the jobs that may fail
        self.counts_memory = False  # whether a job would fail for want of it
        self._last_example: dict[tuple[str, str], int] = {}  # by rule and verdict, once those have enough

    def _keep_examples(self, rule: RuleReport, examples: list[Example]) -> None:
        """sacct's order changes from call to call, so the examples are the jobs with the lowest ids."""
        kept: dict[str, list[Example]] = {}
        for example in sorted([*rule.examples, *examples], key=lambda example: example.job_id):
            if len(alike := kept.setdefault(example.outcome, [])) < EXAMPLES_OF_EACH_OUTCOME:
                alike.append(example)
        rule.examples = sorted(chain(*kept.values()), key=lambda example: (example.job_id, example.outcome))
        for verdict, alike in kept.items():
            if len(alike) == EXAMPLES_OF_EACH_OUTCOME:
                self._last_example[rule.name, verdict] = alike[-1].job_id

    def _count(self, name: str, verdict: str, job: PastJob, submission: Submission, detail: Callable[[], str]) -> None:
        rule, first = self.rules[name], job.components[0]
        setattr(rule, verdict, getattr(rule, verdict) + 1)
        if (job_id := first.leading_id) < self._last_example.get((name, verdict), math.inf):
            command = first.submit_line or shlex.join(submission.words)
            self._keep_examples(rule, [Example(job_id, first.user, verdict, command[:_LONGEST_EXAMPLE], detail())])

    def add(self, job: PastJob, submission: Submission, outcomes: list[Outcome]) -> None:
        """`outcomes` has one for each command that could have submitted the job."""
        source = "recorded_request" if submission.unrecorded else "submit_line"
        self.report.jobs += 1
        self.report.sources["queue" if job.is_from_queue else source] += 1
        if outcomes[0].left_alone:
            self.report.outside_rollout += 1
            return
        verdicts, *others = map(_verdicts, outcomes)
        unknown: dict[str, set[str]] = {}
        for outcome in outcomes:
            for name, facts in outcome.undecided.items():
                unknown.setdefault(name, set()).update(facts)
            for failure in outcome.failures:
                for name in [failure.rule] if failure.rule else self.rules:
                    unknown.setdefault(name, set()).add(failure.message)
        for other in others:
            for name in {*verdicts, *other}:
                if verdicts.get(name) != other.get(name):
                    unknown.setdefault(name, set()).add("command")
                    verdicts.pop(name, None)
        for name in self.about_spelling if submission.unrecorded else ():
            unknown[name] = {_AS_TYPED}
            verdicts.pop(name, None)

        verdicts.pop(_NEEDS_VARIABLES, None)
        for name, of_rule in verdicts.items():
            self.jobs_of_users[name][job.components[0].user] += 1
            for verdict in sorted(of_rule):
                self._count(name, verdict, job, submission, partial(_detail, name, verdict, outcomes[0]))
        for name in self.rules.keys() & unknown.keys() - verdicts.keys():
            self.rules[name].unknown.update(unknown[name])
            self._count(name, COULD_NOT_TELL, job, submission, partial(", ".join, sorted(unknown[name])))
        for verdict in set().union(*verdicts.values()):
            setattr(self.report, verdict, getattr(self.report, verdict) + 1)

    def add_harms(self, job: PastJob, submission: Submission, harms: Iterable[Harm]) -> None:
        """Count a job once for each rule, however many of its tasks or components that rule would kill."""
        worst: dict[str, Harm] = {}
        for harm in sorted(harms, key=lambda harm: (harm.doubt or "", harm.is_memory, harm.detail)):
            worst.setdefault(harm.rule, harm)
        for harm in worst.values():
            self._count(harm.rule, MAY_FAIL if harm.doubt else WOULD_FAIL, job, submission, partial(str, harm.detail))
            self.doubts.update([(harm.rule, harm.doubt)] if harm.doubt else [])
        self.counts_memory |= any(harm.is_memory and not harm.doubt for harm in worst.values())
        self.report.would_fail += any(not harm.doubt for harm in worst.values())

    def add_savings(self, savings: Iterable[Saving]) -> None:
        for saving in savings:
            self.rules[saving.rule].reserved_cpu_hours_saved += saving.reserved_cpu_hours
            self.rules[saving.rule].memory_gb_hours_saved += saving.memory_gb_hours

    def notes_on_doubts(self) -> Iterator[str]:
        for (rule, doubt), count in sorted(self.doubts.items()):
            yield f"Jobs that may fail under {rule}, and are not in would_fail: {count}, since {doubt}."

    def merge(self, other: Tally) -> None:
        _add_counts(self.report, other.report)
        self.doubts.update(other.doubts)
        self.counts_memory |= other.counts_memory
        for source, count in other.report.sources.items():
            self.report.sources[source] += count
        for name, rule in self.rules.items():
            _add_counts(rule, other.rules[name])
            rule.unknown.update(other.rules[name].unknown)
            self._keep_examples(rule, other.rules[name].examples)
            self.jobs_of_users[name].update(other.jobs_of_users[name])

    def finish(self) -> ReplayReport:
        for name, counts in self.jobs_of_users.items():
            rule = self.rules[name]
            rule.users = sorted(counts, key=lambda user: (-counts[user], user))
            rule.reserved_cpu_hours_saved = round(rule.reserved_cpu_hours_saved, 6)
            rule.memory_gb_hours_saved = round(rule.memory_gb_hours_saved, 6)
        return self.report


def _add_counts(total: ReplayReport | RuleReport, part: ReplayReport | RuleReport) -> None:
    for name, count in vars(part).items():
        if isinstance(count, (int, float)):
            setattr(total, name, getattr(total, name) + count)
