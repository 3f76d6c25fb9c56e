"""The commands, variables and comments of a shell script, found in one pass over its syntax tree.

tree-sitter-bash builds the tree, and is kept from the inputs on which it crashes or takes quadratic time.
"""

from __future__ import annotations

import bisect
import itertools
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tree_sitter import Node, Point

from slurmkit.errors import BadValueError
from slurmkit.notation.bash import bash_parser, only_ascii
from slurmkit.notation.directives import Word

_LONG_LINE = 1000
_LONG_PIPELINE = 1000
_CHUNK = 256
_MOST_READINGS = 100  # of the whole script; a usual one is read twice
_FREE_BYTES = 10_000_000


def _calm_long_lines(text: str) -> str:
    """Replace each $ and << far into a long line.

    At each $ and <<, the parser counts the columns from the start of the line again.
    """

    def calm(long_line: re.Match[str]) -> str:
        return long_line[1] + long_line[2].replace("<<", "< ").replace("$(", "<(").replace("$", "_")

    return re.sub(rf"(?m)^(.{{{_LONG_LINE}}})(.+)", calm, text)


def _cut_long_pipelines(text: str) -> str:
    """Break very long pipelines into several. A syntax error in a pipeline takes memory by the square of its length."""
    counter = itertools.count(1)

    def cut(pipe: re.Match[str]) -> str:
        return pipe[0] if next(counter) % _LONG_PIPELINE else ";".ljust(len(pipe[0]))

    return re.sub(r"(?<![|>])\|(?!\|)&?", cut, text)


class _MeteredInput:
    """The parser's input, which ends early if the parser keeps going back over the same text."""

    def __init__(self, data: bytes) -> None:
        self.data, self.bytes_left = data, _MOST_READINGS * len(data) + _FREE_BYTES

    def read(self, offset: int, point: Point) -> bytes:
        self.bytes_left -= _CHUNK
        return self.data[offset : offset + _CHUNK] if self.bytes_left > 0 else b""


def parse(text: str) -> Node:
    """Parse a script. The tree's offsets are those of the text's characters."""
    source = _MeteredInput(_cut_long_pipelines(_calm_long_lines(only_ascii(text))).encode())
    tree = bash_parser().parse(source.read)
    if source.bytes_left <= 0:
        cause = "is too tangled to read, as with thousands of unclosed here-documents"
        raise BadValueError(f"{cause}; check it with `bash -n`, and move data into a file of its own")
    return tree.root_node


DEEPEST_NESTING = 100
_LOOPS = ("for_statement", "c_style_for_statement", "while_statement")
_BRANCHES = ("if_statement", "elif_clause", "else_clause", "case_item")
_SUBSTITUTIONS = ("command_substitution", "process_substitution")
_NESTING = {*_LOOPS, *_SUBSTITUTIONS, "if_statement", "case_statement", "subshell", "compound_statement", "expansion"}
_LITERAL_TEXT = ("raw_string", "string_content", "ansi_c_string", "heredoc_body")
_WRAPPERS = ("time", "exec", "nohup", "env", "command", "nice", "timeout", "stdbuf", "sudo")
_PRINTERS = ("echo", "printf")
_SETS_UP = re.compile(r"activate|conda|env|profile|bashrc|module|setup|init|vars", re.I)
_SHELLS = re.compile(r"(?!#!)|#!.*\b(ba|da|z|k)?sh\b")
_OTHER_LANGUAGES = re.compile(r"#!.*\b(python|perl|Rscript|julia|t?csh)")
_QUOTING = re.compile(r"""\\(.)|"((?:[^"\\]|\\.)*)"|'([^']*)'""", re.S)
_VARIABLE = re.compile(r"\$\{?(\w+)(:?[-=+?])?")


class CommandScope(NamedTuple):
    """What stands around a command. A loop, an `if` or a branch is known by the offset at which it starts."""

    depth: int = 0
    in_background: bool = False
    loops: frozenset[int] = frozenset()
    restarted_by: frozenset[int] = frozenset()
    """The loops that start it again in the background, before it has ended."""
    branches: Mapping[int, int] = {}
    """For each `if` or `case`, the branch that it is in."""
    function: str | None = None
    shares_loop_input: bool = False
    """Its input is that of a `while read` loop."""
    is_test: bool = False
    is_printed: bool = False
    subshell: int = -1
    """The innermost brackets, or last stage of a pipe, that it is in."""
    started_in: int = -1
    """The subshell that put it in the background, which alone can wait for it."""
    started_at: int = -1
    """Where the commands start that its & puts in the background."""
    follows_a_test: bool = False
    """It is after && or ||, within its innermost loop."""


