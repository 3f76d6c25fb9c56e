"""Checking the names and types of one parsed expression, and compiling it to calls of lua/expressions.lua."""

from __future__ import annotations

import ast
import difflib
import glob
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from slurmkit.escaping import quoted
from slurmkit.notation.options import ALIASES, all_option_names
from slurmkit.site import PolicyError
from slurmkit.site.config.settable import EVERY_COMMAND, UPDATE
from slurmkit.site.config.tables import nearest
from slurmkit.site.config.values import (
    LARGEST_NUMBER,
    LIST_OF,
    NUMBER,
    TABLE_OF,
    TEXT,
    TRUTH,
    is_container,
    leaves,
    type_of,
)
from slurmkit.site.config.vocabulary import EXAMPLES, FACTS, IN_LOWER_CASE, SYNONYMS, Scope, no_such_option
from slurmkit.site.sandbox import lua_value

LONGEST_EXPRESSION = 4000
DEEPEST_NESTING = 30
_ARITHMETIC = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "modulo",
}
_COMPARISONS = {
    ast.Eq: "x.equal({a}, {b})",
    ast.NotEq: "x.negate(x.equal({a}, {b}))",
    ast.Lt: "x.less({a}, {b})",
    ast.Gt: "x.less({b}, {a})",
    ast.LtE: "x.negate(x.less({b}, {a}))",
    ast.GtE: "x.negate(x.less({a}, {b}))",
    ast.In: "x.contains({b}, {a})",
    ast.NotIn: "x.negate(x.contains({b}, {a}))",
}
_REST_OF_CHARACTER = "[\udc80-\udcbf]*"  # Lua sees the bytes of UTF-8
_LONGEST_CODE = 40 * LONGEST_EXPRESSION


class Code(NamedTuple):
    lua: str
    type: str
    constants: tuple[Any, ...] = ()
    """What it can come to, if it is one of [values] or a part of one."""


def _fold(function: str, operands: list[str]) -> str:
    """Join the operands as a balanced tree, since Lua limits how deeply calls nest."""
    if len(operands) == 1:
        return operands[0]
    middle = len(operands) // 2
    return f"x.{function}({_fold(function, operands[:middle])}, {_fold(function, operands[middle:])})"


def lua_list(items: list[str]) -> str:
    return "{ " + ", ".join([f"n = {len(items)}", *items]) + " }"


def _literally(text: str) -> str:
    return re.sub(r"[ -/:-@\[-`{-~]", r"%\g<0>", text)


def _glob_to_lua(pattern: str) -> list[str] | None:
    """Return the Lua patterns between its stars.

    None if it has a [set] of other than letters, digits and their ranges.
    """
    parts = [""]
    for token in re.findall(r"\[!?\]?[^\]]*\]|.", pattern, re.S):
        if token == "*":
            parts.append("")
        elif token == "?":
            parts[-1] += f"[^\udc80-\udcbf]{_REST_OF_CHARACTER}"
        elif len(token) == 1:
            parts[-1] += _literally(token)
        elif not (found := re.fullmatch(r"\[(!?)((?:\w-\w|\w)+)\]", token, re.A)):
            return None
        else:
            parts[-1] += f"[^{found[2]}\udc80-\udcbf]{_REST_OF_CHARACTER}" if found[1] else f"[{found[2]}]"
    return parts


