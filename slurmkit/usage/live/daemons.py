"""What slurmd and slurmstepd give away to any user: their command lines and their sockets."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from slurmkit.context import NAMED_STEPS
from slurmkit.host import Host
from slurmkit.host.processes import Process

SLURMD, SLURMSTEPD = b"slurmd", b"slurmstepd"


def find_daemons(processes: Iterable[Process]) -> list[Process]:
    """Anyone can give a process these names, so they must be root's, unless Slurm itself runs without root."""
    named = [process for process in processes if process.name in (SLURMD, SLURMSTEPD)]
    owners = {0} if any(p.uid == 0 for p in named) else {p.uid for p in named if p.name == SLURMD}
    return [process for process in named if process.uid in owners]


def node_of_slurmd(host: Host, pid: int) -> str | None:
    """The name in `slurmd -N NAME`."""
    given = re.search(r"\0-[A-Za-z]*?N\0?([^\0]+)", host.read(f"/proc/{pid}/cmdline"))
    return given[1] if given else None


def _is_roots(path: str) -> bool:
    try:
        return os.lstat(path).st_uid == 0
    except (OSError, ValueError):
        return False


def listening_steps(host: Host) -> dict[tuple[int, str], set[str]]:
    """The nodes on this machine of each (job id, step), from the names of slurmstepd's sockets."""
    steps: dict[tuple[int, str], set[str]] = {}
    sockets = re.findall(r" (/\S*/([^/\s]+)_(\d{1,10})\.(\d+)(?:\.\d+)?)$", host.read("/proc/net/unix"), re.M | re.A)
    for path, node, job_id, step in set(sockets):
        if _is_roots(host.root + path):  # anyone can make a socket with such a name
            steps.setdefault((int(job_id), NAMED_STEPS.get(step, step)), set()).add(node)
    return steps