@dataclass(frozen=True)
class Command:
    typed: list[Word]
    """From the program on, as written."""
    words: list[str]
    """The same without quotes. Expansions are left as written."""
    scope: CommandScope

    @property
    def line(self) -> int:
        return self.typed[0].line

    @property
    def column(self) -> int:
        return self.typed[0].column

    @property
    def program(self) -> str:
        return os.path.basename(self.words[0])

    @property
    def only_prints(self) -> bool:
        return self.program in _PRINTERS

    @property
    def sources_own_code(self) -> bool:
        """Tell whether it runs a file in this shell that may do more than set up an environment."""
        return self.words[0] in ("source", ".") and bool(self.words[1:]) and not _SETS_UP.search(self.words[1])

    def can_meet(self, other: Command) -> bool:
        """Tell whether both can run in one pass through the script, or through one of its functions."""
        in_rival_branches = any(other.scope.branches.get(at, own) != own for at, own in self.scope.branches.items())
        return self.scope.function == other.scope.function and not in_rival_branches

    @property
    def is_plain_exit(self) -> bool:
        """Tell whether this is an `exit` at the top level. bash reads no further, and people keep notes after it."""
        return self.program == "exit" and self.column == 1 and not self.scope.depth


class ShellAssignment(NamedTuple):
    name: str
    value: str
    line: int
    column: int


class Expansion(NamedTuple):
    name: str
    line: int
    column: int
    is_checked: bool
    """It has a default, or stands in a test."""
    is_printed: bool


@dataclass
class Shell:
    commands: list[Command] = field(default_factory=list)
    assignments: list[ShellAssignment] = field(default_factory=list)
    given_to_env: list[ShellAssignment] = field(default_factory=list)
    """The variables that `env` sets for one program, which the script itself does not see."""
    expansions: list[Expansion] = field(default_factory=list)
    comments: list[Word] = field(default_factory=list)
    code: str = ""
    """The script with spaces in place of its comments."""
    bare_code: str = ""
    """The same, with underscores in place of quoted text and here-documents."""
    is_understood: bool = True
    """The parser met nothing that it could not read."""


def _unquote(text: str) -> str:
    if "$(" in text or "`" in text:
        return text
    return _QUOTING.sub(lambda match: match[1] or match[2] or match[3] or "", text)


def without_wrappers(words: list[str]) -> list[str]:
    """Strip the commands that only start another: `time env A=1 program` runs `program`."""
    start = 0
    while start + 1 < len(words) and os.path.basename(words[start]) in _WRAPPERS:
        start += 1
        while start + 1 < len(words) and re.match(r"-|\d|\w+=", words[start]):
            start += 1
    return words[start:]


def _given_to_env(typed: list[Word], words: list[str]) -> Iterator[ShellAssignment]:
    """Find the A=1 of `env A=1 program`, also behind a launcher such as srun."""
    follows_env = False
    for word, before, text in zip(typed, ["", *words], words):
        name, equals, value = text.partition("=")
        if follows_env and equals and name.isidentifier():
            yield ShellAssignment(name, value, word.line, word.column)
        elif not text.startswith("-") and before not in ("-u", "-C"):
            follows_env = os.path.basename(text) == "env"


