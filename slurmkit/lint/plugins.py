"""Options that a site's SPANK plugins add to sbatch."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection

from slurmkit.errors import SlurmCommandError
from slurmkit.slurm.commands import run

# Those of pyxis, Shifter, uenv, Singularity, auks, spank-x11 and the GPU mode plugin.
_COMMON = re.compile(
    r"(no-)?container-(image|mounts|workdir|name|save|mount-home|remap-root|entrypoint(-log)?|writable|readonly|env)"
    r"|image|volume|module|uenv|view|repo|environment|singularity-(container|bind|args)|auks|x11|gpu_cmode"
)


def parse_help(printed: str) -> list[str]:
    return re.findall(r"^\s+--([\w.-]+)", printed.partition("Options provided by plugins:")[2], re.M)


class PluginOptions:
    """The installed sbatch knows them. Without it, the common ones get the benefit of the doubt."""

    def __init__(self, listed: Collection[str] = (), *, asks_sbatch: bool = False) -> None:
        self._listed, self._asks_sbatch = listed, asks_sbatch

    @functools.cached_property
    def _installed(self) -> list[str] | None:
        try:
            return parse_help(run(["sbatch", "--help"], timeout=10)) if self._asks_sbatch else None
        except SlurmCommandError:
            return None

    def has(self, name: str) -> bool:
        if name in self._listed:
            return True
        if self._installed is None:
            return bool(_COMMON.fullmatch(name))
        return any(known.startswith(name) for known in self._installed)  # sbatch takes a name's beginning too
