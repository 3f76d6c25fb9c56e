"""Linux's names for its signals."""

from __future__ import annotations

import signal


def signal_name(number: int) -> str | None:
    try:
        return signal.Signals(number).name
    except ValueError:
        return None
