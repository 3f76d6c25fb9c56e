"""Reading sacct. Free text comes between marks, so that it cannot pass for another field."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import NamedTuple

from slurmkit.notation import whole_number
from slurmkit.notation.gres import gpu_types
from slurmkit.notation.hostlist import expand_hostlist
from slurmkit.notation.job_ids import leading_id, task_ids_of
from slurmkit.notation.releases import Release
from slurmkit.notation.sizes import MIB, parse_slurm_memory
from slurmkit.notation.times import parse_duration
from slurmkit.notation.tres import gpus_in, parse_tres
from slurmkit.slurm.commands import TIMEOUT_SECONDS, iter_rows, new_mark, run, stream
from slurmkit.slurm.records import ExitCode, Request, parse_exit_code

DISABLED = "storage is disabled"  # in what sacct says at a site with no accounting
_CITED_FIELDS = ("JobIDRaw", "JobID", "State", "ExitCode", "Start", "End", "NodeList")
_OTHER_FIELDS = "JobName User UID Reason DerivedExitCode Elapsed Timelimit AllocTRES MaxRSS WorkDir".split()
_REQUEST_FIELDS = """JobID User Submit Partition Account QOS ReqTRES Timelimit Constraints Reservation JobName WorkDir
    SubmitLine""".split()
_SCRIPT_HEADING = re.compile(r"Batch Script for (\d\S*)\n-{80}\n")
_SLOWEST_QUERY_SECONDS = 600


class StepRecord(NamedTuple):
    step: str  # a number, batch or extern
    name: str
    state: str
    exit_code: ExitCode
    tres: dict[str, int]
    peak_task_bytes: int | None  # of its largest task, as far as Slurm's samples show


@dataclass(frozen=True)
class AccountingRecord:
    """One run of a job. A job that was requeued has several."""

    job_id: int
    name: str  # as in 12, 12_3, 12_[4-9] or 12+1
    job_name: str
    user: str
    user_id: int | None
    state: str
    cancelled_by: int | None
    reason: str  # the last that it waited for, or why it ended
    exit_code: ExitCode
    steps_exit_code: ExitCode
    start: str | None
    end: str | None
    elapsed: timedelta | None
    time_limit: timedelta | None
    nodes: list[str]
    failed_node: str
    tres: dict[str, int]
    work_dir: str
    output_patterns: tuple[str, str]  # of stdout and stderr; empty before 24.05
    line: int
    text: str
    steps: list[StepRecord] = field(default_factory=list)

    def answers_to(self, job: str) -> bool:
        """As for Slurm's commands, the id of an array or a heterogeneous job stands for all its parts."""
        if "_" in job:
            return leading_id(job) == leading_id(self.name) and task_ids_of(job)[0] in task_ids_of(self.name)
        return job in (str(self.job_id), self.name, str(leading_id(self.name)))


def _record(row: Mapping[str, str], line: int) -> AccountingRecord:
    state, _, canceller = row["State"].partition(" by ")
    start, end = (_local_time(row[name]) for name in ("Start", "End"))
    shown = {**row, "Start": start or row["Start"], "End": end or row["End"]}
    return AccountingRecord(
        job_id=int(row["JobIDRaw"]),
        name=row["JobID"],
        job_name=row["JobName"],
        user=row["User"],
        user_id=whole_number(row["UID"]),
        state=state,
        cancelled_by=whole_number(canceller),
        reason=row["Reason"],
        exit_code=parse_exit_code(row["ExitCode"]),
        steps_exit_code=parse_exit_code(row["DerivedExitCode"]),
        start=start,
        end=end,
        elapsed=parse_duration(row["Elapsed"]),
        time_limit=parse_duration(row["Timelimit"]),
        nodes=[] if row["NodeList"].startswith("None") else expand_hostlist(row["NodeList"]),
        failed_node=row.get("FailedNode", ""),
        tres=parse_tres(row["AllocTRES"]),
        work_dir=row["WorkDir"],
        output_patterns=(row.get("StdOut", ""), row.get("StdErr", "")),
        line=line,
        text="|".join(shown[name] for name in _CITED_FIELDS),
    )


def _local_time(seconds: str) -> str | None:
    return datetime.fromtimestamp(number).isoformat() if (number := whole_number(seconds)) else None


def parse_records(rows: Iterable[Mapping[str, str]]) -> list[AccountingRecord]:
    """Oldest first. sacct prints each run's steps after it."""
    records: list[AccountingRecord] = []
    for row in rows:
        job_id, _, step = row["JobIDRaw"].partition(".")
        if not step and whole_number(job_id):
            records.append(_record(row, len(records) + 1))
        elif records and job_id == str(records[-1].job_id):
            found = StepRecord(
                step=step,
                name=row["JobName"],
                state=row["State"].partition(" ")[0],
                exit_code=parse_exit_code(row["ExitCode"]),
                tres=parse_tres(row["AllocTRES"]),
                # A bare number is bytes here.
                peak_task_bytes=whole_number(row["MaxRSS"]) or parse_slurm_memory(row["MaxRSS"]) or None,
            )
            records[-1].steps.append(found)
    return sorted(records, key=lambda record: (record.end or "~", record.start or "~"))


