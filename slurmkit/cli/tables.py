"""The look that the monitor's tables share."""

from __future__ import annotations

import io
import os
import sys

from rich.console import Console
from rich.table import Table

UNKNOWN = "?"


def new_console() -> Console:
    """In a pipe, nothing is cut to fit a width."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # for the ellipsis, outside UTF-8
    width = None if sys.stdout.isatty() or os.environ.get("COLUMNS") else 1000
    return Console(width=width, markup=False, emoji=False, highlight=False)


def new_table(*headings: str) -> Table:
    """A heading that starts with ">" is for a column of numbers."""
    table = Table(box=None, pad_edge=False, padding=(0, 1), header_style="bold")
    for heading in headings:
        table.add_column(heading.lstrip(">"), justify="right" if heading[0] == ">" else "left", no_wrap=True)
    return table


def size(count: int | None) -> str:
    """Bytes in at most five characters."""
    if not count:
        return UNKNOWN if count is None else "0"
    power = min(max((count.bit_length() - 1) // 10, 1), 5)
    value = count / 1024**power
    return f"{value:.{1 if value < 9.95 else 0}f}{'KMGTP'[power - 1]}"
