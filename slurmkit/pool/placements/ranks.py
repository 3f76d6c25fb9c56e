"""Noticing a driver that srun or mpirun has started several times over."""

from __future__ import annotations

import functools
from typing import NamedTuple

from slurmkit.context import STEP, Place
from slurmkit.context.ranks import mpi_variables, worker_share
from slurmkit.pool.placements.placement import logger


class Rank(NamedTuple):
    launcher: str
    number: int
    total: int


def rank_of(place: Place) -> Rank | None:
    """Return this process's place among the ranks that were started together with it.

    None if no launcher started it.
    """
    if names := mpi_variables(place):
        return Rank("mpirun", place.own.number(names[1], least=0) or 0, place.own.number(names[0]) or 1)
    if place.context == STEP and (total := place.job.number("SLURM_STEP_NUM_TASKS")):
        return Rank("srun", place.job.number("SLURM_PROCID", least=0) or 0, total)
    return None


@functools.cache  # once, however many pools the program makes
def _warn(rank: Rank) -> None:
    logger.warning(
        f"{rank.launcher} started this program {rank.total} times, so the whole pipeline runs in each rank, with a "
        f"pool of its own. Start it once, without {rank.launcher}: its pool then uses the whole job. "
        "If each rank is meant to have a pool, give where='local' (--where=local)"
    )


def warn_of_ranks(where: str, place: Place) -> None:
    """Log a warning in the first rank, if there are several. `where` is as the user gave it."""
    rank = None if where == "local" or worker_share(place) else rank_of(place)
    if rank and rank.total > 1 and rank.number == 0:
        _warn(rank)