class Compiler:
    def __init__(self, text: str, place: str, first_column: int, scope: Scope) -> None:
        self.text, self.place, self.first_column = text, place, first_column
        self.values, self.mentions = scope
        self.depth = 0

    def error_at(self, index: int, complaint: str) -> PolicyError:
        return PolicyError(f"{self.place}, column {self.first_column + index}: {complaint}")

    def error(self, node: ast.expr, complaint: str) -> PolicyError:
        return self.error_at(len(self.text.encode()[: node.col_offset].decode(errors="ignore")), complaint)

    def shown(self, node: ast.expr) -> str:
        return quoted(ast.get_source_segment(self.text, node))

    def typed(self, node: ast.expr, wanted: str) -> str:
        code = self.compile(node)
        if code.type != wanted:
            hint = '; compare it, as in gpus > 0 or option("qos") != ""' if wanted == TRUTH else ""
            raise self.error(node, f"{self.shown(node)} is {code.type}, but {wanted} is needed here{hint}")
        return code.lua

    def compile(self, node: ast.expr) -> Code:
        method: Callable[[ast.expr], Code] = getattr(self, f"_{type(node).__name__.lower()}", self.not_allowed)
        self.depth += 1
        code = method(node) if self.depth <= DEEPEST_NESTING else None
        self.depth -= 1
        if not code or len(code.lua) > _LONGEST_CODE:
            raise self.error(node, f"this is nested too deeply, or over {DEEPEST_NESTING} levels; split the rule")
        return code

    def not_allowed(self, node: ast.expr) -> Code:
        allowed = "facts, comparisons, and, or, not, in, + - * / // %, if-else and " + ", ".join(EXAMPLES)
        raise self.error(node, f"a rule cannot have {self.shown(node)}; it may use {allowed}")

    def _constant(self, node: ast.Constant) -> Code:
        value = node.value
        if isinstance(value, bool):
            return Code(lua_value(value), TRUTH)
        if isinstance(value, str) and not re.search("[\0\ud800-\udfff]", value):
            return Code(lua_value(value), TEXT)
        if isinstance(value, (int, float)) and value <= LARGEST_NUMBER:
            self.mentions.numbers.add(value)
            return Code(repr(value), NUMBER)
        return self.not_allowed(node)

    def _name(self, node: ast.Name) -> Code:
        if node.id in ("true", "false"):  # as TOML spells them
            return Code(node.id, TRUTH)
        if node.id in self.values:
            value = self.values[node.id]
            self.mentions.numbers.update(one for one in leaves(value) if type(one) in (int, float))
            return Code(f'job:value("{node.id}")', type_of(value, node.id), (value,))
        if node.id in FACTS:
            self.mentions.facts.add(node.id)
            return Code(f'job:fact("{node.id}")', FACTS[node.id])
        if node.id in EXAMPLES:
            raise self.error(node, f"{node.id} is a function; call it like {EXAMPLES[node.id]}")
        right = SYNONYMS.get(node.id) or nearest(node.id, [*FACTS, *self.values, "true", "false"])
        raise self.error(node, f"unknown name {quoted(node.id)}; did you mean {right}? Text goes in quotes")

    def plain(self, node: ast.expr) -> Code:
        """Compile what must be a number, a text or a truth."""
        if is_container((code := self.compile(node)).type):
            raise self.error(
                node, f"{self.shown(node)} is {code.type}; write NAME[key] for one item, or `item in NAME`"
            )
        return code

    def _subscript(self, node: ast.Subscript) -> Code:
        table, key = self.compile(node.value), node.slice
        if not table.type.startswith(TABLE_OF):
            raise self.error(
                node.value, f"{self.shown(node.value)} is {table.type}, but [...] needs a table of [values]"
            )
        lua = f"x.item({table.lua}, {self.typed(key, TEXT)}, job, {lua_value(ast.unparse(node.value))})"
        keys = {name for one in table.constants for name in one}
        if isinstance(key, ast.Constant) and key.value not in keys:
            raise self.error(
                key, f'that table has no {self.shown(key)}; did you mean "{nearest(str(key.value), keys)}"?'
            )
        self.note_keys(key, keys)
        return Code(lua, table.type.removeprefix(TABLE_OF), tuple(i for one in table.constants for i in one.values()))

    def _boolop(self, node: ast.BoolOp) -> Code:
        operands = [self.typed(value, TRUTH) for value in node.values]
        return Code(_fold("both" if isinstance(node.op, ast.And) else "either", operands), TRUTH)

    def _unaryop(self, node: ast.UnaryOp) -> Code:
        if isinstance(node.op, ast.Not):
            return Code(f"x.negate({self.typed(node.operand, TRUTH)})", TRUTH)
        if isinstance(node.op, ast.USub):
            return Code(f"x.subtract(0, {self.typed(node.operand, NUMBER)})", NUMBER)
        return self.not_allowed(node)

    def _binop(self, node: ast.BinOp) -> Code:
        if not (function := _ARITHMETIC.get(type(node.op))):
            return self.not_allowed(node)
        code = Code(f"x.{function}({self.typed(node.left, NUMBER)}, {self.typed(node.right, NUMBER)})", NUMBER)
        if isinstance(node.op, ast.Mult) and all(isinstance(one, ast.Constant) for one in (node.left, node.right)):
            self.mentions.numbers.add(ast.literal_eval(node.left) * ast.literal_eval(node.right))
        return code

    def _ifexp(self, node: ast.IfExp) -> Code:
        body = self.plain(node.body)
        return Code(
            f"x.choose({self.typed(node.test, TRUTH)}, {body.lua}, {self.typed(node.orelse, body.type)})", body.type
        )

    def note_text(self, fact: str, text: str, node: ast.expr) -> None:
        self.mentions.texts.add((fact, text))
        if fact == "partition":
            self.mentions.partitions.add(glob.escape(text))
        elif fact == "command" and text in (*EVERY_COMMAND, UPDATE):
            self.mentions.commands.add(text)
        elif fact == "command":
            right = nearest(text, (*EVERY_COMMAND, UPDATE))
            raise self.error(node, f'command is never {quoted(text)}; did you mean "{right}"?')

    def note_compared(self, fact: ast.expr, other: ast.expr) -> None:
        if not isinstance(fact, ast.Name):
            return
        if isinstance(other, ast.Constant) and isinstance(other.value, str):
            other.value = other.value.lower() if fact.id in IN_LOWER_CASE else other.value
            self.note_text(fact.id, other.value, other)
        elif isinstance(other, ast.Name) and isinstance(self.values.get(other.id), str):
            self.note_keys(fact, [self.values[other.id]])

    def note_keys(self, fact: ast.expr, keys: Iterable[object]) -> None:
        """Note the texts of [values] in which a fact is looked up."""
        for key in sorted(one for one in keys if isinstance(one, str)):
            if isinstance(fact, ast.Name) and fact.id in IN_LOWER_CASE and key != key.lower():
                raise self.error(fact, f'{fact.id} is always in lower case; write "{key.lower()}" in [values]')
            if isinstance(fact, ast.Name):
                self.note_text(fact.id, key, fact)

    def search(self, item: ast.expr, container: Code) -> str:
        wanted = container.type.removeprefix(LIST_OF) if container.type.startswith(LIST_OF) else TEXT
        self.note_keys(item, {key for one in container.constants for key in one})
        return f"x.has({container.lua}, {self.typed(item, wanted)})"

    def comparison(self, left: ast.expr, operator: ast.cmpop, right: ast.expr) -> str:
        if isinstance(operator, (ast.Eq, ast.NotEq)):
            self.note_compared(left, right)
            self.note_compared(right, left)
            first = self.plain(left)
            a, b = first.lua, self.typed(right, first.type)
        elif isinstance(operator, (ast.Is, ast.IsNot)):
            raise self.error(right, "a rule cannot have `is`; write == or !=, or use given()")
        elif not isinstance(operator, (ast.In, ast.NotIn)):
            a, b = self.typed(left, NUMBER), self.typed(right, NUMBER)
        elif isinstance(right, (ast.List, ast.Tuple, ast.Set)):
            for item in right.elts:
                self.plain(item)
                self.note_compared(left, item)
            first = self.plain(left)
            a, b = first.lua, lua_list([self.typed(item, first.type) for item in right.elts])
        elif isinstance(right, ast.Constant) and self.text.encode()[: right.col_offset].rstrip().endswith(b"("):
            raise self.error(right, f"without a comma, this is text to search in; write [{self.shown(right)[1:-1]}]")
        elif is_container((container := self.compile(right)).type):
            found = self.search(left, container)
            return found if isinstance(operator, ast.In) else f"x.negate({found})"
        else:
            if isinstance(right, ast.Name) and right.id in IN_LOWER_CASE:
                self.note_compared(right, left)
            a, b = self.typed(left, TEXT), self.typed(right, TEXT)
        return _COMPARISONS[type(operator)].format(a=a, b=b)

    def _compare(self, node: ast.Compare) -> Code:
        pairs = zip([node.left, *node.comparators], node.ops, node.comparators)
        return Code(_fold("both", [self.comparison(*pair) for pair in pairs]), TRUTH)

    def literal(self, node: ast.expr, function: str) -> str:
        if not isinstance(node, ast.Constant) or self.compile(node).type != TEXT:
            raise self.error(node, f"{function}() needs text in quotes here, as in {EXAMPLES[function]}")
        return str(node.value)

    def option_name(self, node: ast.expr, function: str) -> str:
        name = self.literal(node, function)
        if name not in all_option_names():
            raise self.error(node, no_such_option(name))
        return ALIASES.get(name, name)

    def matches(self, text: ast.expr, pattern: ast.expr) -> Code:
        wildcard, fact = self.literal(pattern, "matches"), text.id if isinstance(text, ast.Name) else ""
        wildcard = wildcard.lower() if fact in IN_LOWER_CASE else wildcard
        self.mentions.texts.add((fact, re.sub(r"[*?]", "x", wildcard)))
        if (parts := _glob_to_lua(wildcard)) is None:
            raise self.error(pattern, "a [set] may hold only letters, digits and ranges, as in [a-c] or [!0-9]")
        if fact == "partition":
            self.mentions.partitions.add(wildcard)
        return Code(f"x.matches({self.typed(text, TEXT)}, {lua_value(parts)})", TRUTH)

    def _call(self, node: ast.Call) -> Code:
        if not isinstance(node.func, ast.Name):
            return self.not_allowed(node.func)
        if (name := node.func.id) not in EXAMPLES:
            close = difflib.get_close_matches(name[:100].lower(), EXAMPLES, n=1)
            hint = f"did you mean {close[0]}?" if close else f"a rule has {', '.join(EXAMPLES)}"
            raise self.error(node, f"unknown function {quoted(name)}; {hint}")
        count = len(node.args) if not node.keywords else 0
        if name in ("min", "max") and count >= 2:
            return Code(_fold(name, [self.typed(argument, NUMBER) for argument in node.args]), NUMBER)
        if name == "matches" and count == 2:
            return self.matches(*node.args)
        if name == "part" and count == 3:
            text, separator, place = node.args
            if not self.literal(separator, name):
                raise self.error(separator, f"part() needs a separator, as in {EXAMPLES[name]}")
            return Code(
                f"x.part({self.typed(text, TEXT)}, {self.typed(separator, TEXT)}, {self.typed(place, NUMBER)})", TEXT
            )
        if name in ("min", "max", "matches", "part") or count != 1:
            raise self.error(node, f"{name}() has the wrong arguments; call it like {EXAMPLES[name]}")
        if name == "ceil":
            return Code(f"x.ceil({self.typed(node.args[0], NUMBER)})", NUMBER)
        if name == "licenses":
            self.mentions.options.add(name)
            return Code(f'x.licenses(job:option("licenses"), {self.typed(node.args[0], TEXT)})', NUMBER)
        if name == "in_group":
            self.mentions.groups.add(group := self.literal(node.args[0], name))
            return Code(f"job:in_group({lua_value(group)})", TRUTH)
        self.mentions.options.add(option := self.option_name(node.args[0], name))
        if name == "option":
            self.mentions.option_values.add(option)
        return Code(f"job:{name}({lua_value(option)})", TRUTH if name == "given" else TEXT)
