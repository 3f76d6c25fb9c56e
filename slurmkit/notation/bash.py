"""The parser of bash, for job scripts and for the lines of `slurmkit run`."""

import functools
import re

import tree_sitter_bash
from tree_sitter import Language, Parser


@functools.cache
def bash_parser() -> Parser:
    return Parser(Language(tree_sitter_bash.language()))


def only_ascii(text: str) -> str:
    """Each character keeps its offset. The parser can crash on those that this replaces."""
    return re.sub(r"[^\t\n -~]", "_", text)
