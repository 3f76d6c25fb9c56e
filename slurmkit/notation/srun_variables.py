"""The variables that srun takes as its own options. A job exports many of them, which is how its steps inherit."""

from __future__ import annotations

from collections.abc import Mapping

from slurmkit.notation.options import MEMORY_OPTIONS, options_of
from slurmkit.notation.releases import Release

_NAMED_AFTER_THEIR_OPTION = """account acctg-freq bcast bcast-exclude cluster-constraint clusters compress
    consolidate-segments constraint core-spec cpu-bind cpus-per-gpu cpus-per-task delay-boot dependency disable-status
    distribution epilog exact exclusive external-launcher gpu-bind gpu-freq gpus gpus-per-node gpus-per-socket
    gpus-per-task gres gres-flags hint job-name mem-bind mem-per-cpu mem-per-gpu network no-kill ntasks
    ntasks-per-core ntasks-per-gpu ntasks-per-node ntasks-per-tres oom-kill-step open-mode overcommit overlap partition
    profile prolog qos reservation resv-ports send-libs signal spread-job spread-segments task-epilog task-prolog
    thread-spec threads threads-per-core tres-bind tres-per-task use-min-nodes wait wckey""".split()

# Of two variables for one option, the later wins.
OPTION_OF_VARIABLE = {
    "SLURM_BURST_BUFFER": "bb",
    "SLURM_CPU_FREQ_REQ": "cpu-freq",
    "SLURM_EXPORT_ENV": "export",
    "SLURM_JOB_ID": "jobid",
    "SLURM_JOB_NUM_NODES": "nodes",
    "SLURM_KILL_BAD_EXIT": "kill-on-bad-exit",
    "SLURM_LABELIO": "label",
    "SLURM_MEM_PER_NODE": "mem",
    "SLURM_MPI_TYPE": "mpi",
    "SLURM_NPROCS": "ntasks",
    "SLURM_TIMELIMIT": "time",
    "SLURM_UNBUFFEREDIO": "unbuffered",
    "SRUN_CPUS_PER_TASK": "cpus-per-task",
    "SRUN_EXPORT_ENV": "export",
    **{f"SLURM_{option.upper().replace('-', '_')}": option for option in _NAMED_AFTER_THEIR_OPTION},
}


def variables_of(*options: str) -> list[str]:
    """Return the variables that give srun one of these options, in any release."""
    return [variable for variable, option in OPTION_OF_VARIABLE.items() if option in options]


def inherited_options(given: Mapping[str, str], environ: Mapping[str, str], release: Release) -> dict[str, str]:
    """Return the options that an srun takes from `environ`, beside those that it was `given`."""
    unread = {"SLURM_CPUS_PER_TASK" if release.srun_ignores_job_cpus_per_task else "SRUN_CPUS_PER_TASK"}
    if not release.srun_inherits_ntasks_per_core:
        unread.add("SLURM_NTASKS_PER_CORE")
    replaced = {*given, *MEMORY_OPTIONS} if any(option in given for option in MEMORY_OPTIONS) else given
    known = options_of("srun", release)
    return {
        option: environ[variable]
        for variable, option in OPTION_OF_VARIABLE.items()
        if environ.get(variable) and variable not in unread and option in known and option not in replaced
    }
