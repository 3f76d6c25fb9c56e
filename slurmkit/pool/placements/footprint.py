"""The memory that the pool itself takes, and how many workers that leaves room for."""

from __future__ import annotations

from slurmkit.notation.sizes import MIB, format_bytes

# Each is what the process has to itself, rounded up. docs/figures.md has the measurements.
WORKER_BYTES = 12 * MIB
AGENT_BYTES = 45 * MIB
BESIDE_THE_DRIVER_BYTES = 55 * MIB  # dask's scheduler and the clean-up process


def driver_bytes() -> int:
    import psutil  # a pool that is given its size does without it

    return int(psutil.Process().memory_info().rss)


def fit_memory(wanted: int, memory_bytes: int, taken_bytes: int) -> tuple[int, str]:
    """How many of the workers to start, which is at least one, and if those are fewer, why."""
    count = min(max((memory_bytes - taken_bytes) // WORKER_BYTES, 1), wanted)
    if count == wanted:
        return count, ""
    return count, (
        f"memory limits the workers to {count} of {wanted}: there are {format_bytes(memory_bytes)}, of which the "
        f"pool and its driver take {format_bytes(taken_bytes // MIB * MIB)}, and an idle worker takes "
        f"{format_bytes(WORKER_BYTES)}. Ask Slurm for more with --mem, or set max_workers"
    )
