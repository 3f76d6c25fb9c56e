"""Running the policy on a past submission, and taking back what rests only on a gap in the record."""

from __future__ import annotations

import functools
from typing import NamedTuple

from slurmkit.notation.releases import Release
from slurmkit.site.config.settings import Settings
from slurmkit.site.config.vocabulary import FROM_THE_CLUSTER
from slurmkit.site.filters.render import render_rules
from slurmkit.site.simulator import Outcome, Simulator, Submission


class Policy(NamedTuple):
    """The rules as Lua, with [rollout] and without the site's own files."""

    cli_filter: bytes
    job_submit: bytes | None = None

    @classmethod
    def of(cls, settings: Settings, release: Release) -> Policy:
        return cls(*render_rules(settings, release))


@functools.lru_cache(maxsize=1)
def _simulator(cli_filter: bytes, job_submit: bytes | None, release: Release) -> Simulator:
    return Simulator(cli_filter, release, job_submit=job_submit)


def _leave_open(outcome: Outcome, rule: str, facts: set[str]) -> None:
    outcome.undecided.setdefault(rule, set()).update(facts)
    outcome.findings = [finding for finding in outcome.findings if finding.kind != rule]
    outcome.set_by = {option: setter for option, setter in outcome.set_by.items() if setter != rule}
    outcome.changed_by.discard(rule)
    outcome.refused_by.discard(rule)
    outcome.refused = bool(outcome.refused_by)


def _was_known_then(fact: str, submission: Submission, settings: Settings) -> bool:
    """Whether the real policy may have known a fact that is unknown here."""
    # Even the bounds of a rebuilt job come from options that were guessed.
    is_lost = bool(submission.unrecorded) or fact.startswith("group ")
    return is_lost or (not settings.cluster and fact in FROM_THE_CLUSTER)


def try_policy(policy: Policy, submission: Submission, settings: Settings, release: Release) -> Outcome:
    outcome = _simulator(policy.cli_filter, policy.job_submit, release).submit(submission)
    for rule in settings.rules if outcome.refused_by else ():
        if rule.refuses_unknown and rule.name in outcome.refused_by:
            facts = outcome.undecided.get(rule.name, set())
            if any(_was_known_then(fact, submission, settings) for fact in facts):
                _leave_open(outcome, rule.name, facts)
    return outcome
