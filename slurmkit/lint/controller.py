"""The controller's own verdict on a script, and the requests that it accepts but will never start."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping

from slurmkit.errors import SlurmCommandError
from slurmkit.findings import Finding
from slurmkit.lint.catalog import finding
from slurmkit.lint.parse.script import JobScript
from slurmkit.slurm import sbatch, scontrol
from slurmkit.slurm.commands import run_for_stderr
from slurmkit.slurm.pending import obstacle
from slurmkit.slurm.scontrol import Partition

# Real sbatch accepts some of the jobs that get this from --test-only. They wait for nodes that are down or absent.
_NO_SUCH_NODES = "Requested node configuration is not available"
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


class Controller:
    """The controller's judge of scripts. It asks once for each script, and once in all for the partitions."""

    @functools.cached_property
    def _partitions(self) -> dict[str, Partition]:
        return {partition.name: partition for partition in scontrol.partitions()}

    def _never_starts(self, script: JobScript, job: Mapping[str, str], chosen: str) -> Finding | None:
        names = {chosen, *job.get("partition", chosen).split(",")}
        obstacles = {name: obstacle(job, self._partitions[name]) for name in names if name in self._partitions}
        if not all(obstacles.values()) or not (found := obstacles.get(chosen)):
            return None
        message = f"Slurm accepts the job but will not start it, since partition {chosen} {found.reason}"
        fix = "change the request, or choose another partition"
        is_sure = found.option == "partition" or not {"qos", "reservation"} & set(job)  # these can lift a limit
        return finding("never_starts", script.place_of(found.option), message, fix, is_sure=is_sure)

    def verdict(self, data: bytes, script: JobScript, job: Mapping[str, str]) -> Iterator[Finding]:
        try:
            said = run_for_stderr(["sbatch", "--test-only"], stdin=data)
        except SlurmCommandError as error:
            if error.returncode is None or sbatch.is_unanswered(error.stderr):
                raise
            yield _refusal(error.stderr, script)
            return
        accepted = _ACCEPTED.search(said)
        if accepted and (never := self._never_starts(script, job, accepted[4])):
            yield never
        else:
            where = f", for {accepted[2]} CPUs on {accepted[3]} in partition {accepted[4]}" if accepted else ""
            yield finding("controller_accepts", script.place_of(), f"Slurm accepts the job{where}", None)
