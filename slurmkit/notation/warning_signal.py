"""The value of --signal, such as `B:USR1@600`."""

from __future__ import annotations

import re
from typing import NamedTuple

DEFAULT_LEAD_SECONDS = 60
_VALUE = re.compile(r"(R?B?R?):?(\w+)(?:@\+?0*(\d{1,5}))?", re.I | re.A)


class WarningSignal(NamedTuple):
    signal: str  # a name or a number, as it was written
    lead_seconds: int  # how long before the time limit it is due
    is_for_script: bool  # or else for the steps


def parse_warning_signal(text: str) -> WarningSignal | None:
    """Return None if it has another form. Whether Slurm knows the signal is not checked."""
    if not (found := _VALUE.fullmatch(text)):
        return None
    return WarningSignal(found[2], int(found[3] or DEFAULT_LEAD_SECONDS), "B" in found[1].upper())
