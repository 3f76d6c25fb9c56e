"""Reading the tables that squeue and sacct print into the model's fields."""

from __future__ import annotations

import functools
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from slurmkit.model.shape import Shape
from slurmkit.notation import whole_number
from slurmkit.notation.times import from_epoch
from slurmkit.notation.tres import parse_tres

# Times in seconds since 1970, and every task of an array.
PLAIN_OUTPUT = {"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0"}
_LAST_SECOND = 1 << 37  # some thousand years before a datetime ends


class Column(NamedTuple):
    """Where one of the model's fields comes from."""

    names: str  # Slurm's, with spaces between them
    parse: Callable[[Any], object] = str  # it gets the cell, or a tuple of cells if there are several names


def column_names(columns: Iterable[Column]) -> list[str]:
    return list(dict.fromkeys(name for column in columns for name in column.names.split()))


def row_reader(columns: Mapping[str, Column], names: Sequence[str]) -> Callable[[Sequence[str]], dict[str, Any]]:
    """A function that gives those fields of a row whose cells have these `names`."""
    plan = [
        (field, operator.itemgetter(*map(names.index, column.names.split())), column.parse)
        for field, column in columns.items()
    ]
    return lambda row: {field: parse(cells(row)) for field, cells, parse in plan}


def new_mark() -> str:
    """Make text for Slurm to print, which no user can guess and so none can put in a job's name."""
    return f"@{os.urandom(6).hex()}"  # with the seconds before it, it must fit Slurm's 32 bytes for a time


def iter_rows(pieces: Iterable[str], mark: str, width: int) -> Iterator[list[str]]:
    """Split the output into rows. `mark` follows each cell, so any cell but a row's first may hold any text."""
    rest = ""
    for piece in pieces:
        fields = (rest + piece).split(mark)
        in_whole_rows = (len(fields) - 1) // width * width
        for at in range(0, in_whole_rows, width):
            fields[at] = fields[at].strip()
            yield fields[at : at + width]
        rest = mark.join(fields[in_whole_rows:])


def text_or_none(cell: str) -> str | None:
    return None if cell in ("", "(null)", "N/A", "None") else cell


def text(cell: str) -> str:
    return "" if cell in ("(null)", "N/A") else cell


def reason(cell: str) -> str | None:
    """A job's reason as scontrol writes it, with underscores for its spaces."""
    return text_or_none(cell.replace(" ", "_"))


@functools.lru_cache(maxsize=4096)
def moment(cell: str) -> datetime | None:
    seconds = whole_number(cell)
    return from_epoch(seconds) if seconds and seconds < _LAST_SECOND else None


@functools.lru_cache(maxsize=4096)  # an array's tasks repeat it
def shape(tres: str) -> Shape:
    return Shape.of_tres(parse_tres(tres))
