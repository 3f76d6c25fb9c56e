"""Which clusters a question is about. Everywhere, None stands for the cluster that this machine belongs to."""

from __future__ import annotations

import functools
import os
import re

from slurmkit.context import SALLOC, Place
from slurmkit.errors import BadValueError
from slurmkit.escaping import printable, quoted
from slurmkit.slurm.commands import run

_FIRST_FEDERATED_ID = 1 << 26  # the bits above name the cluster that the job was submitted to


def is_federated(job_id: int) -> bool:
    """Whether the id is one that a federation gave, and so names one job on all its clusters."""
    return job_id >= _FIRST_FEDERATED_ID


@functools.cache
def as_chosen(name: str) -> str | None:
    """A cluster's name as slurmdbd has it, or None if it is this machine's own."""
    from slurmkit.slurm.conf import settings_of  # slow to import, and most sites have one cluster

    return None if name.lower() == (settings_of(None).get("ClusterName") or "").lower() else name.lower()


def _registered() -> list[str]:
    """The clusters whose controllers slurmdbd can reach."""
    printed = run(["sacctmgr", "--noheader", "--parsable2", "show", "cluster", "format=cluster,controlport"])
    return [name for name, _, port in (line.partition("|") for line in printed.split()) if port != "0"]


def chosen_clusters(option: str | None = None) -> list[str | None]:
    """Return the clusters that --clusters names, or else SLURM_CLUSTERS: one name, several with commas, or `all`."""
    text = os.environ.get("SLURM_CLUSTERS", "") if option is None else option
    names = [name for name in re.split(r"[,\s]+", text) if name]
    if not names and option is not None:
        raise BadValueError("--clusters is empty; give a name that `sacctmgr show clusters` lists")
    if text.strip().lower() in ("all", "-1"):
        names = _registered()
    return list(dict.fromkeys(map(as_chosen, names))) or [None]


def require_known(clusters: list[str | None]) -> None:
    """Raise for a name that slurmdbd does not have, for which sacct would only list no jobs."""
    if named := [name for name in clusters if name]:
        known = run(["sacctmgr", "--noheader", "--parsable2", "show", "cluster", "format=cluster"]).split()
        if unknown := [name for name in named if name not in known]:
            raise BadValueError(
                f"there is no cluster {quoted(unknown[0])}; check -M and SLURM_CLUSTERS against {describe(known)}"
            )


def describe(clusters: list[str] | list[str | None]) -> str:
    """List their names, with commas."""
    from slurmkit.slurm.conf import settings_of

    return printable(", ".join(name or settings_of(None).get("ClusterName") or "this one" for name in clusters))


def one_cluster(option: str | None = None) -> str | None:
    """Return the one cluster that is chosen. Raises if there are several."""
    first, *others = clusters = chosen_clusters(option)
    if others:
        raise BadValueError(f"this reads one cluster at a time; choose one of {describe(clusters)} with -M")
    return first


def on_several(job_id: str, clusters: list[str | None]) -> BadValueError:
    return BadValueError(
        f"the clusters {describe(clusters)} each have a job {job_id}; choose one with -M or SLURM_CLUSTERS"
    )


def cluster_of_own_job(place: Place) -> str | None:
    """Where the job that this process is in runs. Only the shell of `salloc --clusters` is on another's machine."""
    name = place.job.text("SLURM_CLUSTER_NAME")
    return as_chosen(name) if name and place.context == SALLOC else None
