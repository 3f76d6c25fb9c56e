"""A node's sockets, cores and threads: a column for each core, a line for each of its threads."""

from __future__ import annotations

import math
import string
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from rich.text import Text

from slurmkit.host.topology import Sockets, in_slurm_order
from slurmkit.usage.live.report import JobRow, NodeRow

SHADES = "·░▒▓█"
PLAIN_SHADES = ".:+*#"
SHARED = "*"
_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_COLOURS = (39, 208, 77, 171, 220, 44, 203, 141, 149, 211, 75, 179)
_MARGIN = len("socket 0 ")
_GAP = 3


class Badge(NamedTuple):
    """The letter tells jobs apart where there is no colour."""

    letter: str
    style: str


def badge(number: int) -> Badge:
    return Badge(_LETTERS[number % len(_LETTERS)], f"color({_COLOURS[number % len(_COLOURS)]})")


def _cell(cpu: int, load: float | None, owners: list[Badge], digits: int, shades: str) -> Text:
    """Draw one CPU: with `digits` as "12 A██", and without as "A█"."""
    if len(owners) > 1:
        letter, style = SHARED, "bold"
    else:
        letter, style = owners[0] if owners else Badge(" ", "bright_black")
    shade = "?" if load is None else shades[0 if load < 0.05 else min(int(load * 4) + 1, 4)]
    if not digits:
        return Text(letter + shade, style)
    return Text.assemble((f"{cpu:{digits}} ", "dim"), (letter + shade * 2, style), " ")


def _blocks(sockets: Sockets, cells: dict[int, Text], digits: int, width: int) -> Iterator[list[Text]]:
    """The lines of each piece of a socket that fits. With `digits`, each line starts with its first CPU's number."""
    blank = Text(" " * max(map(len, cells.values()), default=1))
    room = max((width - _MARGIN - (digits + 1 if digits else 0)) // len(blank), 1)
    for number, cores in enumerate(sockets):
        each = math.ceil(len(cores) / math.ceil(len(cores) / room))  # pieces of equal length
        for start in range(0, len(cores), each):
            lines = []
            for thread, cpus in enumerate(zip_longest(*cores[start : start + each])):
                line = Text(("" if start or thread else f"socket {number}").ljust(_MARGIN))
                if digits:
                    line.append(f"{'' if cpus[0] is None else cpus[0]:>{digits}} ", "dim")
                for cpu in cpus:
                    line.append(cells.get(cpu, blank))
                lines.append(line)
            yield lines


def draw_map(node: NodeRow, jobs: Sequence[tuple[JobRow, Badge]], width: int, shades: str) -> list[Text]:
    """Draw a node's CPUs.

    Each CPU bears its Linux number if the map stays low that way. If not, each line starts with its first CPU's.
    """
    owners: dict[int, list[Badge]] = {cpu: [] for cpu in in_slurm_order(node.sockets)}
    for row, mark in jobs:
        for cpu in owners.keys() & row.cpus:
            owners[cpu].append(mark)
    digits = len(str(max(owners, default=0)))

    def draw(cell_digits: int, line_digits: int) -> list[Text]:
        cells = {cpu: _cell(cpu, node.load.get(cpu), marks, cell_digits, shades) for cpu, marks in owners.items()}
        return _side_by_side(_blocks(node.sockets, cells, line_digits, width), width)

    lines = draw(cell_digits=digits, line_digits=0)
    return lines if len(lines) <= 8 else draw(cell_digits=0, line_digits=digits)


def _side_by_side(blocks: Iterator[list[Text]], width: int) -> list[Text]:
    lines: list[Text] = []
    shelf: list[Text] = []
    for block in blocks:
        if len(shelf) == len(block) and len(shelf[0]) + _GAP + len(block[0]) <= width:
            for left, right in zip(shelf, block):
                left.append(" " * _GAP).append(right)
        else:
            lines += (shelf := block)
    return lines
