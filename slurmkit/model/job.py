"""A job with its runs and steps, in one form from the controller, from accounting and from pyslurm."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from itertools import takewhile
from typing import Any, NamedTuple

from slurmkit.errors import SlurmkitError
from slurmkit.model.reasons import Reason, parse_reason
from slurmkit.model.shape import Shape
from slurmkit.notation import whole_number
from slurmkit.notation.job_ids import parse_task_ids

# A job in any other state holds no CPUs.
ON_NODES = frozenset({"RUNNING", "SUSPENDED", "STOPPED", "CONFIGURING", "COMPLETING", "RESIZING", "SIGNALING"})
RUNNING = ON_NODES - {"COMPLETING"}
WAITING = frozenset({"PENDING", "REQUEUE_HOLD", "SPECIAL_EXIT", "RESV_DEL_HOLD", "REQUEUE_FED", "EXPEDITING"})
PAUSED = frozenset({"SUSPENDED", "STOPPED"})  # the second follows `scancel --signal=STOP`
HOLDING = ("RUNNING", "SUSPENDED", "CONFIGURING", "COMPLETING")  # in which a job uses up limits and licenses
MAY_RUN_AGAIN = frozenset({"REQUEUED", "RESIZING", "NODE_FAIL", "PREEMPTED", "BOOT_FAIL"})
MOVED = "REVOKED"  # in a federation, the state of a job on the clusters that do not run it

_LONGEST_REQUEUE = timedelta(days=1)  # from a run's end until Slurm submits the job again
_LONGEST_SUBMISSION = timedelta(seconds=5)  # between the records of one array or heterogeneous job
_LONG_AGO = datetime.min.replace(year=2, tzinfo=timezone.utc)


class UnknownJobError(SlurmkitError, LookupError):
    """Its one argument is the job's id."""

    def __str__(self) -> str:
        return (
            f"the controller shows no job {self.args[0]}: it never existed, ended some minutes ago, "
            "or is hidden by PrivateData; squeue lists the jobs that you can see"
        )


class ExitCode(NamedTuple):
    status: int = 0
    signal: int = 0

    @classmethod
    def of_wait_status(cls, status: int) -> ExitCode:
        return cls(0, status & 0x7F) if status & 0x7F else cls(status >> 8 & 0xFF, 0)

    @classmethod
    def parse(cls, text: str) -> ExitCode:
        """Read `1:0`, or the wait status that older releases of squeue print."""
        status, colon, signal = text.partition(":")
        if not colon:
            return cls.of_wait_status(whole_number(text) or 0)
        return cls(whole_number(status) or 0, whole_number(signal) or 0)


@dataclass(frozen=True)
class NodeLayout:
    """What a job holds on one node."""

    slurm_cpu_ids: tuple[int, ...]  # not Linux CPU numbers; always whole cores; empty if Slurm cut the list short
    memory_bytes: int  # 0 where Slurm does not allocate memory
    gres: str  # as Slurm writes it: "gpu:1(IDX:0)"


class Step(NamedTuple):
    """One step of a run. Of a step that waits, Slurm records only the srun."""

    step: str | None  # a number, batch, extern or interactive; None while it waits
    name: str | None = None
    nodes: tuple[str, ...] = ()
    cpus: int | None = None
    tasks: int | None = None
    srun_host: str | None = None
    srun_pid: int | None = None
    granted: Shape | None = None
    requested_gpus: int = 0  # on all its nodes
    # Only accounting has the rest.
    state: str = ""
    exit_code: ExitCode = ExitCode()
    cancelled_by: int | None = None
    start: int | None = None  # in seconds since 1970
    end: int | None = None
    cpu_seconds: float | None = None
    gpu_percent: int | None = None  # its busiest task's highest sample, added up over that task's GPUs
    has_virtual_size: bool = False  # jobacct_gather/cgroup records one only on cgroup v1, from 23.11
    # Slurm keeps only these three figures of its tasks' peaks, which need not have come at one time.
    largest_peak_bytes: int | None = None
    smallest_peak_bytes: int | None = None
    summed_peak_bytes: int | None = None

    @property
    def is_numbered(self) -> bool:
        """Whether an srun started it. The batch, extern and interactive steps reserve nothing."""
        return bool(self.step and self.step[0].isdigit())


def _detail(default: object) -> Any:
    """A field that is not public, and that a reader fills in only if its caller asks for it."""
    return field(default=default, compare=False, repr=False)


