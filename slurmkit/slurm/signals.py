"""Which of a step's processes get a signal that is sent to the step."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress

from slurmkit.errors import SlurmkitError
from slurmkit.textfile import read_text


def reaches_every_process(environ: Mapping[str, str]) -> bool:
    """Tell whether a step's signal reaches every process, and not only each task's first. False if that is unknown."""
    if "SLURMD_NODENAME" not in environ:
        return False
    from slurmkit.slurm.conf import SlurmConf, find_conf_dir  # a pool on a laptop starts sooner without it

    with suppress(OSError, SlurmkitError):
        if directory := find_conf_dir():
            if SlurmConf(directory).value("ProctrackType").endswith("linuxproc"):
                return True
            return bool(
                re.search(r"^\s*SignalChildrenProcesses\s*=\s*yes", read_text(directory / "cgroup.conf"), re.I | re.M)
            )
    return False
