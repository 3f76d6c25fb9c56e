"""What a policy would have done to past submissions, rule by rule."""

from __future__ import annotations

import contextlib
import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial

from slurmkit.errors import SlurmCommandError
from slurmkit.notation import whole_number
from slurmkit.notation.options import COMMANDS, as_word
from slurmkit.notation.releases import Release
from slurmkit.site.cli_filter.render import active_rules, render
from slurmkit.site.config.rules import CHANGE
from slurmkit.site.config.settings import Settings
from slurmkit.site.replay.history import History, PastJob
from slurmkit.site.replay.rebuild import ClusterDefaults, submissions_of
from slurmkit.site.simulator import Outcome, Simulator, Submission
from slurmkit.slurm.clusters import require_known
from slurmkit.slurm.commands import installed_release
from slurmkit.slurm.controller import connect
from slurmkit.slurm.scontrol import BRIEF_TIMEOUT_SECONDS

CHANGED, WARNED, REFUSED, COULD_NOT_TELL = "changed", "warned", "refused", "could_not_tell"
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


class _Tally:
    def __init__(self, report: ReplayReport, settings: Settings, release: Release) -> None:
        self.report = report
        rules = [rule for rule in active_rules(settings, release) if set(rule.commands) & set(COMMANDS)]
        report.rules = [RuleReport(rule.name) for rule in rules if rule.name != _NEEDS_VARIABLES]
        self.rules = {rule.name: rule for rule in report.rules}
        self.jobs_of_users = {name: Counter[str]() for name in self.rules}
        # The built-in warnings are about how options were spelt, which a recorded request does not show.
        self.about_spelling = [rule.name for rule in rules if not rule.is_sites and rule.level != CHANGE]

    def count(self, name: str, verdict: str, job: PastJob, submission: Submission, detail: Callable[[], str]) -> None:
        rule, first = self.rules[name], job.components[0]
        setattr(rule, verdict, getattr(rule, verdict) + 1)
        # sacct's order changes from call to call, so the examples are the jobs with the lowest ids.
        alike = [example for example in rule.examples if example.outcome == verdict]
        if len(alike) == EXAMPLES_OF_EACH_OUTCOME:
            if alike[-1].job_id <= job.job_id:
                return
            rule.examples.remove(alike[-1])
        command = first.submit_line or shlex.join(submission.words)
        rule.examples.append(Example(job.job_id, first.user, verdict, command[:_LONGEST_EXAMPLE], detail()))
        rule.examples.sort(key=lambda example: example.job_id)

    def add(self, job: PastJob, submission: Submission, outcomes: list[Outcome]) -> None:
        """`outcomes` has one for each command that could have submitted the job."""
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
                self.count(name, verdict, job, submission, partial(_detail, name, verdict, outcomes[0]))
        for name in self.rules.keys() & unknown.keys() - verdicts.keys():
            self.rules[name].unknown.update(unknown[name])
            self.count(name, COULD_NOT_TELL, job, submission, partial(", ".join, sorted(unknown[name])))
        for verdict in set().union(*verdicts.values()):
            setattr(self.report, verdict, getattr(self.report, verdict) + 1)

    def finish(self) -> None:
        for name, counts in self.jobs_of_users.items():
            self.rules[name].users = sorted(counts, key=lambda user: (-counts[user], user))


def replay_jobs(
    jobs: Iterable[PastJob], settings: Settings, release: Release, defaults: ClusterDefaults, report: ReplayReport
) -> Iterator[int]:
    """Fills in the report, and yields the number of jobs after each."""
    simulator, tally = Simulator(render(settings, release).encode(), release), _Tally(report, settings, release)
    for job in jobs:
        submissions = submissions_of(job, defaults, release)
        outcomes = [simulator.submit(submission) for submission in submissions]
        report.jobs += 1
        source = "recorded_request" if submissions[0].unrecorded else "submit_line"
        report.sources["queue" if job.is_from_queue else source] += 1
        if outcomes[0].left_alone:
            report.outside_rollout += 1
        else:
            tally.add(job, submissions[0], outcomes)
        yield report.jobs
    tally.finish()


def _read_cluster(settings: Settings, cluster: str | None) -> tuple[dict[str, str], ClusterDefaults]:
    """The controller's settings, and its defaults. Empty where it does not answer."""
    controller = connect(cluster, BRIEF_TIMEOUT_SECONDS)
    with contextlib.suppress(SlurmCommandError):
        if controller.is_up():
            config, partitions = controller.config(), controller.partitions()
            return config, ClusterDefaults(
                partition=next((one.name for one in partitions if one.is_default), None),
                partitions={one.name: one for one in partitions},
                mib_per_cpu=whole_number(config.get("defmempercpu", "")),
                mib_per_node=whole_number(config.get("defmempernode", "")),
                node_sizes_mib=frozenset(node.installed_mib for node in controller.nodes()),
                records_gpus="gres/gpu" in config.get("accountingstoragetres", "").split(","),
            )
    return {}, ClusterDefaults(partition=settings.default_partition)


def _notes(report: ReplayReport, defaults: ClusterDefaults, release: Release, stores_scripts: bool) -> Iterator[str]:
    if rebuilt := report.jobs - report.sources["submit_line"]:
        yield (
            f"Jobs that were rebuilt from what Slurm recorded of their request: {rebuilt}. For those, a partition, "
            "time limit or memory that equals Slurm's default is taken as not given."
        )
    if report.sources["recorded_request"] and release.accounting_keeps_submit_line and not stores_scripts:
        yield "With AccountingStoreFlags=job_script in slurm.conf, later jobs can be replayed from their scripts."
    if report.sources["recorded_request"] and not defaults.records_gpus:
        yield "Those records show no GPUs unless slurm.conf has AccountingStorageTRES=gres/gpu."
    if report.outside_rollout:
        yield f"Jobs left alone because of [rollout]: {report.outside_rollout}. --everyone includes them."


def replay(
    settings: Settings,
    release: Release,
    since: datetime,
    cluster: str | None,
    on_progress: Callable[[int, datetime], None],
) -> ReplayReport:
    """Replay that cluster's history. `on_progress` gets the number of jobs so far, and how far back they go."""
    require_known([cluster])
    config, defaults = _read_cluster(settings, cluster)
    here = installed_release()
    stores_scripts = here.accounting_keeps_submit_line and "job_script" in config.get(
        "accountingstoreflags", "job_script"
    )
    history = History(since, here, cluster, controller_answers=bool(config), stores_scripts=stores_scripts)
    report = ReplayReport(since.isoformat(timespec="seconds"))
    for count in replay_jobs(history.jobs(), settings, release, defaults, report):
        on_progress(count, history.read_back_to)
    report.notes = [*history.notes, *_notes(report, defaults, here, stores_scripts)]
    return report