@dataclass(frozen=True)
class Job:
    """One job, as of its latest run. It is known by its cluster, its id and when it was submitted."""

    job_id: int  # each task of an array and each component of a heterogeneous job has its own
    name: str = ""
    user: str = ""
    user_id: int = -1
    state: str = ""
    reason: str | None = None
    partition: str = ""
    nodes: tuple[str, ...] = ()  # in Slurm's order
    total_cpus: int = 0
    batch_host: str | None = None
    submit_time: datetime | None = None  # Slurm moves it to each requeue
    start_time: datetime | None = None  # for a pending job, Slurm's estimate
    end_time: datetime | None = None  # for a running job, when its time limit ends
    time_limit: timedelta | None = None
    array_job_id: int | None = None
    array_task_id: int | None = None  # None also in the one record of all the tasks that still wait
    het_job_id: int | None = None
    het_job_offset: int | None = None
    sluid: str | None = None
    layout: Mapping[str, NodeLayout] = field(default_factory=dict)  # while it holds its nodes
    restarts: int = 0
    output_path: str | None = None  # of a batch job; accounting keeps the pattern, as with %j
    account: str | None = None
    cluster: str | None = None  # None for the cluster that this machine belongs to

    waiting_tasks: str = _detail("")  # as in 4-9, in the record of an array's tasks that have not started
    array_throttle: int | None = _detail(None)
    siblings: tuple[str, ...] = _detail(())  # the clusters of a federation that run it, or may yet
    requested: Shape = _detail(Shape())
    granted: Shape = _detail(Shape())
    qos: str = _detail("")
    priority: int | None = _detail(None)
    reservation: str = _detail("")
    licenses: str = _detail("")
    dependency: str = _detail("")
    eligible_time: datetime | None = _detail(None)
    min_time: timedelta | None = _detail(None)
    wants_unlimited_time: bool = _detail(False)  # with no time_limit and not this, it gets its partition's
    elapsed: timedelta | None = _detail(None)
    exit_code: ExitCode = _detail(ExitCode())
    steps_exit_code: ExitCode = _detail(ExitCode())
    cancelled_by: int | None = _detail(None)
    failed_node: str = _detail("")
    is_batch: bool | None = _detail(None)
    script_path: str = _detail("")
    submit_line: str = _detail("")
    directory: str = _detail("")
    input_path: str = _detail("")
    error_path: str = _detail("")
    steps: Sequence[Step] = _detail(())
    earlier_runs: Sequence[Job] = _detail(())  # oldest first, each the job as it was when that run ended

    @classmethod
    def from_fields(cls, fields: Mapping[str, object]) -> Job:
        """Make a job as `Job(**fields)` does, but faster, for the readers of a whole queue or history."""
        job = object.__new__(cls)
        job.__dict__.update(fields)
        job.__dict__.setdefault("layout", {})
        return job

    def changed(self, **fields: object) -> Job:
        """Return a copy with these fields changed, at the speed of `from_fields`."""
        return self.from_fields({**self.__dict__, **fields})

    def __hash__(self) -> int:
        return hash((self.cluster, self.job_id, self.submit_time))

    @property
    def display_id(self) -> str:
        """The id as Slurm's commands take it: 12, 12_3, 12_[4-9] or 12+1."""
        if self.waiting_tasks:
            return f"{self.array_job_id}_[{self.waiting_tasks}]"
        if self.array_job_id and self.array_task_id is not None:
            return f"{self.array_job_id}_{self.array_task_id}"
        return f"{self.het_job_id}+{self.het_job_offset}" if self.het_job_id else str(self.job_id)

    @property
    def leading_id(self) -> int:
        """The id of its whole array or heterogeneous job, or else its own."""
        return self.array_job_id or self.het_job_id or self.job_id

    @property
    def task_ids(self) -> list[int]:
        """The tasks of an array that this record stands for."""
        return parse_task_ids(self.waiting_tasks) if self.array_task_id is None else [self.array_task_id]

    def answers_to(self, job_id: str) -> bool:
        """Whether the id names it. As for Slurm, that of an array or a heterogeneous job names all its parts."""
        array, _, task = job_id.partition("_")
        if task:
            return array == str(self.array_job_id) and whole_number(task) in self.task_ids
        return job_id in (str(self.job_id), str(self.leading_id), self.display_id)

    @property
    def runs(self) -> list[Job]:
        return [*self.earlier_runs, self]

    @property
    def whole_run(self) -> Job:
        """Its latest run in one piece, at its widest. Accounting starts a new record each time that a job shrinks."""
        if not (pieces := list(takewhile(lambda run: run.state == "RESIZING", reversed(self.earlier_runs)))):
            return self
        pieces = [*reversed(pieces), self]
        first, steps = pieces[0], {step.step: step for piece in pieces for step in piece.steps}
        elapsed = sum((piece.elapsed or timedelta() for piece in pieces), timedelta())
        of_first = {
            name: getattr(first, name) for name in ("nodes", "requested", "granted", "start_time", "time_limit")
        }
        return self.changed(**of_first, elapsed=elapsed, steps=list(steps.values()))

    @property
    def first_submit_time(self) -> datetime:
        return (self.earlier_runs[0] if self.earlier_runs else self).submit_time or _LONG_AGO

    @property
    def has_ended(self) -> bool:
        return self.state not in ON_NODES and self.state not in WAITING and self.state != "REQUEUED"

    @property
    def why(self) -> Reason:
        """Slurm's reason for its state, with what that means."""
        return parse_reason(self.reason)

    @property
    def partitions(self) -> list[str]:
        return self.partition.split(",")

    @property
    def qos_names(self) -> list[str]:
        return self.qos.split(",") if self.qos else []

    @property
    def has_choices(self) -> bool:
        """Whether it names several partitions or QOS."""
        return "," in self.partition or "," in self.qos

    @property
    def is_held(self) -> bool:
        return self.priority == 0

    @property
    def least_time(self) -> timedelta | None:
        """How long it needs its nodes, if that is limited."""
        return self.min_time or self.time_limit


