"""Noticing a driver that srun or mpirun has started several times over."""

from __future__ import annotations

import functools
from typing import NamedTuple

from slurmkit.context import BATCH, STEP, Place, launch_environment
from slurmkit.context.ranks import worker_share
from slurmkit.pool.placements.placement import logger

# Each launcher's variables for the number of ranks, and for this one's. mpirun may use srun to reach its nodes.
_OF_MPIRUN = {
    "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_RANK",
    "MV2_COMM_WORLD_SIZE": "MV2_COMM_WORLD_RANK",
    "PMI_SIZE": "PMI_RANK",  # Hydra, but also srun --mpi=pmi2
}


class Rank(NamedTuple):
    launcher: str
    number: int
    total: int


def rank_of(place: Place) -> Rank | None:
    """Return this process's place among the ranks that were started together with it.

    None if no launcher started it.
    """
    own = place.own
    # A batch script inherits the variables of a rank that submitted it.
    inherited = launch_environment(place.host, own) if place.context == BATCH else {}
    is_under_srun = place.context == STEP and own.text("SLURM_STEP_NUM_TASKS") == own.text("PMI_SIZE")
    for total_name, index_name in _OF_MPIRUN.items():
        if (total := own.number(total_name)) and inherited.get(total_name) != own.text(total_name):
            launcher = "srun" if is_under_srun and not own.text("MPI_LOCALNRANKS") else "mpirun"
            return Rank(launcher, own.number(index_name, least=0) or 0, total)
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
