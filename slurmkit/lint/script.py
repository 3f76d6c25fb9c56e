"""A job script as sbatch and bash read it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from slurmkit.notation.directives import as_command_line, is_directive, read_directives, split_words
from slurmkit.notation.options import CommandLine, parse_command_line
from slurmkit.notation.releases import Release

TYPOGRAPHIC_DASHES = "\u2010\u2011\u2012\u2013\u2014\u2015\u2212"
_LOOPS = ("for_statement", "c_style_for_statement", "while_statement")
_BRANCHES = ("if_statement", "elif_clause", "else_clause", "case_item")
_WRAPPERS = ("time", "exec", "nohup", "env", "command", "nice", "timeout", "stdbuf", "sudo")
_SHELLS = re.compile(r"(?!#!)|#!.*\b(ba|da|z|k)?sh\b")


@dataclass(frozen=True)
class Command:
    line: int
    words: list[str]
    """From the program on, without quotes. Expansions are left as written."""
    in_background: bool
    loops: frozenset[int]
    """The loops around it, which for a command in the background start it again before it has ended."""
    branches: dict[int, int]
    """For each `if` or `case` around it, the branch that it is in."""
    function: str | None

    @property
    def program(self) -> str:
        return os.path.basename(self.words[0])


@dataclass
class Script:
    release: Release
    directives: dict[int, list[str]] = field(default_factory=dict)  # the words of each, by its line
    late_directives: list[int] = field(default_factory=list)
    commands: list[Command] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    """The last value that the script gives each."""
    code: str = ""
    """The script without its comments."""
    is_shell: bool = True

    def sbatch_words(self) -> list[str]:
        return as_command_line(self.directives.values())

    def job(self) -> list[CommandLine]:
        words = [word for word in self.sbatch_words() if word[:1] not in TYPOGRAPHIC_DASHES]
        return parse_command_line("sbatch", words, self.release)

    def line_of(self, option: str) -> int:
        """The line of the last directive that gives this option, or else of the first directive."""
        for line, words in reversed(self.directives.items()):
            if option in parse_command_line("sbatch", words, self.release)[0].options:
                return line
        return min(self.directives, default=1)


def _text(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def _unquoted(node: Node) -> str:
    text = _text(node)
    return text if "$(" in text or "`" in text else "".join(split_words(text.replace("#", r"\#")))


def _walk(root: Node) -> Iterator[Node]:
    stack = [root]
    while stack:
        node = stack.pop()
        yield node
        stack += reversed(node.children)


def _words(node: Node) -> list[str]:
    parts = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
    words = [_unquoted(part) for part in parts]
    while len(words) > 1 and os.path.basename(words[0]) in _WRAPPERS:
        words.pop(0)
        while len(words) > 1 and re.match(r"-|\d|\w+=", words[0]):
            words.pop(0)
    return words


def _command(node: Node, words: list[str]) -> Command:
    in_background, function = False, None
    loops: set[int] = set()
    branches: dict[int, int] = {}
    inner: Node = node
    while outer := inner.parent:
        in_background |= inner.next_sibling is not None and inner.next_sibling.type == "&"
        if outer.type in _LOOPS and (in_background or words[0] == "wait"):
            loops.add(outer.start_byte)
        elif outer.type in _BRANCHES:
            owner = outer if outer.type == "if_statement" else outer.parent or outer
            branches.setdefault(owner.start_byte, outer.start_byte)
        elif outer.type == "function_definition":
            function = _text(outer.children_by_field_name("name")[0])
        inner = outer
    return Command(node.start_point[0] + 1, words, in_background, frozenset(loops), branches, function)


def read_script(text: str, release: Release) -> Script:
    """`text` has Unix line ends."""
    script = Script(release, read_directives(text), code=text, is_shell=bool(_SHELLS.match(text)))
    marked = [number for number, line in enumerate(text.split("\n"), start=1) if is_directive(line)]
    # In another language, such lines may be text in a string, unless the file is a job script too.
    comments = set(marked) if script.directives else set()
    if script.is_shell:
        source = text.encode(errors="replace")
        code, comments = bytearray(source), set()
        for node in _walk(Parser(Language(tree_sitter_bash.language())).parse(source).root_node):
            if node.type == "comment":  # as against a line in a here-document, which may be another job's script
                comments.add(node.start_point[0] + 1)
                code[node.start_byte : node.end_byte] = b" " * (node.end_byte - node.start_byte)
            elif node.type == "command" and (words := _words(node)):
                script.commands.append(_command(node, words))
            elif node.type == "variable_assignment":
                name, _, value = _text(node).partition("=")
                script.variables[name] = value.strip("\"'")
        script.code = code.decode(errors="replace")
    script.late_directives = [number for number in marked if number not in script.directives and number in comments]
    return script
