"""Reading sacct. Free text comes last, or between marks, so that it cannot pass for another field."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from slurmkit.notation import whole_number
from slurmkit.notation.gres import count_gres_gpus, gpu_types
from slurmkit.notation.hostlist import expand_hostlist
from slurmkit.notation.job_ids import leading_id
from slurmkit.notation.releases import Release
from slurmkit.notation.sizes import parse_slurm_memory
from slurmkit.notation.times import parse_duration
from slurmkit.slurm.commands import new_mark, parse_rows, run
from slurmkit.slurm.records import Request

_FIELDS = ("JobIDRaw", "JobID", "State", "ExitCode", "Start", "End", "NodeList", "WorkDir")
_REQUEST_FIELDS = """JobID User Submit Partition Account QOS ReqTRES Timelimit Constraints Reservation JobName WorkDir
    SubmitLine""".split()
_SCRIPT_HEADING = re.compile(r"Batch Script for (\d\S*)\n-{80}\n")
_SLOWEST_QUERY_SECONDS = 600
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


def parse_request(cells: list[str]) -> Request:
    row = dict(zip(_REQUEST_FIELDS, cells))
    tres = dict(item.rpartition("=")[::2] for item in row["ReqTRES"].split(","))
    return Request(
        job_id=row["JobID"],
        user=row["User"],
        submitted=whole_number(row["Submit"]) or 0,
        partition=row["Partition"],
        account=row["Account"],
        qos=row["QOS"],
        nodes=whole_number(tres.get("node", "")) or 1,
        cpus=whole_number(tres.get("cpu", "")) or 1,
        memory_bytes=parse_slurm_memory(tres.get("mem", "")),
        # The count of each type is part of gres/gpu too.
        gpus=whole_number(tres.get("gres/gpu", "")) or count_gres_gpus(row["ReqTRES"]),
        gpu_types=gpu_types(row["ReqTRES"]),
        time_limit=parse_duration(row["Timelimit"]),
        constraint=row["Constraints"],
        reservation=row["Reservation"],
        name=row["JobName"],
        directory=row["WorkDir"],
        submit_line=row.get("SubmitLine", ""),
    )


def _rows(fields: list[str], *selection: str) -> list[list[str]]:
    mark, variables = new_mark(), {"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0"}
    argv = ["sacct", "--allusers", "--noheader", "--noconvert", "--parsable", f"--delimiter={mark}", *selection]
    printed = run([*argv, f"--format={','.join(fields)}"], timeout=_SLOWEST_QUERY_SECONDS, variables=variables)
    return parse_rows(printed, mark, len(fields))


def between(start: datetime, end: datetime) -> list[str]:
    """Selects the jobs that waited or ran then. A job that is held, or waits for another, does not count."""
    return [f"--starttime={start:%Y-%m-%dT%H:%M:%S}", f"--endtime={end:%Y-%m-%dT%H:%M:%S}"]


def with_ids(job_ids: Iterable[object]) -> list[str]:
    return [f"--jobs={','.join(map(str, job_ids))}"]


def requests(selection: list[str], release: Release) -> list[Request]:
    fields = _REQUEST_FIELDS if release.accounting_keeps_submit_line else _REQUEST_FIELDS[:-1]
    return [parse_request(cells) for cells in _rows(fields, "--allocations", *selection)]


def batch_flags(selection: list[str]) -> dict[int, bool]:
    """For each job that has started, whether it ran a batch script."""
    rows = _rows(["JobID", "Start"], *selection)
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
