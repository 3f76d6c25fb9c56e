"""The comment with which a line asks for its size: `./assemble reads  # slurmkit: cpus=8 memory=40G gpus=1`."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from contextlib import suppress

from slurmkit.errors import BadValueError
from slurmkit.escaping import quoted
from slurmkit.pool.request import NO_REQUEST, Size

# Quoted and escaped text is passed over, since a # in it starts no comment.
_TOKEN = re.compile(r"""\\.|\$'(?:\\.|[^'\\])*'|'[^']*'|"(?:\\.|[^"\\])*"|(?<![^\s;&])(#)""")
_MARK = re.compile(r"(?:[#;,]+\s*)?\bslurmkit(?:\s*:|(?=\s+\w+\s*=))", re.I)
_READERS: dict[str, Callable[[str], object]] = {
    "cpus": int,
    "memory": str,
    "gpus": float,
    "timeout": float,
    "retries": int,
}
_ASKS = re.compile(r"=|^\s*(cpu|mem|gpu)", re.I)  # and is not prose
_EXAMPLE = "write it like `# slurmkit: cpus=8 memory=40G gpus=1`"


def split_size_comment(line: bytes) -> tuple[bytes, dict[str, object]]:
    """Return the line without such a comment, and the comment's options. Raises BadValueError."""
    text = os.fsdecode(line)
    comment = next((token for token in _TOKEN.finditer(text) if token[1]), None)
    mark = comment and _MARK.search(text, comment.start())
    if not mark or not _ASKS.search(text[mark.end() :]):
        return line, {}
    if not text[: mark.start()].strip():
        raise BadValueError("a size is for one line, so put its comment at the end of that line")
    options: dict[str, object] = {}
    for word in re.sub(r"\s*=\s*", "=", _MARK.sub(" ", text[mark.end() :]).partition("#")[0]).replace(",", " ").split():
        name, _, value = word.partition("=")
        if name not in _READERS or name in options:
            problem = "twice" if name in options else f"but it takes only {', '.join(_READERS)}"
            raise BadValueError(
                f"its comment has {quoted(name)}{' ' if name in options else ', '}{problem}; {_EXAMPLE}"
            )
        options[name] = value
        with suppress(ValueError):  # the check below names it
            options[name] = _READERS[name](value)
    NO_REQUEST.changed(Size(), **options)
    return os.fsencode(text[: mark.start()].rstrip()), options
