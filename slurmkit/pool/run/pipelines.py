"""Making a line's pipelines fail when any stage does. Unlike with `set -o pipefail`, SIGPIPE is no failure."""

from __future__ import annotations

import itertools
import re
import signal
from collections.abc import Iterator
from typing import TYPE_CHECKING

from slurmkit.pool.run.background import NOTE

if TYPE_CHECKING:
    from tree_sitter import Node

PIPEFAIL = "set -o pipefail; "
MOST_PIPES = 1000  # a syntax error takes the parser memory by the square of their number
_BROKEN_PIPE = 128 + signal.SIGPIPE

_PIPE = re.compile(r"(?<![|>])\|(?!\|)")
# The parser takes this keyword of bash for a program.
_TIME = re.compile(r"((?:^|[;&({!`]|\b(?:if|then|elif|else|while|until|do))\s*)(time(?:\s+-p)?)(?=\s)")
_MISREAD = re.compile(r"`\s*`|\\`")  # the parser takes neighbouring or nested backquotes for one command
_JOINED = ("list", "pipeline", "redirected_statement", "negated_command")

# sh has no PIPESTATUS, so each stage but the last writes its status to descriptor 8. The trap also fires under
# `set -e`, and the stage must still see the $? of the command before it.
_SH_FUNCTIONS = (
    "_slurmkit_report() { set -- $?; trap 'echo $? >&8' EXIT; return $1; }; "
    "_slurmkit_result() { _slurmkit_failure=$?; [ $_slurmkit_failure = 0 ] || return $_slurmkit_failure; "
    f'_slurmkit_failure=$(echo "$_slurmkit_stages" | sed "/^0$/d; /^{_BROKEN_PIPE}$/d; q"); '
    "return ${_slurmkit_failure:-0}; }; "
)

Stage = tuple[int, int]  # where it starts and ends in the line


def _parse(line: str, is_bash: bool) -> Node:
    """The tree's offsets are those of the line's characters."""
    from slurmkit.notation.bash import bash_parser, only_ascii  # only a worker that meets a pipeline pays for this

    text = only_ascii(line)
    if is_bash:
        text = _TIME.sub(lambda found: found[1] + " " * len(found[2]), text)
    return bash_parser().parse(text.encode()).root_node


def _commands_and_operators(node: Node) -> Iterator[Node]:
    """Yield the nodes in the line's order.

    The parser's own grouping is wrong around redirections, as in `a && b >f | c`.
    """
    waiting = [node]
    while waiting:
        if (node := waiting.pop()).type in _JOINED:
            waiting += reversed(node.children)
        elif node.type not in ("!", "comment"):
            yield node


def _split(nodes: list[Node], operators: tuple[str, ...]) -> list[list[Node]]:
    groups = itertools.groupby(nodes, lambda node: node.type in operators)
    return [list(group) for is_operator, group in groups if not is_operator]


def _read(root: Node) -> tuple[list[list[Stage]], set[str]]:
    """The pipelines, each before those inside it, and the unquoted words and names of variables."""
    pipelines, words, waiting = [], set(), [root]
    while waiting:
        node = waiting.pop()
        if node.type in _JOINED:
            parts = list(_commands_and_operators(node))
            for pipeline in _split(parts, ("&&", "||")):
                if len(stages := _split(pipeline, ("|", "|&"))) > 1:
                    pipelines.append([(stage[0].start_byte, stage[-1].end_byte) for stage in stages])
            waiting += parts
        elif node.type in ("word", "variable_name") and node.text:
            words.add(node.text.decode())
        else:
            waiting += node.children
    return pipelines, words


def _bash_insertions(line: str, stages: list[Stage]) -> list[tuple[int, str]]:
    """List what to insert for bash. These need no function, so that a function of the line can still be exported."""
    last = len(stages) - 1
    status = "0"
    for index in range(last):
        status = f"PIPESTATUS[{index}]%{_BROKEN_PIPE}?PIPESTATUS[{index}]:{status}"
    check = f"((!(_slurmkit_failure=PIPESTATUS[{last}]?PIPESTATUS[{last}]:{status}))) || (exit $_slurmkit_failure)"
    # bash runs the trap that waits for a stage's background commands only in parentheses.
    inner = [each for start, end in stages if NOTE in line[start:end] for each in ((start, "( "), (end, " )"))]
    return [(stages[0][0], "{ "), *inner, (stages[-1][1], f"; {check}; }}")]


def _sh_insertions(stages: list[Stage]) -> list[tuple[int, str]]:
    insertions = [(stages[0][0], "{ { _slurmkit_stages=$( { ")]
    for start, end in stages[:-1]:
        insertions += [(start, "{ _slurmkit_report && :; ( "), (end, " ) 8>&- 9>&-; }")]
    start, end = stages[-1]
    return [*insertions, (start, "( "), (end, " ) 8>&- 9>&-; } 8>&1 >&9 ); } 9>&1; _slurmkit_result; }")]


def with_checked_pipelines(line: str, is_bash: bool) -> str:
    """Rewrite a line so that each pipeline has the status of a stage that failed, if any did.

    A line that sets or unsets pipefail is left alone. Where a pipeline cannot be rewritten, the line gets pipefail.
    """
    if not (pipes := len(_PIPE.findall(line))):
        return line
    if pipes > MOST_PIPES or _MISREAD.search(line) or (root := _parse(line, is_bash)).has_error:
        return PIPEFAIL + line
    pipelines, words = _read(root)
    if {"set", "pipefail"} <= words:
        return line
    if "PIPESTATUS" in words:  # our check would overwrite it
        return PIPEFAIL + line
    prefix, insertions = PIPEFAIL if "eval" in words else "", []
    kills_by_id = is_bash and "kill" in words and re.search(r"\$(!|\{!\})", line)
    for stages in pipelines:
        if kills_by_id and re.match(r"\s*&(?!&)", line[stages[-1][1] :]):
            prefix = PIPEFAIL  # $! must stay the last stage's process
        else:
            insertions += _bash_insertions(line, stages) if is_bash else _sh_insertions(stages)
    insertions.sort(key=lambda insertion: insertion[0])
    for at, text in reversed(insertions):
        line = line[:at] + text + line[at:]
    return prefix + (_SH_FUNCTIONS if insertions and not is_bash else "") + line
