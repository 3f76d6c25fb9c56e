"""An environment for submitting a job from inside another. sbatch and srun clear nothing that they inherit."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from slurmkit.context import INTERACTIVE, OVERRIDE, STEP, TORCH_VARIABLE, Place, Variables, here, launch_environment
from slurmkit.context.thread_variables import MARKER, set_by_slurmkit, users_options
from slurmkit.host import Host
from slurmkit.notation.devices import VISIBLE_DEVICES
from slurmkit.notation.srun_variables import variables_of

# How to reach Slurm, and preferences that only a user or site sets. Slurm adds variables in every release, so
# the rest of SLURM_* goes unless it is listed here.
_SETTINGS = re.compile(
    r"SLURM_(CONF|CONF_SERVER|JWT|SACK_\w+|MUNGE_\w+|TIME_FORMAT|BITSTR_LEN|DEBUG_FLAGS|EXIT_\w+"
    r"|WHOLE|HOME|ROOT|DIR|INCLUDE_DIR|LIB_DIR)|SRUN_EXPORT_ENV|PMIX_(MCA_\w+|INSTALL_PREFIX)"
)
# srun reads these, and no command of Slurm's sets them.
USERS_SRUN_OPTIONS = """account bcast bcast-exclude cluster-constraint clusters compress constraint disable-status
    epilog exact kill-on-bad-exit no-kill overlap partition prolog qos reservation send-libs signal task-epilog
    task-prolog threads time unbuffered wait wckey""".split()
# Users set these too, but so does Slurm: for a job from sbatch's or salloc's options, and for a step from srun's.
_SET_FOR_A_JOB = variables_of("hint", "cpu-freq")
_SET_FOR_A_STEP = variables_of("mpi", "cpu-freq")
_OF_A_JOB = re.compile(
    r"(SLURMD?_|SLURMKIT_(TASK|WORKER)_|_SLURM_|SRUN_|SBATCH_(CPU|MEM)_BIND|PMIX?_|MPI_LOCAL|MV2_COMM_WORLD_|PALS_|TORCHELASTIC_"
    r"|OMPI_(COMM_WORLD_|UNIVERSE_SIZE|APP_CTX_|NUM_APP_CTX|FIRST_RANKS|MCA_(ess|orte_(hnp|local_daemon|ess)))).*"
)
_OF_TORCHRUN = re.compile(r"((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)")


def _script_environment(host: Host, pid: int | str, variables: Variables) -> dict[str, str]:
    """What the batch script or salloc shell above a process started with. `variables` are that process's."""
    for parent in host.ancestors(pid):
        if host.read(f"/proc/{parent}/comm") == "salloc\n":
            return host.environment(pid)
        pid = parent
    return launch_environment(host, variables)


def _is_the_jobs(name: str, value: str, launched: Mapping[str, str]) -> bool:
    """Whether sbatch or salloc set it, given what the job's script started with."""
    if name not in _SET_FOR_A_JOB or launched.get(name) != value:
        return False
    # They put their own variables after those that they inherited, so only Slurm's follow one that they set.
    names = list(launched)
    return all(other.startswith(("SLURM_", "SRUN_")) for other in names[names.index(name) :][:3])


def _is_users(name: str, value: str, place: Place) -> bool:
    """Tell whether the user set a variable that Slurm sets too."""
    host = place.host
    if place.context not in (STEP, INTERACTIVE):
        return not _is_the_jobs(name, value, _script_environment(host, "self", place.own))
    if not (launched := launch_environment(host, place.own)):
        return name not in _SET_FOR_A_STEP
    if launched.get(name) != value:
        return True  # it was set after the task began
    # Only srun's own environment tells more, and srun may be on another machine.
    sruns = {pid: Variables(host.environment(pid)) for pid in place.sruns_here()}
    for pid, variables in sruns.items():
        inherited = variables.environ.get(name, "")
        if inherited.lower() == value.lower():  # srun passes on a frequency of `low` as `Low`
            return not _is_the_jobs(name, inherited, _script_environment(host, pid, variables))
    return bool(sruns) and name not in _SET_FOR_A_STEP


def job_variables(place: Place) -> list[str]:
    """The names of the variables that are true of the current job, step or rank alone."""
    environ, kept = place.own.environ, set(variables_of(*USERS_SRUN_OPTIONS))
    kept |= {n for n in (*_SET_FOR_A_JOB, *_SET_FOR_A_STEP) if n in environ and _is_users(n, environ[n], place)}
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
        or (_OF_A_JOB.fullmatch(name) and not _SETTINGS.fullmatch(name) and name not in kept)
        or (TORCH_VARIABLE in environ and _OF_TORCHRUN.fullmatch(name))
    ]


def clean_env() -> dict[str, str]:
    """A copy of the environment without the current job in it, for `subprocess.run(["sbatch", ...], env=...)`.

    srun makes a new job under it. For a step of the current job, give srun `--jobid`.
    """
    dropped = set(job_variables(here()))
    kept = {name: value for name, value in os.environ.items() if name not in dropped}
    return kept | {name: value for name, value in users_options(os.environ).items() if value}
