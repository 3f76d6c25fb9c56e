"""Reading accounting with sacct: jobs with their runs and steps, and the scripts that were stored."""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import NamedTuple

from slurmkit.errors import SlurmCommandError
from slurmkit.model.job import MOVED, ExitCode, Job, Step, join_runs, latest_submission, parse_display_id
from slurmkit.model.shape import Shape
from slurmkit.notation import whole_number
from slurmkit.notation.hostlist import expand_hostlist
from slurmkit.notation.job_ids import leading_id
from slurmkit.notation.releases import Release
from slurmkit.notation.sizes import parse_slurm_memory
from slurmkit.notation.times import parse_duration
from slurmkit.slurm import columns
from slurmkit.slurm.clusters import as_chosen, is_federated
from slurmkit.slurm.columns import Column
from slurmkit.slurm.commands import Invocation, cluster_options

SLOWEST_QUERY_SECONDS = 600.0
IDS_IN_A_QUERY = 5000
_LONGEST_CLEAN_UP = timedelta(minutes=30)  # of a run's nodes, after which Slurm requeues the job
_SHORTEST_PERIOD = timedelta(minutes=1)  # that MaxQueryTimeRange can be
_FIRST_UTS = 1_000_000  # the earliest moment that Slurm takes in seconds since 1970
_SCRIPT_HEADING = re.compile(r"Batch Script for (\d\S*)\n-{80}\n")
_MEMORY = re.compile(r"(?:^|,)mem=([^,]*)")
_CPU = re.compile(r"(?:^|,)cpu=([^,]*)")
_GPU_USE = re.compile(r"(?:^|,)gres/gpuutil=([^,]*)")
_VIRTUAL_SIZE = re.compile(r",vmem=[1-9]")
_cached = functools.lru_cache(maxsize=4096)  # an array has tens of thousands of rows, which repeat most cells


def is_disabled(error: SlurmCommandError) -> bool:
    """Whether sacct failed because the site keeps no accounting."""
    return "storage is disabled" in error.stderr


@_cached
def _state(cell: str) -> str:
    return cell.partition(" ")[0]


@_cached
def _canceller(state: str) -> int | None:
    return whole_number(state.partition(" by ")[2])


@_cached
def _nodes(cell: str) -> tuple[str, ...]:
    return () if cell.startswith("None") else tuple(expand_hostlist(cell))


@_cached
def _time(cell: str, unit_seconds: int = 1) -> timedelta | None:
    """Read a count of time. Slurm's counts have 32 bits, and the highest values stand for none."""
    count = whole_number(cell)
    return timedelta(seconds=count * unit_seconds) if count is not None and count < 1 << 31 else None


@_cached
def _time_limit(minutes: str) -> timedelta | None:
    return _time(minutes, 60) or None


@_cached
def _request(cells: tuple[str, str]) -> Shape:
    tres, constraint = cells
    return replace(columns.shape(tres), constraint=constraint) if constraint else columns.shape(tres)


@_cached
def _whole_seconds(text: str) -> float:
    duration = parse_duration(text)
    return duration.total_seconds() if duration else 0


@_cached
def _seconds(text: str) -> float:
    """Read `01:02.345`, `01:02:03` or `1-02:03:04`."""
    whole, _, milliseconds = text.partition(".")
    return _whole_seconds(whole) + (whole_number(milliseconds[:3]) or 0) / 1000


@functools.lru_cache(maxsize=16)  # a step of one task has the same largest, smallest and sum
def _memory(usage: str) -> int | None:
    """A bare number is bytes here. No task needs no memory, so 0 is one that was not measured."""
    found = _MEMORY.search(usage)
    return (whole_number(found[1]) or parse_slurm_memory(found[1]) or None) if found else None


def _cpu_seconds(cells: tuple[str, str]) -> float | None:
    """Take the greater of two counts.

    TotalCPU lacks what a killed task's children used, and the samples lack what came after the last.
    """
    sampled = _CPU.search(cells[1])
    seconds = max(_seconds(cells[0]), _seconds(sampled[1]) if sampled else 0)
    return seconds if seconds or sampled else None