def records_of(job: str, release: Release) -> list[AccountingRecord]:
    """Of each run of each part of the job."""
    fields = [*_CITED_FIELDS, *_OTHER_FIELDS]
    if release.accounting_keeps_failed_node:
        fields.append("FailedNode")
    if release.accounting_keeps_output_paths:
        fields += ["StdOut", "StdErr"]
    rows = list(read_rows(fields, "--duplicates", *with_ids([job]), timeout=TIMEOUT_SECONDS))
    if not rows and "_" in job:  # tasks that never started share a record, which only the array's id selects
        whole_array = ["--duplicates", "--allocations", *with_ids([leading_id(job)])]
        rows = list(read_rows(fields, *whole_array, timeout=TIMEOUT_SECONDS))
    return [record for record in parse_records(dict(zip(fields, row)) for row in rows) if record.answers_to(job)]


def parse_request(cells: list[str]) -> Request:
    row = dict(zip(_REQUEST_FIELDS, cells))
    tres = parse_tres(row["ReqTRES"])
    return Request(
        job_id=row["JobID"],
        user=row["User"],
        submitted=whole_number(row["Submit"]) or 0,
        partition=row["Partition"],
        account=row["Account"],
        qos=row["QOS"],
        nodes=tres.get("node") or 1,
        cpus=tres.get("cpu") or 1,
        memory_bytes=tres["mem"] * MIB if "mem" in tres else None,
        gpus=gpus_in(tres),
        gpu_types=gpu_types(row["ReqTRES"]),
        time_limit=parse_duration(row["Timelimit"]),
        constraint=row["Constraints"],
        reservation=row["Reservation"],
        name=row["JobName"],
        directory=row["WorkDir"],
        submit_line=row.get("SubmitLine", ""),
    )


def read_rows(fields: list[str], *selection: str, timeout: float = _SLOWEST_QUERY_SECONDS) -> Iterator[list[str]]:
    mark, variables = new_mark(), {"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0"}
    variables["TZ"] = os.environ.get("TZ", ":/etc/localtime")  # unset, glibc looks at that file for every time
    argv = ["sacct", "--noheader", "--noconvert", "--parsable", f"--delimiter={mark}", *selection]
    if not any(option.startswith("--user=") for option in selection):
        argv.append("--allusers")  # which would undo --user
    printed = stream([*argv, f"--format={','.join(fields)}"], timeout=timeout, variables=variables)
    return iter_rows(printed, mark, len(fields))


def between(start: datetime, end: datetime) -> list[str]:
    """Selects the jobs that waited or ran then. A job that is held, or waits for another, does not count."""
    return [f"--starttime={start:%Y-%m-%dT%H:%M:%S}", f"--endtime={end:%Y-%m-%dT%H:%M:%S}"]


def with_ids(job_ids: Iterable[object]) -> list[str]:
    return [f"--jobs={','.join(map(str, job_ids))}"]


def requests(selection: list[str], release: Release) -> list[Request]:
    fields = _REQUEST_FIELDS if release.accounting_keeps_submit_line else _REQUEST_FIELDS[:-1]
    return [parse_request(cells) for cells in read_rows(fields, "--allocations", *selection)]


def batch_flags(selection: list[str]) -> dict[int, bool]:
    """For each job that has started, whether it ran a batch script."""
    rows = list(read_rows(["JobID", "Start"], *selection))
    flags = {leading_id(job_id): False for job_id, start in rows if "." not in job_id and whole_number(start)}
    return flags | {leading_id(job_id.removesuffix(".batch")): True for job_id, _ in rows if job_id.endswith(".batch")}


def parse_scripts(printed: str) -> dict[int, str]:
    """By the id of the whole array or heterogeneous job. A script could fake a heading, so an id with two has none."""
    parts = _SCRIPT_HEADING.split(printed)
    found: dict[int, set[str]] = {}
    for job_id, text in zip(parts[1::2], parts[2::2]):
        # Only the first component of a heterogeneous job has the whole script.
        if text.startswith("#!") and re.match(r"\d{1,10}($|_|\+0$)", job_id, re.A):
            found.setdefault(leading_id(job_id), set()).add(text)
    return {job_id: texts.pop() for job_id, texts in found.items() if len(texts) == 1}


def scripts(job_ids: Iterable[str]) -> dict[int, str]:
    """Those that slurmdbd stored, and that this user may read."""
    return parse_scripts(run(["sacct", "--batch-script", *with_ids(job_ids)], timeout=_SLOWEST_QUERY_SECONDS))
