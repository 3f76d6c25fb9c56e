"""The body of `slurmkit cpus`. Scripts call it in place of nproc, so it imports little unless it has a remark."""

import os

from slurmkit.context import OVERRIDE, SALLOC, here
from slurmkit.sizing.cpus import cpus


def _remark(text: str) -> None:
    from slurmkit.cli.output import remark

    remark(text)


def print_cpus(*, physical: bool, job: bool) -> int:
    """Returns the exit status."""
    if job:
        from slurmkit.context.allocation import allocation

        if not (found := allocation()):
            _remark("--job needs the variables of a Slurm job; run it under sbatch, salloc or srun, or leave --job out")
            return 2
        count = found.total_cpus
    else:
        count, place = cpus(physical=physical), here()
        if not place.own.number(OVERRIDE) and place.context == SALLOC:
            from slurmkit.sizing.explain import SALLOC_FIX, SALLOC_MESSAGE

            _remark(f"{SALLOC_MESSAGE} {SALLOC_FIX}")
        if OVERRIDE in place.own.ignored:
            _remark(place.own.ignored[OVERRIDE])
    try:
        print(count, flush=True)
    except OSError as error:
        _remark(f"cannot write the count: {error.strerror}")
        os._exit(2)  # a normal exit would flush again, and print a traceback
    return 0
