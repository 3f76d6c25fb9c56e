"""A rule's conditions and templates: parsed as Python, and handed to the compiler."""

from __future__ import annotations

import ast
import re
import warnings

from slurmkit.site import PolicyError
from slurmkit.site.config.compiler import LONGEST_EXPRESSION, Compiler, lua_list
from slurmkit.site.config.values import (
    TRUTH,
)
from slurmkit.site.config.vocabulary import Scope
from slurmkit.site.sandbox import lua_value

_SYNTAX = "== to compare, and the words and, or and not"


def _parse(text: str, place: str, first_column: int, scope: Scope) -> tuple[Compiler, ast.expr]:
    stripped = text.lstrip()
    # As one line, a condition may run over several with no brackets.
    compiler = Compiler(re.sub(r"[\n\r\f]", " ", stripped), place, first_column + len(text) - len(stripped), scope)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(compiler.text, mode="eval").body
    except SyntaxError as error:
        hint = "numbers that have no unit" if "literal" in error.msg and "string" not in error.msg else _SYNTAX
        raise compiler.error_at(max((error.offset or 1) - 1, 0), f"{error.msg}; write Python, with {hint}") from None
    except (ValueError, RecursionError, MemoryError):
        raise compiler.error_at(0, "this cannot be read as an expression") from None
    if "#" in (rest := compiler.text.encode()[tree.end_col_offset :].decode(errors="ignore")):
        raise compiler.error_at(len(compiler.text) - len(rest), "a # would hide all that follows; put it above the key")
    return compiler, tree


def _check_length(text: str, place: str) -> None:
    if len(text) > LONGEST_EXPRESSION:
        raise PolicyError(f"{place} has over {LONGEST_EXPRESSION} characters; split the rule, or write it in Lua")


def compile_condition(text: str, place: str, scope: Scope) -> str:
    """Compile a condition to Lua, where `x` is lua/expressions.lua and `job` the submission. Errors name `place`."""
    _check_length(text, place)
    compiler, tree = _parse(text, place, 1, scope)
    return compiler.typed(tree, TRUTH)


def compile_first_part(text: str, place: str, scope: Scope) -> str | None:
    """Compile what comes before the first `and` of a condition, if it has one at its top."""
    compiler, tree = _parse(text, place, 1, scope)
    if isinstance(tree, ast.BoolOp) and isinstance(tree.op, ast.And):
        return compiler.typed(tree.values[0], TRUTH)
    return None


def split_template(text: str, place: str) -> list[str | tuple[int, str]]:
    """Split a template into plain text, and each {expression} with its column. {{ and }} are plain braces."""
    _check_length(text, place)
    pieces: list[str | tuple[int, str]] = []
    for token in re.finditer(r"""\{\{|\}\}|\{((?:"[^"]*"|'[^']*'|[^{}"'])*)\}|[^{}]+|.""", text, re.S):
        if token[1] is not None:
            pieces.append((token.start(1) + 1, token[1]))
        elif token[0] in ("{", "}"):
            raise PolicyError(
                f"{place}, column {token.start() + 1}: this {token[0]} has no partner; double it to print it"
            )
        else:
            pieces.append(token[0][0] if token[0] in ("{{", "}}") else token[0])
    return pieces


def compile_template(text: str, place: str, scope: Scope) -> str:
    """Compile a template to a Lua list of its pieces, for lua/actions.lua to join."""
    codes = []
    for piece in split_template(text, place):
        if isinstance(piece, str):
            codes.append(lua_value(piece))
        else:
            compiler, tree = _parse(piece[1], place, piece[0], scope)
            codes.append(compiler.plain(tree).lua)
    return lua_list(codes)
