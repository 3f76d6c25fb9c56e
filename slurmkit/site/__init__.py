"""Site policy: the cli_filter and the SPANK plugin, from settings to installed files."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from slurmkit.errors import BadValueError, SlurmkitError, quoted

# A wheel has lua/ and c_ext/ in here. A checkout has them at its top.
_PACKAGED = Path(__file__).parent / "sources"
SOURCES = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[2]


class PolicyError(SlurmkitError):
    """Settings, or a site's files, that cannot be used as they are."""


class Version(NamedTuple):
    """A release of Slurm."""

    year: int
    month: int

    def __str__(self) -> str:
        return f"{self.year}.{self.month:02}"

    @classmethod
    def parse(cls, text: str) -> Version:
        match = re.fullmatch(r"(\d\d)\.(0[1-9]|1[0-2])([.-][\w.-]*)?", text.strip(), re.A)
        if not match or (version := cls(int(match[1]), int(match[2]))) < OLDEST:
            raise BadValueError(f"{quoted(text)} is not a Slurm release from {OLDEST} on; write it like {NEWEST}")
        return version


OLDEST, NEWEST = Version(20, 11), Version(26, 5)


@dataclass(frozen=True)
class Problem:
    """What `policy check` or `spank check` found."""

    kind: str
    message: str
    fix: str