def _gpu_percent(usage: str) -> int | None:
    found = "gpuutil" in usage and _GPU_USE.search(usage)
    return whole_number(found[1]) if found else None


_exit_code = _cached(ExitCode.parse)
_whole_number = _cached(whole_number)

# By the field of Job. A caller names those that it needs.
JOB_COLUMNS = {
    "name": Column("JobName"),
    "user": Column("User"),
    "user_id": Column("UID", _whole_number),
    "state": Column("State", _state),
    "cancelled_by": Column("State", _canceller),
    "reason": Column("Reason", columns.reason),  # the last that it waited for, or why it ended
    "partition": Column("Partition"),
    "account": Column("Account", columns.text_or_none),
    "qos": Column("QOS"),
    "reservation": Column("Reservation"),
    "nodes": Column("NodeList", _nodes),
    "failed_node": Column("FailedNode"),
    "submit_time": Column("Submit", columns.moment),
    "start_time": Column("Start", columns.moment),
    "end_time": Column("End", columns.moment),
    "elapsed": Column("ElapsedRaw", _time),
    "time_limit": Column("TimelimitRaw", _time_limit),
    "requested": Column("ReqTRES Constraints", _request),
    "granted": Column("AllocTRES", columns.shape),
    "exit_code": Column("ExitCode", _exit_code),
    "steps_exit_code": Column("DerivedExitCode", _exit_code),
    "submit_line": Column("SubmitLine"),
    "directory": Column("WorkDir"),
    "output_path": Column("StdOut", columns.text_or_none),
    "error_path": Column("StdErr"),
}
# By the field of Step.
STEP_COLUMNS = {
    "name": Column("JobName"),
    "state": Column("State", _state),
    "cancelled_by": Column("State", _canceller),
    "exit_code": Column("ExitCode", _exit_code),
    "nodes": Column("NodeList", _nodes),
    "tasks": Column("NTasks", _whole_number),
    "granted": Column("AllocTRES", columns.shape),
    "start": Column("Start", _whole_number),
    "end": Column("End", _whole_number),
    "cpu_seconds": Column("TotalCPU TRESUsageInTot", _cpu_seconds),
    "gpu_percent": Column("TRESUsageInMax", _gpu_percent),
    "has_virtual_size": Column("TRESUsageInMax", lambda usage: bool(_VIRTUAL_SIZE.search(usage))),
    "largest_peak_bytes": Column("TRESUsageInMax", _memory),
    "smallest_peak_bytes": Column("TRESUsageInMin", _memory),
    "summed_peak_bytes": Column("TRESUsageInTot", _memory),
}
_IDS = ["JobIDRaw", "JobID", "Cluster"]
_TO_JOIN_RUNS = ("user_id", "state", "submit_time", "end_time")


class Choice(NamedTuple):
    """Whose jobs to read, and where. An empty list stands for all."""

    users: Sequence[str] = ()
    accounts: Sequence[str] = ()
    partitions: Sequence[str] = ()

    def options(self) -> list[str]:
        """Return sacct's options for every run of those jobs."""
        named = zip(("user", "accounts", "partition"), self)
        return ["--duplicates", *(f"--{option}={','.join(names)}" for option, names in named if names)]


