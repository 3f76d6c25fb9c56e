"""Which of a pending job's reasons are about a limit of its account or QOS."""

from __future__ import annotations

import re

from slurmkit.slurm.limit_names import limit_named_by

_VAGUE = re.compile(r"AccountingPolicy|(Association|QOS)(Job|Resource|Time)Limit")


def is_limit(reason: str) -> bool:
    return bool(limit_named_by(reason) or _VAGUE.fullmatch(reason))