class _TreeReader:
    def __init__(self, text: str) -> None:
        self.text, self.shell = text, Shell()
        self.line_starts = [0, *(match.end() for match in re.finditer("\n", text))]
        self.comment_spans: list[tuple[int, int]] = []
        self.literal_spans: list[tuple[int, int]] = []

    def source(self, node: Node) -> str:
        return self.text[node.start_byte : node.end_byte]

    def word(self, node: Node) -> Word:
        line = bisect.bisect(self.line_starts, node.start_byte)
        return Word(self.source(node), line, node.start_byte - self.line_starts[line - 1] + 1)

    def replaces_input(self, nodes: list[Node]) -> bool:
        redirects = (node for node in nodes if node.type.endswith("_redirect"))
        return any(self.text.startswith(("<", "0<"), node.start_byte) for node in redirects)

    def reads_lines(self, loop: Node) -> bool:
        condition = " ".join(map(self.source, loop.children_by_field_name("condition")))
        return bool(re.match(r"(IFS=\S* +)?read\b", condition)) and not re.search(r"<| -\w*u", condition)

    def add_command(self, node: Node, scope: CommandScope) -> CommandScope:
        parts = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
        typed = [self.word(part) for part in parts]
        unquoted = [_unquote(word.text) for word in typed]
        if not (words := without_wrappers(unquoted)):
            return scope
        if self.replaces_input(node.children):
            scope = scope._replace(shares_loop_input=False)
        command = Command(typed[-len(words) :], words, scope)
        self.shell.commands.append(command)
        if not command.only_prints:
            self.shell.given_to_env += _given_to_env(typed, unquoted)
        return scope._replace(is_printed=command.only_prints, is_test=command.program in ("test", "["))

    def record(self, node: Node, scope: CommandScope) -> CommandScope:
        """Store what the node holds, and return the scope of what is inside it."""
        if node.type == "command":
            return self.add_command(node, scope)
        if node.type == "comment":
            self.shell.comments.append(self.word(node))
            self.comment_spans.append((node.start_byte, node.end_byte))
        elif node.type in _LITERAL_TEXT:
            self.literal_spans.append((node.start_byte, node.end_byte))
        elif node.type == "variable_assignment":
            text, line, column = self.word(node)
            name, _, value = text.partition("=")
            self.shell.assignments.append(ShellAssignment(name, value.strip("\"'"), line, column))
        elif node.type in ("simple_expansion", "expansion"):
            text, line, column = self.word(node)
            if match := _VARIABLE.search(text):
                is_checked = scope.is_test or bool(match[2])
                self.shell.expansions.append(Expansion(match[1], line, column, is_checked, scope.is_printed))
        return scope

    def inside(self, node: Node, scope: CommandScope, parent_start: int) -> CommandScope:
        if node.type in _NESTING:
            scope = scope._replace(depth=scope.depth + 1)
            if scope.depth > DEEPEST_NESTING:
                raise too_deep(self.word(node).line)
        if node.type == "subshell":
            return scope._replace(subshell=node.start_byte)
        if node.type in _LOOPS:
            reads_lines = node.type == "while_statement" and self.reads_lines(node)
            shares_input = scope.shares_loop_input or reads_lines
            loops = scope.loops | {node.start_byte}
            return scope._replace(loops=loops, shares_loop_input=shares_input, follows_a_test=False)
        if node.type in _BRANCHES:
            owner = node.start_byte if node.type == "if_statement" else parent_start
            return scope._replace(branches={**scope.branches, owner: node.start_byte})
        if node.type == "function_definition" and (name := node.child_by_field_name("name")):
            return CommandScope(scope.depth, function=self.source(name))
        if node.type == "test_command":
            return scope._replace(is_test=True)
        if node.type == "redirected_statement" and self.replaces_input(node.children):
            return scope._replace(shares_loop_input=False)
        return scope

    def children(self, node: Node, scope: CommandScope) -> Iterator[tuple[Node, CommandScope, int]]:
        children = node.children
        for child, following in zip(children, [*children[1:], None]):
            if child.is_named:
                if following is not None and following.type == "&" and node.type != "binary_expression":
                    inner = scope._replace(in_background=True, restarted_by=scope.loops, started_in=scope.subshell)
                    yield child, inner._replace(started_at=child.start_byte), node.start_byte
                elif node.type == "pipeline" and following is None:
                    yield child, scope._replace(subshell=child.start_byte), node.start_byte
                else:
                    yield child, scope, node.start_byte
            elif node.type == "pipeline":
                scope = scope._replace(shares_loop_input=False)
            elif node.type == "list":
                scope = scope._replace(follows_a_test=True)

    def read(self) -> Shell:
        root = parse(self.text)
        stack = [(root, CommandScope(), 0)]  # recursion would not do, since each && of a chain is one level deeper
        while stack:
            node, scope, parent_start = stack.pop()
            scope = self.inside(node, self.record(node, scope), parent_start)
            if node.child_count:
                stack += reversed(list(self.children(node, scope)))
        self.shell.code = _blank_out(self.text, self.comment_spans, " ")
        self.shell.bare_code = _blank_out(self.shell.code, self.literal_spans, "_")
        self.shell.is_understood = not root.has_error
        return self.shell


def too_deep(line: int) -> BadValueError:
    limit = f"the limit of {DEEPEST_NESTING} levels of nesting"
    return BadValueError(f"is past {limit} on line {line}; move the inner commands into functions")


def _blank_out(text: str, spans: list[tuple[int, int]], filler: str) -> str:
    pieces, position = [], 0
    for start, end in spans:
        if start >= position:
            pieces += [text[position:start], re.sub(".", filler, text[start:end])]
            position = end
    return "".join([*pieces, text[position:]])


def is_shell(text: str) -> bool:
    return bool(_SHELLS.match(text)) and not _OTHER_LANGUAGES.match(text)


def read_shell(text: str) -> Shell:
    return _TreeReader(text).read()