class Accounting:
    """Questions to slurmdbd, for the named `fields` of jobs and `step_fields` of their steps.

    `release` is sacct's own. `cluster` is None for this machine's.
    """

    def __init__(
        self,
        release: Release,
        fields: Sequence[str],
        step_fields: Sequence[str] = (),
        cluster: str | None = None,
        timeout: float = SLOWEST_QUERY_SECONDS,
    ) -> None:
        is_kept = {
            "failed_node": release.accounting_keeps_failed_node,
            "submit_line": release.accounting_keeps_submit_line,
            "output_path": release.accounting_keeps_output_paths,
            "error_path": release.accounting_keeps_output_paths,
        }
        of_job = {field: JOB_COLUMNS[field] for field in (*_TO_JOIN_RUNS, *fields) if is_kept.get(field, True)}
        of_step = {field: STEP_COLUMNS[field] for field in step_fields}
        self.column_names = _IDS + columns.column_names([*of_job.values(), *of_step.values()])
        self._read_job = columns.row_reader(of_job, self.column_names)
        self._read_step = columns.row_reader(of_step, self.column_names)
        self._has_steps, self._cluster, self._timeout = bool(step_fields), cluster, timeout
        self._allowed, self._refused = timedelta(), timedelta.max  # MaxQueryTimeRange is between these

    def parse(self, rows: Iterable[Sequence[str]], *, of_federation: bool = False) -> Iterator[Job]:
        """Yield each run with its steps, which sacct prints after it."""
        run, run_id, steps = None, "", list[Step]()
        for row in rows:
            raw_id, _, step = row[0].partition(".")
            if step and raw_id == run_id:
                steps.append(Step(step, **self._read_step(row)))
            elif not step and (job_id := whole_number(raw_id)):
                if run and run.state != MOVED:
                    yield run
                known, run_id, steps = self._read_job(row), raw_id, []
                cluster = as_chosen(row[2]) if of_federation else self._cluster
                known.update(parse_display_id(row[1]), job_id=job_id, steps=steps, cluster=cluster)
                run = Job.from_fields(known)
        if run and run.state != MOVED:
            yield run

    def _runs(self, *selection: str, of_federation: bool = False) -> Iterator[Job]:
        mark = columns.new_mark()
        argv = ["sacct", "--noheader", "--noconvert", "--parsable", f"--delimiter={mark}", *selection]
        argv += ["--federation"] if of_federation else cluster_options(self._cluster) or ["--local"]
        if not any(option.startswith("--user=") for option in selection):
            argv.append("--allusers")  # which would undo --user
        if not self._has_steps:
            argv.append("--allocations")
        # With TZ unset, glibc looks at that file for every time that it prints.
        variables = {**columns.PLAIN_OUTPUT, "TZ": os.environ.get("TZ", ":/etc/localtime")}
        printed = Invocation([*argv, f"--format={','.join(self.column_names)}"], self._timeout, variables).stream()
        return self.parse(columns.iter_rows(printed, mark, len(self.column_names)), of_federation=of_federation)

    def jobs(self, job_ids: Sequence[str]) -> list[Job]:
        """The jobs that these ids name today, with all their runs, on whichever cluster of a federation they ran."""
        found: list[Job] = []
        for of_federation in (False, True):
            if asked := [one for one in job_ids if is_federated(leading_id(one)) == of_federation]:
                found += join_runs(self._runs("--duplicates", _with_ids(asked), of_federation=of_federation))
        by_number: dict[int, list[Job]] = {}
        for job in found:
            for number in {job.job_id, job.leading_id}:
                by_number.setdefault(number, []).append(job)
        named = {one: latest_submission(by_number.get(leading_id(one), ()), one) for one in job_ids}
        # The tasks that never started share a record, which only their array's id selects. It may be the newest.
        if tasks := [one for one in job_ids if "_" in one]:
            arrays = join_runs(
                self._runs("--duplicates", "--allocations", _with_ids(sorted({*map(leading_id, tasks)})))
            )
            waiting = [job for job in arrays if job.waiting_tasks]
            named |= {one: latest_submission([*named[one], *waiting], one) for one in tasks}
        return list(dict.fromkeys(job for jobs in named.values() for job in jobs))

    def last_runs(self, job_ids: Iterable[int]) -> list[Job]:
        """The latest record of each part of these jobs, on this cluster."""
        return list(self._runs(_with_ids(job_ids)))

    def _from(
        self, start: datetime, end: datetime, *selection: str, of_federation: bool = False
    ) -> tuple[datetime, Iterator[Job]]:
        """Start to read as much of a period as MaxQueryTimeRange allows. Returns the end of that, and its runs."""
        while True:
            is_known = self._refused - self._allowed < self._allowed / 20
            longest = self._allowed if is_known else self._allowed + (self._refused - self._allowed) / 2
            until = end if end - start <= longest else (start + longest).replace(microsecond=0)
            # A local time is ambiguous when the clocks go back.
            first, last = (max(int(moment.timestamp()), _FIRST_UTS) for moment in (start, until))
            period = f"--starttime=uts{first}", f"--endtime=uts{last}"
            runs = self._runs(*period, *selection, of_federation=of_federation)
            try:
                first_run = list(itertools.islice(runs, 1))
            except SlurmCommandError as error:
                if "Too wide of a date range" not in error.stderr or until - start <= _SHORTEST_PERIOD:
                    raise
                self._refused = until - start
                self._allowed = self._allowed if self._allowed < self._refused else timedelta()
            else:
                self._allowed = max(self._allowed, until - start)
                return until, itertools.chain(first_run, runs)

    def _in_period(self, start: datetime, end: datetime, *selection: str, of_federation: bool = False) -> list[Job]:
        runs: dict[object, Job] = {}
        while start < end:
            start, found = self._from(start, end, *selection, of_federation=of_federation)
            for run in found:
                runs[run.cluster, run.job_id, run.submit_time, run.state == "RESIZING" and run.end_time] = run
        return list(runs.values())

    def runs_from(self, start: datetime, end: datetime, choice: Choice) -> tuple[datetime, Iterator[Job]]:
        """Return how far towards `end` one query may go, and the runs that waited or ran until then."""
        return self._from(start, end.replace(microsecond=0), *choice.options())

    def runs_of(self, job_ids: Sequence[int], choice: Choice) -> Iterator[Job]:
        """Yield every run that has had one of these ids, with all its steps."""
        for first in range(0, len(job_ids), IDS_IN_A_QUERY):
            yield from self._runs(_with_ids(job_ids[first : first + IDS_IN_A_QUERY]), *choice.options())

    def last_runs_between(self, start: datetime, end: datetime) -> list[Job]:
        """Return everyone's jobs that waited or ran then. A job that is held, or waits for another, does not count."""
        return self._in_period(start, end)

    def jobs_since(self, start: datetime, users: Sequence[str], *, of_federation: bool) -> list[Job]:
        """Return those users' jobs that waited or ran since then, with their runs. Those before then lack steps."""
        selection, now = Choice(users).options(), datetime.now()
        runs = self._in_period(start, now, *selection, of_federation=of_federation)
        # A requeue submits a job anew, so only one that was submitted by about then can have run before.
        began = start.astimezone().replace(microsecond=0)
        early = sorted({run.leading_id for run in runs if run.first_submit_time < began + _LONGEST_CLEAN_UP})
        for first in range(0, len(early), IDS_IN_A_QUERY):
            ids = _with_ids(early[first : first + IDS_IN_A_QUERY])
            earlier = self._runs("--allocations", ids, *selection, of_federation=of_federation)
            runs += [run for run in earlier if run.end_time and run.end_time < began]
        return [job for job in join_runs(runs) if not job.end_time or job.end_time >= began]