def parse_display_id(text: str) -> dict[str, object]:
    """The fields of a job that an id such as 12_3, 12_[4-9%2] or 12+1 tells."""
    array, _, tasks = text.partition("_")
    if tasks.startswith("["):
        waiting, _, throttle = tasks.strip("[]").partition("%")
        return {"array_job_id": whole_number(array), "waiting_tasks": waiting, "array_throttle": whole_number(throttle)}
    if tasks:
        return {"array_job_id": whole_number(array), "array_task_id": whole_number(tasks)}
    whole, _, offset = text.partition("+")
    return {"het_job_id": whole_number(whole), "het_job_offset": whole_number(offset)} if offset else {}


def main_part(parts: Sequence[Job], job_id: str) -> Job | None:
    """The record that has this id as its own, of those that answer to it, or else the first."""
    parts = [job for job in parts if job.answers_to(job_id)]
    return next((job for job in parts if str(job.job_id) == job_id), parts[0] if parts else None)


def step_order(step: str | None) -> tuple[bool, str]:
    """A sort key that puts named steps before numbered ones."""
    return (step or "").isdigit(), (step or "").zfill(12)


def in_order(steps: Iterable[Step]) -> list[Step]:
    """The steps by `step_order`, and then those that wait."""
    return sorted(steps, key=lambda step: (step.step is None, step_order(step.step), step.srun_pid or 0))


def _is_next_run(earlier: Job, later: Job) -> bool:
    if earlier.state not in MAY_RUN_AGAIN or earlier.user_id != later.user_id:
        return False
    return not (earlier.end_time and later.submit_time) or later.submit_time - earlier.end_time < _LONGEST_REQUEUE


def join_runs(runs: Iterable[Job]) -> list[Job]:
    """The jobs that accounting's records are the runs of. Once ids have wrapped or were reset, two may share an id."""
    by_id: dict[tuple[str | None, int], list[Job]] = {}
    for run in runs:
        by_id.setdefault((run.cluster, run.job_id), []).append(run)
    jobs: list[Job] = []
    for alike in by_id.values():
        if len(alike) > 1:
            alike.sort(key=lambda run: (run.first_submit_time, not run.end_time, run.end_time or _LONG_AGO))
        first = 0
        for index, run in enumerate(alike):
            if index + 1 == len(alike) or not _is_next_run(run, alike[index + 1]):
                jobs.append(run.changed(earlier_runs=alike[first:index]) if first < index else run)
                first = index + 1
    return jobs


def is_of_submission(job: Job, part: Job) -> bool:
    """Whether `job` came from the same submission as `part`, and not from an earlier one with the same id."""
    if job.user_id != part.user_id:
        return False
    # The controller's record of a job that was requeued no longer says when it was first submitted.
    is_first_time_lost = part.restarts and not part.earlier_runs
    return bool(is_first_time_lost) or job.first_submit_time >= part.first_submit_time - _LONGEST_SUBMISSION


def latest_submission(jobs: Iterable[Job], job_id: str) -> list[Job]:
    """Return those of one cluster's jobs that the id names today."""
    named = [job for job in jobs if job.answers_to(job_id)]
    # Each array and each heterogeneous job has one part whose own id is that of the whole.
    heads = [job for job in named if str(job.job_id) == job_id]
    if not (newest := max(heads or named, key=lambda job: job.first_submit_time, default=None)):
        return []
    if str(newest.leading_id) != job_id or not (newest.array_job_id or newest.het_job_id):
        return [newest]
    return [job for job in named if job is newest or (str(job.job_id) != job_id and is_of_submission(job, newest))]
