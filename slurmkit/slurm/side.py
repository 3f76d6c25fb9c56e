"""Running a helper beside a job's steps, so that it blocks none of them and gets no GPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from slurmkit.notation.devices import NO_DEVICES
from slurmkit.notation.options import GPU_OPTIONS, MEMORY_OPTIONS, TASK_COUNT_OPTIONS
from slurmkit.notation.srun_variables import variables_of
from slurmkit.slurm import srun

# What srun would take as the step's own request. Beside the GPU options, --gres=none fails or is ignored.
_OTHER_REQUESTS = """cpus-per-task cpus-per-gpu ntasks-per-tres tres-per-task gres-flags gpu-freq exclusive exact
    distribution cpu-bind mem-bind gpu-bind tres-bind""".split()
_REQUESTS = variables_of(*GPU_OPTIONS, *MEMORY_OPTIONS, *TASK_COUNT_OPTIONS, *_OTHER_REQUESTS)
# Older releases leave these as they were, although the step has no GPU and another binding.
_STALE = ("SLURM_GPUS_ON_NODE", "SLURM_STEP_GPUS", "SLURM_CPU_BIND_", "SLURM_MEM_BIND_")


def without_gpus(environ: Mapping[str, str]) -> dict[str, str]:
    return {**environ, **NO_DEVICES, "SLURM_GPUS_ON_NODE": "0"}


def as_step(command: Sequence[str], environ: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """An srun for Slurm 22.05 or later, and its environment. The step runs on this node if that is the job's."""
    node = environ.get("SLURMD_NODENAME")
    kept = {name: value for name, value in environ.items() if name not in _REQUESTS and not name.startswith(_STALE)}
    # Slurm unsets the GPU variables, which to CUDA means every GPU at a site that does not confine devices.
    hide_gpus = ["env", *(f"{name}={value}" for name, value in NO_DEVICES.items())]
    # Through sh, as env would take a program with = in its name for a variable. srun reads a lone : as a separator.
    quoted_words = " ".join("':'" if word == ":" else f'"${{{n}}}"' for n, word in enumerate(command, start=1))
    words = ["" if word == ":" else word for word in command]
    program = [*hide_gpus, "sh", "-c", f"exec {quoted_words}", "slurmkit side", *words]
    return srun.overlapping([node] if node else [], ["--gres=none"], program), kept
