"""The one way to read jobs, steps and nodes: `ask`, which chooses a back end."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

from slurmkit.notation.job_ids import parse_job_id
from slurmkit.slurm import pyslurm_process
from slurmkit.slurm.commands import TIMEOUT_SECONDS
from slurmkit.slurm.pyslurm_back_end import PyslurmBackEnd
from slurmkit.slurm.records import Job, Step, UnknownJobError, main_part
from slurmkit.slurm.scontrol import CommandBackEnd

T = TypeVar("T")


def ask(question: Callable[[CommandBackEnd], T], timeout: float = TIMEOUT_SECONDS) -> T:
    """Put a question to pyslurm if one that works with this Slurm has loaded, and else to Slurm's commands."""
    if (process := pyslurm_process.current()) and process.is_ready():
        began = time.monotonic()
        try:
            return question(PyslurmBackEnd(process, timeout))
        except pyslurm_process.PyslurmError:
            timeout -= time.monotonic() - began
    return question(CommandBackEnd(timeout))


def ask_own_cluster(question: Callable[[CommandBackEnd], T]) -> T:
    """As `ask`, whatever SLURM_CLUSTERS names: about the jobs and steps that slurmkit itself starts."""
    return question(CommandBackEnd(own_cluster=True))


def _require_job(controller: CommandBackEnd, job_id: str) -> Job:
    if not (found := main_part(controller.jobs(job_id), job_id)):
        raise UnknownJobError(job_id)
    return found


def find_job(job_id: str, *, layouts: bool = True, timeout: float = TIMEOUT_SECONDS) -> Job | None:
    return main_part(ask(lambda controller: controller.jobs(job_id, layouts=layouts), timeout), job_id)


def job_and_steps(job_id: str) -> tuple[Job, list[Step]]:
    """In one question. A second would start pyslurm, which saves no command for a job that runs an srun."""

    def question(controller: CommandBackEnd) -> tuple[Job, list[Step]]:
        found = _require_job(controller, job_id)
        return found, controller.steps(found)

    return ask(question)


def jobs() -> list[Job]:
    """Every job that the controller shows you, by id: waiting, running, or ended in the last few minutes."""
    return ask(lambda controller: controller.jobs())


def job(job_id: int | str) -> Job:
    """One job: `1234`, the array task `"1234_5"`, or the component `"1234+1"`.

    Raises a SlurmkitError that is also a LookupError if the controller shows no such job.
    """
    wanted = parse_job_id(job_id)
    return ask(lambda controller: _require_job(controller, wanted))
