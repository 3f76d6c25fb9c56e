"""How every command prints: results on stdout, remarks on stderr, and other people's text only as text."""

from __future__ import annotations

import contextlib
import io
import itertools
import json
import os
import sys
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from slurmkit.escaping import printable, without_surrogates
from slurmkit.notation.sizes import MIB, format_bytes_briefly
from slurmkit.plain_data import plain_data
from slurmkit.progress import ProgressBar

if TYPE_CHECKING:
    from rich.console import Console

    from slurmkit.usage.live.gpus import GpuRow

UNKNOWN = "?"
_WIDE_ENOUGH = 1000  # columns, so that nothing is cut to fit


def remark(text: str) -> None:
    print("slurmkit:", "\n".join(map(printable, text.split("\n"))), file=sys.stderr, flush=True)


def print_json(report: object) -> None:
    """Print a report as JSON."""
    print(json.dumps(plain_data(report), indent=2), flush=True)


def to_text(name: str) -> str:
    """Return `name` in characters that stdout can show, and that no terminal obeys."""
    if name.isascii():
        return printable(name)
    encoding = sys.stdout.encoding or "ascii"
    return printable(without_surrogates(name)).encode(encoding, "backslashreplace").decode(encoding)


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(to_text(line), flush=True)


def size_cell(size: int | None) -> str:
    return UNKNOWN if size is None else format_bytes_briefly(size)


def describe_gpu(gpu: GpuRow) -> str:
    name = " ".join(str(part) for part in ("GPU", gpu.index, gpu.name) if part is not None)
    if gpu.utilization_percent is None and gpu.memory_used_bytes is None:
        return f"{name}: use unknown"
    percent = UNKNOWN if gpu.utilization_percent is None else f"{gpu.utilization_percent:.0f}%"
    return f"{name}: {percent} busy, {size_cell(gpu.memory_used_bytes)} of {size_cell(gpu.memory_bytes)}"


def new_console() -> Console:
    from rich.console import Console  # slow to import, and --json has no use for it

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # for the ellipsis, outside UTF-8
    width = None if sys.stdout.isatty() or os.environ.get("COLUMNS") else _WIDE_ENOUGH
    return Console(width=width, markup=False, emoji=False, highlight=False)


def column_widths(rows: Iterable[Sequence[str]]) -> list[int]:
    """Return the width on the screen of each column's widest cell. A row may be short."""
    from rich.cells import cell_len

    columns = itertools.zip_longest(*rows, fillvalue="")
    return [max(len(cell) if cell.isascii() else cell_len(cell) for cell in cells) for cells in columns]


def fit_cell(cell: str, width: int, is_number: bool) -> str:
    """Pad a cell to this width on the screen, or cut it with an ellipsis. Numbers are aligned to the right.

    Tables are laid out with this, because rich's Table takes a millisecond for each row.
    """
    if cell.isascii() and len(cell) <= width:
        return cell.rjust(width) if is_number else cell.ljust(width)
    from rich.cells import cell_len, set_cell_size

    if (spare := width - cell_len(cell)) < 0:
        return set_cell_size(cell, width - 1) + "…"
    return " " * spare + cell if is_number else cell + " " * spare


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table. A heading that starts with ">" is for numbers. A cell of None is unknown; a row may be short."""
    import click

    table = [[heading.lstrip(">") for heading in headings]]
    table += [[UNKNOWN if cell is None else to_text(str(cell)) for cell in row] for row in rows]
    widths, are_numbers = column_widths(table), [heading.startswith(">") for heading in headings]
    first, *rest = ("  ".join(map(fit_cell, cells, widths, are_numbers)).rstrip() for cells in table)
    click.echo("\n".join([click.style(first, bold=True), *rest]))


class Progress(contextlib.AbstractContextManager["Progress"]):
    """A report of slow work: a bar in a terminal, and a remark every ten seconds elsewhere."""

    def __init__(self) -> None:
        self._bar: ProgressBar | None = None
        self._in_terminal = sys.stderr.isatty()
        self._due = time.monotonic() + (1 if self._in_terminal else 3)

    def show(self, done: int, total: int | None, after_bar: str, sentence: str) -> None:
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + (0.2 if self._in_terminal else 10)
        if self._in_terminal:
            self._bar = self._bar or ProgressBar()
            self._bar.show(done, total, after_bar)
        else:
            remark(sentence)

    def reading(self, name: str, done: int, size: int | None) -> None:
        """Show how much of a file has been read. `done` and `size` are in bytes."""
        shown = printable(os.path.basename(name))[:50]
        amount = f"{min(done / size, 1):.0%}" if size else f"{done // MIB} MiB"
        self.show(done // MIB, size // MIB if size else None, f"MiB of {shown}", f"reading {shown}: {amount}")

    def __exit__(self, *exception: object) -> None:
        if self._bar:
            self._bar.hide()
