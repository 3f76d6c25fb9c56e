"""An environment for submitting a job from inside another. sbatch and srun clear nothing that they inherit."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from slurmkit.context.ranks import TORCH_VARIABLE
from slurmkit.context.thread_variables import MARKER, set_by_slurmkit
from slurmkit.context.variables import OVERRIDE
from slurmkit.notation.devices import VISIBLE_DEVICES

# How to reach Slurm, and preferences that only a user or site sets. Slurm adds variables in every release, so
# the rest of SLURM_* goes unless it is listed here.
_SETTINGS = re.compile(
    r"SLURM_(CONF|CONF_SERVER|CLUSTERS|JWT|SACK_\w+|MUNGE_\w+|TIME_FORMAT|BITSTR_LEN|DEBUG_FLAGS|EXIT_\w+"
    r"|ACCOUNT|PARTITION|QOS|RESERVATION|WCKEY|WHOLE|HOME|ROOT|DIR|INCLUDE_DIR|LIB_DIR)"
    r"|SRUN_EXPORT_ENV|PMIX_(MCA_\w+|INSTALL_PREFIX)"
)
_OF_A_JOB = re.compile(
    r"(SLURMD?_|SLURMKIT_(TASK|WORKER)_|_SLURM_|SRUN_|SBATCH_(CPU|MEM)_BIND|PMIX?_|MPI_LOCAL|MV2_COMM_WORLD_|PALS_|TORCHELASTIC_"
    r"|OMPI_(COMM_WORLD_|UNIVERSE_SIZE|APP_CTX_|NUM_APP_CTX|FIRST_RANKS|MCA_(ess|orte_(hnp|local_daemon|ess)))).*"
)
_OF_TORCHRUN = re.compile(r"((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)")


def job_variables(environ: Mapping[str, str]) -> list[str]:
    """The names of the variables that are true of the current job, step or rank alone."""
    exact = {*VISIBLE_DEVICES, "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", OVERRIDE, MARKER, *set_by_slurmkit(environ)}
    if environ.get("ENVIRONMENT") == "BATCH":
        exact.add("ENVIRONMENT")
    # Sites give each job a scratch directory, and delete it when that job ends.
    if environ.get("SLURM_JOB_ID") in re.findall(r"\d+", environ.get("TMPDIR", "")):
        exact.add("TMPDIR")
    return [
        name
        for name in environ
        if name in exact
        or (_OF_A_JOB.fullmatch(name) and not _SETTINGS.fullmatch(name))
        or (TORCH_VARIABLE in environ and _OF_TORCHRUN.fullmatch(name))
    ]


def clean_env() -> dict[str, str]:
    """A copy of the environment without the current job in it, for `subprocess.run(["sbatch", ...], env=...)`.

    srun makes a new job under it. For a step of the current job, give srun `--jobid`.
    """
    dropped = set(job_variables(os.environ))
    return {name: value for name, value in os.environ.items() if name not in dropped}
