"""Replaying the rules that a ranking of waste proposes, and telling of them."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime

from slurmkit.cli.replay import saved_hours
from slurmkit.cli.usage_view import wrapped
from slurmkit.errors import SlurmkitError
from slurmkit.site.config.settings import parse_settings
from slurmkit.site.replay.run import replay
from slurmkit.slurm.commands import installed_release
from slurmkit.usage.waste.report import WasteReport
from slurmkit.usage.waste.site_rules import SiteRule

# A job takes longer to replay than to rank, so of a long history only the latest part is replayed.
LEAST_REPLAYED_JOBS, REPLAYED_SHARE = 10_000, 0.05
_FROM_REPLAY = ("changed", "would_fail", "may_fail", "reserved_cpu_hours_saved", "memory_gb_hours_saved")


def replay_rules(report: WasteReport, cluster: str | None) -> None:
    """Fill in what each of the report's rules would have done."""
    since, until = (datetime.fromisoformat(moment).astimezone() for moment in (report.since, report.until))
    share = min(max(LEAST_REPLAYED_JOBS / (report.total.jobs or 1), REPLAYED_SHARE), 1)
    start = (until - (until - since) * share).replace(microsecond=0, tzinfo=None)
    try:
        settings = parse_settings("".join(rule.toml for rule in report.rules))
        replayed = replay(settings, installed_release(), start, cluster, lambda *_: None)
    except SlurmkitError as error:
        report.notes.append(f"The rules below could not be replayed, since {error}.")
        return
    by_name = {rule.name: rule for rule in replayed.rules}
    for rule in report.rules:
        rule.replayed_since = replayed.since
        for name in _FROM_REPLAY:
            setattr(rule, name, getattr(by_name[rule.name], name))


def about_rule(rule: SiteRule) -> Iterator[str]:
    told = f"In {rule.partition}, {rule.users} users have {rule.kind} from its default. This rule ends that."
    if rule.replayed_since:
        saved = saved_hours(rule.reserved_cpu_hours_saved, rule.memory_gb_hours_saved) or "nothing"
        told += (
            f" Since {rule.replayed_since}, `slurmkit policy replay` says that it would have changed {rule.changed:,} "
            f"jobs and saved {saved}. Of those jobs, {rule.would_fail:,} would fail and {rule.may_fail:,} may."
        )
    yield from ("", *wrapped([told]), *(f"  {line}" for line in rule.toml.splitlines()))
