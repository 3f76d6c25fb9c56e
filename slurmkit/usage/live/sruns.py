"""An srun's command line and variables, which only its own machine has."""

from __future__ import annotations

import os
from typing import NamedTuple

from slurmkit.host import Host
from slurmkit.host.cgroup_paths import step_of_cgroup
from slurmkit.notation.options import parse_command_line
from slurmkit.notation.releases import NEWEST, Release
from slurmkit.notation.srun_variables import OPTION_OF_VARIABLE


class Srun(NamedTuple):
    argv: list[str]
    variables: dict[str, str] | None  # those that srun reads; None for another user's

    def options(self, release: Release) -> dict[str, str]:
        """srun accepted them, so one that we do not know is a plugin's, and most of those take a value."""
        return parse_command_line("srun", self.argv[1:], release, unknown_takes_value=True)[0].options


def read_srun(host: Host, pid: int, job_id: int, *, same_host: bool) -> Srun | None:
    """The process `pid` here, if it is an srun of that job. Another host's PID may be any process on this one."""
    argv = host.read(f"/proc/{pid}/cmdline").removesuffix("\0").split("\0")
    if os.path.basename(argv[0]) != "srun":
        return None
    environment = host.environment(pid)
    variables = {name: value for name, value in environment.items() if name in OPTION_OF_VARIABLE}
    srun = Srun(argv, variables if environment else None)
    named = srun.options(NEWEST).get("jobid") or environment.get("SLURM_JOB_ID")
    held_by = step_of_cgroup(host.read(f"/proc/{pid}/cgroup").encode(errors="replace"))
    return srun if same_host or str(job_id) in (named, held_by and held_by[0]) else None
