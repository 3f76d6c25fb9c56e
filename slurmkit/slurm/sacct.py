"""Reading sacct. Free text is asked for last, so that it cannot pass for another field."""

from __future__ import annotations

import re
from dataclasses import dataclass

from slurmkit.notation.hostlist import expand_hostlist
from slurmkit.slurm.commands import run

_FIELDS = ("JobIDRaw", "JobID", "State", "ExitCode", "Start", "End", "NodeList", "WorkDir")
_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d")


@dataclass(frozen=True)
class AccountingRecord:
    """One run of a job. A job that was requeued has several."""

    job_id: int
    state: str
    start: str | None
    end: str | None
    nodes: list[str]
    work_dir: str
    line: int
    text: str


def parse_records(printed: str, job: str) -> list[AccountingRecord]:
    """Oldest first."""
    records = []
    for number, line in enumerate(printed.splitlines(), start=1):
        cells = line.split("|", len(_FIELDS) - 1)
        row = dict(zip(_FIELDS, cells))
        if len(row) == len(_FIELDS) and row["JobIDRaw"].isdigit() and job in (row["JobIDRaw"], row["JobID"]):
            record = AccountingRecord(
                job_id=int(row["JobIDRaw"]),
                state=row["State"].partition(" ")[0],
                start=row["Start"] if _TIME.fullmatch(row["Start"]) else None,
                end=row["End"] if _TIME.fullmatch(row["End"]) else None,
                nodes=[] if row["NodeList"].startswith("None") else expand_hostlist(row["NodeList"]),
                work_dir=row["WorkDir"],
                line=number,
                text="|".join(cells[:-1]),
            )
            records.append(record)
    return sorted(records, key=lambda record: (record.end or "~", record.start or "~"))


def records_of(job: str) -> list[AccountingRecord]:
    argv = ["sacct", "--duplicates", "--allocations", "--noheader", "--parsable2", f"--jobs={job}"]
    return parse_records(run([*argv, f"--format={','.join(_FIELDS)}"]), job)
