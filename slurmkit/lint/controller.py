"""The controller's own verdict on a script, and the requests that it accepts but will never start."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from slurmkit.errors import SlurmCommandError
from slurmkit.findings import Finding
from slurmkit.lint.catalog import finding
from slurmkit.lint.parse.script import JobScript
from slurmkit.model.resources import obstacle
from slurmkit.model.shape import Shape
from slurmkit.notation.releases import Release
from slurmkit.notation.times import parse_duration
from slurmkit.site.job_shape import job_shape
from slurmkit.slurm import sbatch
from slurmkit.slurm.clusters import chosen_clusters
from slurmkit.slurm.commands import run_on_text
from slurmkit.slurm.controller import connect

if TYPE_CHECKING:
    from slurmkit.diagnose.cluster import Cluster

# Real sbatch accepts some of the jobs that get this from --test-only. They wait for nodes that are down or absent.
_NO_SUCH_NODES = "Requested node configuration is not available"
_TOO_LARGE = re.compile(f"{_NO_SUCH_NODES}|More processors requested|can ?not be satisfied")
_ACCEPTED = re.compile(r"Job \d+ to start at (\S+) (?:a )?using (\d+) processors on nodes (\S+) in partition (\S+)")
# The directive that a refusal with these words is most likely about.
_OPTIONS_BY_WORDS = {
    "time limit": ("time",),
    "memory": ("mem", "mem-per-cpu", "mem-per-gpu"),
    "account": ("account",),
    "qos": ("qos",),
    "feature": ("constraint",),
    "gres": ("gres", "gpus", "gpus-per-node", "gpus-per-task"),
    "license": ("licenses",),
    "reservation": ("reservation",),
    "dependency": ("dependency",),
    "array": ("array",),
    "node name": ("nodelist", "exclude"),
    "node count": ("nodes",),
    "cpu": ("cpus-per-task", "ntasks"),
    "processors": ("ntasks", "cpus-per-task"),
    "partition": ("partition",),
}


def _refusal(stderr: str, script: JobScript) -> Finding:
    lines = (re.sub(r"^(sbatch: |error: |allocation failure: )+", "", line) for line in stderr.splitlines())
    said = "; ".join(filter(None, lines))
    options = next((options for words, options in _OPTIONS_BY_WORDS.items() if words in said.lower()), ())
    place = script.place_of(*options)
    if said.endswith(_NO_SUCH_NODES):
        fix = "compare the request with `sinfo --format='%P %a %D %c %m %G %f'`"
        return finding("never_starts", place, f"no nodes can run this job as they stand: {said}", fix)
    return finding("controller_refusal", place, f"Slurm refuses the job: {said}", None)


def _least_request(job: Mapping[str, str], release: Release) -> Shape:
    """Return the nodes and the --mem to hold against a partition. Its MinNodes raises a count that is left open."""
    shape = job_shape(job, release)
    most_nodes = shape.most_nodes if "nodes" in job else None
    return Shape(shape.nodes, most_nodes, mib_per_node=shape.mib_per_node if "mem" in job else 0)


def _clusters_of(job: Mapping[str, str]) -> Sequence[str | None]:
    return chosen_clusters(job.get("clusters") or os.environ.get("SBATCH_CLUSTERS") or None, running_only=True)


class ControllerCheck:
    """The controller's judge of scripts. It asks once for each script, and once in all for the partitions."""

    def __init__(self) -> None:
        self._partitions = functools.cache(lambda cluster: {one.name: one for one in connect(cluster).partitions()})
        self._clusters: dict[str | None, Cluster] = {}

    def _with_its_cause(self, refusal: Finding, script: JobScript, job: Mapping[str, str]) -> Finding:
        """Say what the nodes lack, where Slurm says only that none will do."""
        from slurmkit.diagnose.cluster import Cluster  # slow to import
        from slurmkit.diagnose.pending.placement import judge_request

        name, *others = _clusters_of(job)
        if others or not _TOO_LARGE.search(refusal.message) or len(script.header.components) > 1:
            return refusal
        cluster = self._clusters.get(name) or self._clusters.setdefault(name, Cluster(name))
        if not (cause := judge_request(job_shape(job, script.release), job.get("partition"), cluster)):
            return refusal
        message = f"{refusal.message}. That is because {cause.because.rstrip('.')}"
        return replace(refusal, message=message, fix=" ".join(cause.next_steps) or refusal.fix)

    def _never_starts(self, script: JobScript, job: Mapping[str, str], chosen: str) -> Finding | None:
        cluster, *others = _clusters_of(job)
        if others:  # sbatch chooses among them as it submits
            return None
        names, partitions = {chosen, *job.get("partition", chosen).split(",")}, self._partitions(cluster)
        request, time = _least_request(job, script.release), parse_duration(job.get("time-min") or job.get("time", ""))
        obstacles = {name: obstacle(request, time, partitions[name]) for name in names if name in partitions}
        if not all(obstacles.values()) or not (found := obstacles.get(chosen)):
            return None
        message = f"Slurm accepts the job but will not start it, since partition {chosen} {found}"
        fix = "change the request, or choose another partition"
        is_sure = found.option == "partition" or not {"qos", "reservation"} & set(job)  # these can lift a limit
        return finding("never_starts", script.place_of(found.option), message, fix, is_sure=is_sure)

    def verdict(self, data: bytes, script: JobScript, job: Mapping[str, str]) -> Iterator[Finding]:
        try:
            said = run_on_text(["sbatch", "--test-only"], data, {"SLURM_CLUSTERS": os.environ.get("SLURM_CLUSTERS")})
        except SlurmCommandError as error:
            if error.returncode is None or sbatch.is_unanswered(error.stderr):
                raise
            yield self._with_its_cause(_refusal(error.stderr, script), script, job)
            return
        accepted = _ACCEPTED.search(said)
        if accepted and (never := self._never_starts(script, job, accepted[4])):
            yield never
        else:
            where = f", for {accepted[2]} CPUs on {accepted[3]} in partition {accepted[4]}" if accepted else ""
            yield finding("controller_accepts", script.place_of(), f"Slurm accepts the job{where}", None)
