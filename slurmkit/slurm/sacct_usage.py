"""What accounting measured of each job's steps. An array has tens of thousands, so this reads no more than it must."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from slurmkit.notation import whole_number
from slurmkit.notation.hostlist import expand_hostlist
from slurmkit.notation.sizes import parse_slurm_memory
from slurmkit.notation.times import parse_duration
from slurmkit.notation.tres import parse_tres
from slurmkit.slurm.sacct import read_rows

FIELDS = """JobIDRaw JobID State Start End ElapsedRaw TimelimitRaw NodeList NTasks ReqCPUS ReqNodes AllocTRES
    TotalCPU TRESUsageInMax TRESUsageInMin TRESUsageInTot User JobName""".split()
_MEMORY = re.compile(r"(?:^|,)mem=([^,]*)")
_CPU = re.compile(r"(?:^|,)cpu=([^,]*)")


class StepUse(NamedTuple):
    """Slurm keeps only these three figures of its tasks' peaks, which need not have come at one time."""

    step: str
    name: str
    state: str
    start: int | None  # in seconds since 1970
    end: int | None
    nodes: tuple[str, ...]
    tasks: int
    cpus: int
    cpu_seconds: float | None
    largest_peak_bytes: int | None
    smallest_peak_bytes: int | None
    summed_peak_bytes: int | None
    granted_mib: int = 0  # over all its nodes
    was_cancelled_by_hand: bool = False


class JobUse(NamedTuple):
    """One run of a job."""

    job_id: int
    display_id: str  # as in 12, 12_3, 12_[4-9] or 12+1
    name: str
    user: str
    state: str
    elapsed_seconds: int
    limit_minutes: int | None
    nodes: tuple[str, ...]  # empty if it never started
    requested_cpus: int | None
    requested_nodes: int | None
    tres: Mapping[str, int]
    steps: list[StepUse]


# An array's tasks repeat these.
_tres = functools.lru_cache(maxsize=256)(parse_tres)
_duration = functools.lru_cache(maxsize=4096)(parse_duration)


@functools.lru_cache(maxsize=4096)
def _nodes(text: str) -> tuple[str, ...]:
    return () if text.startswith("None") else tuple(expand_hostlist(text))


def _seconds(text: str) -> float:
    """`01:02.345`, `01:02:03` or `1-02:03:04`."""
    whole, _, milliseconds = text.partition(".")
    duration = _duration(whole)
    return (duration.total_seconds() if duration else 0) + (whole_number(milliseconds[:3]) or 0) / 1000


def _count(text: str) -> int | None:
    """Slurm's counts have 32 bits, and the highest values stand for none."""
    number = whole_number(text)
    return number if number and number < 1 << 31 else None


@functools.lru_cache(maxsize=16)  # a step of one task has the same largest, smallest and sum
def _memory(usage: str) -> int | None:
    """A bare number is bytes here. No task needs no memory, so 0 is one that was not measured."""
    found = _MEMORY.search(usage)
    return (whole_number(found[1]) or parse_slurm_memory(found[1]) or None) if found else None


def _cpu_seconds(total: str, usage: str) -> float | None:
    """TotalCPU lacks what a killed task's children used, and the samples lack what came after the last."""
    sampled = _CPU.search(usage)
    seconds = max(_seconds(total), _seconds(sampled[1]) if sampled else 0)
    return seconds if seconds or sampled else None


def parse_uses(rows: Iterable[Sequence[str]]) -> Iterator[JobUse]:
    """In sacct's order, which has each run's steps after it."""
    use = None
    for row in rows:
        raw_id, shown_id, state, start, end, elapsed, limit, nodes, tasks, asked_cpus, asked_nodes = row[:11]
        tres, cpu, largest, smallest, summed, user, name = row[11:]
        job_id, _, step = raw_id.partition(".")
        if not step and (number := whole_number(job_id)):
            if use:
                yield use
            use = JobUse(
                job_id=number,
                display_id=shown_id,
                name=name,
                user=user,
                state=state.partition(" ")[0],
                elapsed_seconds=_count(elapsed) or 0,
                limit_minutes=_count(limit),
                nodes=_nodes(nodes),
                requested_cpus=whole_number(asked_cpus),
                requested_nodes=whole_number(asked_nodes),
                tres=_tres(tres),
                steps=[],
            )
        elif step and use and job_id == str(use.job_id):
            found = StepUse(
                step=step,
                name=name,
                state=state.partition(" ")[0],
                start=whole_number(start),
                end=whole_number(end),
                nodes=_nodes(nodes),
                tasks=whole_number(tasks) or 1,
                cpus=_tres(tres).get("cpu", 0),
                cpu_seconds=_cpu_seconds(cpu, summed),
                largest_peak_bytes=_memory(largest),
                smallest_peak_bytes=_memory(smallest),
                summed_peak_bytes=_memory(summed),
                granted_mib=_tres(tres).get("mem", 0),
                was_cancelled_by_hand=state.startswith("CANCELLED by"),
            )
            use.steps.append(found)
    if use:
        yield use


def uses(selection: Sequence[str]) -> Iterator[JobUse]:
    """Every run of the jobs that `selection`, a list of sacct's options, picks."""
    return parse_uses(read_rows(FIELDS, "--duplicates", *selection))
