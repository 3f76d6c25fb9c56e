"""The digest of a function's code, without its comments, docstrings, file name or line numbers."""

from __future__ import annotations

import dis
import functools
from types import CodeType

import xxhash

_HAS_DOCSTRING = 0x4000000  # a flag from Python 3.14
_DESCRIPTIONS = ("__doc__", "__firstlineno__")  # which a class's body assigns


def _constant(value: object) -> object:
    if isinstance(value, CodeType):
        return "code", digest_of_code(value)
    return ("set", sorted(map(ascii, value))) if isinstance(value, frozenset) else ascii(value)


@functools.lru_cache(maxsize=4096)
def digest_of_code(code: CodeType) -> int:
    steps: list[tuple[str, object]] = []
    for step in dis.get_instructions(code):
        if step.opname == "STORE_NAME" and step.argval in _DESCRIPTIONS and steps[-1][0].startswith("LOAD_"):
            steps.pop()
        elif step.opcode in dis.hasconst:
            steps.append((step.opname, _constant(code.co_consts[step.arg or 0])))
        elif step.opname != "EXTENDED_ARG":
            steps.append((step.opname, step.arg))
    signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags & ~_HAS_DOCSTRING
    names = code.co_name, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    handlers = getattr(code, "co_exceptiontable", b"")  # before Python 3.11, they are among the steps
    return xxhash.xxh3_128_intdigest(ascii((steps, signature, names, handlers)).encode())