def _with_ids(job_ids: Iterable[object]) -> str:
    return f"--jobs={','.join(map(str, job_ids))}"


def parse_scripts(printed: str) -> dict[int, str]:
    """Return the scripts, by the id of the whole array or heterogeneous job.

    A script could fake a heading, so an id with two has none.
    """
    parts = _SCRIPT_HEADING.split(printed)
    found: dict[int, set[str]] = {}
    for job_id, text in zip(parts[1::2], parts[2::2]):
        # Only the first component of a heterogeneous job has the whole script.
        if text.startswith("#!") and re.match(r"\d{1,10}($|_|\+0$)", job_id, re.A):
            found.setdefault(leading_id(job_id), set()).add(text)
    return {job_id: texts.pop() for job_id, texts in found.items() if len(texts) == 1}


def scripts(job_ids: Iterable[str], cluster: str | None = None) -> dict[int, str]:
    """The scripts that slurmdbd stored, and that this user may read."""
    argv = ["sacct", "--batch-script", *cluster_options(cluster), _with_ids(job_ids)]
    return parse_scripts(Invocation(argv, SLOWEST_QUERY_SECONDS).run())


def qos_flags(name: str) -> list[str]:
    """The flags of a QOS, which only slurmdbd shows."""
    return (
        Invocation(["sacctmgr", "--noheader", "--parsable2", "show", "qos", name, "format=flags"])
        .run()
        .strip()
        .split(",")
    )
