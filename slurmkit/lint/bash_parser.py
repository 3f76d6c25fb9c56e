"""tree-sitter-bash, kept from the inputs on which it crashes or takes quadratic time."""

from __future__ import annotations

import itertools
import re

from tree_sitter import Node, Point

from slurmkit.errors import BadValueError
from slurmkit.notation.bash import bash_parser, only_ascii

_LONG_LINE = 1000
_LONG_PIPELINE = 1000
_CHUNK = 256
_MOST_READINGS = 100  # of the whole script; a usual one is read twice
_FREE_BYTES = 10_000_000


def _calm_long_lines(text: str) -> str:
    """At each $ and <<, the parser counts the columns from the start of the line again."""

    def calm(long_line: re.Match[str]) -> str:
        return long_line[1] + long_line[2].replace("<<", "< ").replace("$(", "<(").replace("$", "_")

    return re.sub(rf"(?m)^(.{{{_LONG_LINE}}})(.+)", calm, text)


def _cut_long_pipelines(text: str) -> str:
    """A syntax error in a pipeline takes memory by the square of its length."""
    counter = itertools.count(1)

    def cut(pipe: re.Match[str]) -> str:
        return pipe[0] if next(counter) % _LONG_PIPELINE else ";".ljust(len(pipe[0]))

    return re.sub(r"(?<![|>])\|(?!\|)&?", cut, text)


class _MeteredInput:
    """It ends early for a parser that keeps going back over the same text."""

    def __init__(self, data: bytes) -> None:
        self.data, self.bytes_left = data, _MOST_READINGS * len(data) + _FREE_BYTES

    def read(self, offset: int, point: Point) -> bytes:
        self.bytes_left -= _CHUNK
        return self.data[offset : offset + _CHUNK] if self.bytes_left > 0 else b""


def parse(text: str) -> Node:
    """The tree's offsets are those of the text's characters."""
    source = _MeteredInput(_cut_long_pipelines(_calm_long_lines(only_ascii(text))).encode())
    tree = bash_parser().parse(source.read)
    if source.bytes_left <= 0:
        cause = "is too tangled to read, as with thousands of unclosed here-documents"
        raise BadValueError(f"{cause}; check it with `bash -n`, and move data into a file of its own")
    return tree.root_node
