"""The parser of bash, for job scripts and for the lines of `slurmkit run`."""

import functools
import re

import tree_sitter_bash
from tree_sitter import Language, Parser


@functools.cache
def bash_parser() -> Parser:
    return Parser(Language(tree_sitter_bash.language()))


def only_ascii(text: str) -> str:
    """Replace the characters on which the parser can crash. Each character keeps its offset."""
    return re.sub(r"[^\t\n -~]", "_", text)
