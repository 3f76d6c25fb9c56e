"""`slurmkit.jobs()` and `slurmkit.job(id)`, and the choice of a back end."""

from __future__ import annotations

import importlib.machinery
import os
import sys
from collections.abc import Callable
from typing import TypeVar

from slurmkit.slurm.from_commands import CommandBackEnd
from slurmkit.slurm.from_pyslurm import PyslurmBackEnd, PyslurmError
from slurmkit.slurm.records import Controller, Job, UnknownJobError, parse_job_id

T = TypeVar("T")
_pyslurm_failures: list[PyslurmError] = []  # after one, this process does not wait for pyslurm again


def _has_pyslurm() -> bool:
    if _pyslurm_failures or os.environ.get("SLURMKIT_PYSLURM", "").strip() == "0" or not sys.executable:
        return False
    return importlib.machinery.PathFinder.find_spec("pyslurm") is not None  # finds it without running it


def ask(question: Callable[[Controller], T]) -> T:
    """Put a question to pyslurm if one is installed that works with this Slurm, and else to Slurm's commands."""
    if _has_pyslurm():
        try:
            return question(PyslurmBackEnd())
        except PyslurmError as error:
            _pyslurm_failures.append(error)
    return question(CommandBackEnd())


def jobs() -> list[Job]:
    """Every job that the controller shows you, by id: waiting, running, or ended in the last few minutes."""
    return ask(lambda controller: controller.jobs())


def job(job_id: int | str) -> Job:
    """One job: `1234`, the array task `"1234_5"`, or the component `"1234+1"`.

    Raises a SlurmkitError that is also a LookupError if the controller shows no such job.
    """
    wanted = parse_job_id(job_id)
    found = ask(lambda controller: controller.jobs(wanted))
    if not found:
        raise UnknownJobError(wanted)
    return next((job for job in found if str(job.job_id) == wanted), found[0])
