"""Which clusters a question is about. Everywhere, None stands for the cluster that this machine belongs to."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence

from slurmkit.context import SALLOC, Place, here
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


def _registered(*, running_only: bool = False) -> list[str]:
    """List the clusters that slurmdbd has. One whose controller has stopped has no port."""
    printed = run(["sacctmgr", "--noheader", "--parsable2", "show", "cluster", "format=cluster,controlport"])
    rows = (line.partition("|") for line in printed.split())
    return [name for name, _, port in rows if port != "0" or not running_only]


def names_in(option: str | None) -> list[str]:
    """Split the value of --clusters, or else of SLURM_CLUSTERS: one name, several with commas, or `all`."""
    text = os.environ.get("SLURM_CLUSTERS", "") if option is None else option
    if not (names := [name for name in re.split(r"[,\s]+", text) if name]) and option is not None:
        raise BadValueError("--clusters is empty; give a name that `sacctmgr show clusters` lists")
    return names


def chosen_clusters(option: str | None = None, *, running_only: bool = False) -> list[str | None]:
    """Return the clusters to ask. With `running_only`, `all` leaves out those that have stopped, as for squeue."""
    names = names_in(option)
    if len(names) == 1 and names[0].lower() in ("all", "-1"):
        names = _registered(running_only=running_only)
    return list(dict.fromkeys(map(as_chosen, names))) or [None]


def clusters_for(job_ids: Sequence[str], option: str | None = None, *, running_only: bool = False) -> list[str | None]:
    """Return the clusters to ask about these jobs. Without --clusters, the job that we are in is sought on its own."""
    if option is None and job_ids and all(one == os.environ.get("SLURM_JOB_ID") for one in job_ids):
        return [cluster_of_own_job(here())]
    return chosen_clusters(option, running_only=running_only)


def require_known(clusters: list[str | None]) -> None:
    """Raise for a name that slurmdbd does not have, for which sacct would only list no jobs."""
    if named := [name for name in clusters if name]:
        known = _registered()
        if unknown := [name for name in named if name not in known]:
            raise BadValueError(
                f"there is no cluster {quoted(unknown[0])}; check -M and SLURM_CLUSTERS against {describe(known)}"
            )


def describe(clusters: list[str] | list[str | None]) -> str:
    """List their names, with commas."""
    from slurmkit.slurm.conf import settings_of

    return printable(", ".join(name or settings_of(None).get("ClusterName") or "this one" for name in clusters))


def one_cluster(clusters: list[str | None]) -> str | None:
    """Return the one cluster that is chosen. Raises if there are several."""
    first, *others = clusters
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
