"""The back end that runs Slurm's commands."""

from __future__ import annotations

import functools
import secrets
from collections.abc import Callable, Mapping

from slurmkit.errors import SlurmCommandError
from slurmkit.notation import whole_number
from slurmkit.slurm.commands import run
from slurmkit.slurm.records import Job, Node, Step
from slurmkit.slurm.scontrol_text import Identity, parse_jobs, parse_nodes, parse_steps


def _new_mark() -> str:
    return f"@{secrets.token_hex(6)}"  # with the seconds before it, it must fit Slurm's 32 bytes for a time


def _show(mark: str, *what: str) -> str:
    try:
        return run(["scontrol", "--all", "--details", "show", *what], time_format=f"%s{mark}")
    except SlurmCommandError as error:
        if "Invalid job id" in str(error) or str(error).endswith(" not found"):
            return ""
        raise


def _identities() -> dict[int, Identity]:
    """squeue puts any separator that we choose between its fields."""
    mark = _new_mark()
    columns = mark.join(("%A", "%U", "%V", "%j", ""))
    fields = run(["squeue", "--all", "--noheader", "--states=all", "-o", columns], time_format="%s").split(mark)
    rows = zip(*[iter(fields)] * 4)
    return {int(job_id): Identity(name, int(uid), int(submitted)) for job_id, uid, submitted, name in rows}


class CommandBackEnd:
    def jobs(
        self, job_id: str | None = None, identify: Callable[[], Mapping[int, Identity]] = _identities
    ) -> list[Job]:
        mark = _new_mark()
        # Not every release takes "12+1" here, but each answers "12" with all the components.
        asked = [job_id.partition("+")[0]] if job_id else []
        jobs = parse_jobs(_show(mark, "job", *asked), mark, functools.cache(identify))
        return [job for job in jobs if not job_id or job.answers_to(job_id)]

    def steps(self, job: Job) -> list[Step]:
        mark = _new_mark()
        return parse_steps(_show(mark, "step", str(job.job_id)), mark, job)

    def nodes(self) -> list[Node]:
        return parse_nodes(_show(_new_mark(), "node"))


def list_pids(node: str) -> list[tuple[int, int, str]]:
    """(PID, job id, step) from the slurmstepds of a node on this machine. Does not contact the controller."""
    rows = (line.split() for line in run(["scontrol", "listpids", "*", node], timeout=10).splitlines())
    return [
        (int(row[0]), int(row[1]), row[2].partition("+")[0])
        for row in rows
        if len(row) >= 3 and whole_number(row[0]) and whole_number(row[1])
    ]
