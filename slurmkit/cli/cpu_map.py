"""A node's sockets, cores and threads: a column for each core, a line for each of its threads."""

from __future__ import annotations

import math
import string
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.text import Text

from slurmkit.usage.report import JobRow, NodeRow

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
    """With `digits`, "12 A██"; without, "A█"."""
    if len(owners) > 1:
        letter, style = SHARED, "bold"
    else:
        letter, style = owners[0] if owners else Badge(" ", "bright_black")
    shade = "?" if load is None else shades[0 if load < 0.05 else min(int(load * 4) + 1, 4)]
    if not digits:
        return Text(letter + shade, style)
    return Text.assemble((f"{cpu:{digits}} ", "dim"), (letter + shade * 2, style), " ")


def draw_map(node: NodeRow, jobs: Sequence[tuple[JobRow, Badge]], width: int, shades: str) -> Iterator[Text]:
    """Each CPU bears its Linux number if the map stays low that way. If not, each line starts with its first CPU's."""
    owners: dict[int, list[Badge]] = {}
    for row, mark in jobs:
        for cpu in row.cpus:
            owners.setdefault(cpu, []).append(mark)
    digits = len(str(max((cpu for socket in node.sockets for core in socket for cpu in core), default=0)))

    def blocks(numbered: bool) -> list[list[Text]]:
        room = max((width - _MARGIN - (0 if numbered else digits + 1)) // (digits + 5 if numbered else 2), 1)
        found = []
        for number, cores in enumerate(node.sockets):
            each = math.ceil(len(cores) / math.ceil(len(cores) / room))  # pieces of equal length
            for start in range(0, len(cores), each):
                piece, lines = cores[start : start + each], []
                for thread in range(max(map(len, piece))):
                    cpus = [core[thread] if thread < len(core) else None for core in piece]
                    line = Text(("" if start or thread else f"socket {number}").ljust(_MARGIN))
                    if not numbered:
                        line.append(f"{'' if cpus[0] is None else cpus[0]:>{digits}} ", "dim")
                    for cpu in cpus:
                        cell = _cell(
                            cpu or 0,
                            node.load.get(cpu or 0),
                            owners.get(cpu or 0, []),
                            digits if numbered else 0,
                            shades,
                        )
                        line.append(Text(" " * len(cell)) if cpu is None else cell)
                    lines.append(line)
                found.append(lines)
        return found

    lines = _side_by_side(blocks(numbered=True), width)
    yield from lines if len(lines) <= 8 else _side_by_side(blocks(numbered=False), width)


def _side_by_side(blocks: list[list[Text]], width: int) -> list[Text]:
    lines: list[Text] = []
    shelf: list[Text] = []
    for block in blocks:
        if len(shelf) == len(block) and len(shelf[0]) + _GAP + len(block[0]) <= width:
            for left, right in zip(shelf, block):
                left.append(" " * _GAP).append(right)
        else:
            lines += (shelf := block)
    return lines
