"""What `slurmkit usage --by` prints: a ranking with bars, and then each row's findings."""

from __future__ import annotations

from collections.abc import Iterator

from slurmkit.cli.output import UNKNOWN, print_lines, print_table
from slurmkit.cli.site_rules import about_rule
from slurmkit.cli.usage_view import MOST_ROWS, bar_cells, wrapped
from slurmkit.notation.times import format_hours
from slurmkit.usage.waste.habits import WasteFinding
from slurmkit.usage.waste.report import GroupRow, WasteReport

BAR_WIDTH = 8
_LABELS = {"cpu": "CPU", "memory_gb": "GIB", "gpu": "GPU"}  # by the start of a row's fields


def _figures(row: GroupRow, resource: str) -> list[float | None]:
    return [getattr(row, f"{resource}_hours{part}") for part in ("", "_measured", "_used", "_wasted")]


def _hours(hours: float | None) -> str:
    return UNKNOWN if hours is None else format_hours(hours)


def _cells(row: GroupRow, resource: str) -> tuple[str, str, str]:
    held, measured, used, wasted = _figures(row, resource)
    if not held:
        return "0", "", ""
    if not measured or used is None:
        return _hours(held), UNKNOWN, UNKNOWN
    return _hours(held), f"{bar_cells(used / measured, BAR_WIDTH)} {used / measured:4.0%}", _hours(wasted)


def _measured(total: GroupRow, resources: list[str]) -> str:
    shares = []
    for resource in resources:
        held, measured, *_ = _figures(total, resource)
        shares.append(f"{(measured or 0) / (held or 1):.0%} of the {_LABELS[resource].replace('GIB', 'memory')} hours")
    return f"Accounting measured {', '.join(shares)}. USED and WASTED are of those."


def _told(finding: WasteFinding, row: GroupRow) -> Iterator[str]:
    whose = row.key if finding.user in (None, row.key) else f"{row.key}, {finding.user}"
    yield from ("", *wrapped([f"{whose}: {finding.message} {finding.fix}"]))
    yield from (f"  #SBATCH --{name}={value}" for name, value in finding.suggest.items())
    yield from (f"  # {condition}" for condition in finding.conditions)


def print_waste(report: WasteReport, show_all: bool) -> None:
    total, shown = report.total, report.groups if show_all else report.groups[:MOST_ROWS]
    resources = [resource for resource in _LABELS if _figures(total, resource)[0]]
    headings = [report.by.upper(), ">JOBS", ">FAILED"]
    headings += [word for one in resources for word in (f">{_LABELS[one]} HOURS", ">USED", ">WASTED")]

    def cells(key: str, row: GroupRow) -> list[str]:
        figures = (cell for resource in resources for cell in _cells(row, resource))
        kinds = dict.fromkeys(finding.kind for finding in row.findings)
        return [key, f"{row.jobs:,}", f"{row.failed:,}", *figures, ", ".join(kinds)]

    print_table([*headings, "FINDINGS"], [*(cells(row.key, row) for row in shown), cells("(all)", total)])
    notes = [_measured(total, resources)] if resources else []
    if len(shown) < len(report.groups):
        notes.append(f"These are the first {len(shown)}. --all lists all {len(report.groups):,}.")
    print_lines(["", *wrapped([*notes, *report.notes])])
    print_lines(line for row in shown for finding in row.findings for line in _told(finding, row))
    print_lines(line for rule in report.rules for line in about_rule(rule))
