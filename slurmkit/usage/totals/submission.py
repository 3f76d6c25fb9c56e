"""How a job was submitted, as far as Slurm still knows: the lead of its --signal, and how it asked for memory."""

from __future__ import annotations

import re
from contextlib import suppress

from slurmkit.errors import SlurmkitError
from slurmkit.model.advice import Measurement
from slurmkit.model.job import Job
from slurmkit.notation.directives import as_command_line
from slurmkit.notation.releases import Release
from slurmkit.notation.warning_signal import parse_warning_signal
from slurmkit.slurm import sacct
from slurmkit.slurm.commands import cluster_options, installed_release, run

ANSWER_SECONDS = 5.0
_SIGNAL = re.compile(r"(?:^| )--si(?:g|gn|gna|gnal)?[= ]['\"]?([^ '\"-]+)")
_HAS_NO_DIRECTIVES = re.compile(r"^\S*(srun|salloc)( |$)| --wrap[= ]")


def signal_lead(submit_line: str, script: str, variable: str, release: Release) -> int | None:
    """Return the longest lead that any of these names, 0 if the job has none, and None if that cannot be told.

    `variable` is SBATCH_SIGNAL. Each is empty if it is not known.
    """
    words = [submit_line, *as_command_line(script, release), f"--signal={variable}"]
    if signals := list(filter(None, map(parse_warning_signal, _SIGNAL.findall(" ".join(words))))):
        return max(signal.lead_seconds for signal in signals)
    return 0 if submit_line and (script or _HAS_NO_DIRECTIVES.search(submit_line)) else None


def read_signal_lead(job: Job, variable: str, *, is_in_queue: bool) -> int | None:
    """Slurm shows no job's --signal, so read its submit line and its script."""
    job_id, line, script = str(job.job_id), "", ""
    try:
        release = installed_release()
    except SlurmkitError:
        return None
    if release.accounting_keeps_submit_line:
        with suppress(SlurmkitError):
            recorded = sacct.Accounting(release, ["submit_line"], (), job.cluster, ANSWER_SECONDS).jobs([job_id])
            line = next((one.submit_line for one in recorded if one.submit_line), "")
    with suppress(SlurmkitError):
        if is_in_queue:
            argv = ["scontrol", *cluster_options(job.cluster), "write", "batch_script", job_id, "-"]
            script = run(argv, timeout=ANSWER_SECONDS)
        elif line:
            script = sacct.scripts([str(job.leading_id)], job.cluster).get(job.leading_id, "")
    return signal_lead(line, script if script.startswith("#!") else "", variable, release)


def with_memory_request(measured: Measurement, current: Job) -> Measurement:
    """Add what the controller knows and accounting does not: whether it asked for memory by the node or by the CPU."""
    request = current.requested
    if request.mib_per_gpu or measured.memory_is_divided:
        return measured
    if request.mib_per_cpu:
        return measured._replace(memory_is_divided=request.tasks != 1, mib_per_cpu=request.mib_per_cpu)
    return measured._replace(memory_is_per_cpu=not request.mib_per_node)
