"""The names and levels of lint's own rules, and the comments that turn a rule off.

`# slurmkit: disable=RULE` is for a line, and `disable-file=RULE` for the file. docs/lint_rules.md shows each rule.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple, Protocol

from slurmkit.findings import Finding
from slurmkit.lint.spelling import closest

ERROR = "error"  # sbatch or the site refuses the script
WARNING = "warning"  # the job is accepted, and goes wrong
NOTE = "note"  # whether it goes wrong depends on the site

_ERRORS = """no_shebang crlf bom typographic_dash invisible_character misplaced_equals unknown_option ambiguous_option
    one_dash missing_value bad_value stray_word unmatched_quote conflicting_options site_refusal controller_refusal"""
_WARNINGS = """late_directive ignored_directive ignored_option swallowed_option unexpanded_text array_one_output
    output_folder_missing memory_without_unit time_in_minutes fewer_tasks_than_nodes bad_interpreter shell_syntax
    broken_continuation script_folder no_wait loop_input_eaten blocked_step bad_step_option step_larger_than_job
    step_task_count cpus_per_task_not_inherited tasks_for_threads too_many_threads unset_variable unused_nodes
    tasks_may_spread one_node_launcher launcher_per_task placeholder array_past_list never_starts
    output_is_folder typographic_quote signal_not_trapped signal_misses_script trap_delayed exit_trap_replaced
    signal_too_early bash_under_sh gpu_outside_grant tasks_per_gpu_with_cpus"""
_NOTES = "conda_without_hook environment_not_exported gpu_not_requested controller_accepts unknown_rule"
LEVELS = {
    rule: level for level, rules in ((ERROR, _ERRORS), (WARNING, _WARNINGS), (NOTE, _NOTES)) for rule in rules.split()
}


class HasPosition(Protocol):
    @property
    def line(self) -> int: ...
    @property
    def column(self) -> int: ...


class Position(NamedTuple):
    line: int = 1
    column: int = 1


def finding(rule: str, place: HasPosition, message: str, fix: str | None, *, is_sure: bool = True) -> Finding:
    """Make a finding at this place. A rule that is not sure, because the answer depends on the site, gives a note."""
    return Finding(rule, message, fix, place.line, place.column, LEVELS[rule] if is_sure else NOTE)


def brief(text: str) -> str:
    """Shorten a piece of the script for a message."""
    return text if len(text) <= 80 else f"{text[:77]}..."


_COMMENT = re.compile(r"#[ \t]*slurmkit:[ \t]*disable(-file)?[ \t]*=[ \t]*([\w-]+(?:[ \t]*,[ \t]*[\w-]+)*)")
_WHOLE_FILE = 0


def rule_hint(name: str, rules: Collection[str]) -> str:
    return f"write {meant}" if (meant := closest(name, rules)) else "take the name from the end of a finding"


class DisabledRules:
    def __init__(self, lines: list[str], everywhere: Collection[str], rules: Collection[str]) -> None:
        self._by_line: defaultdict[int | None, set[str]] = defaultdict(set, {_WHOLE_FILE: set(everywhere)})
        self.findings: list[Finding] = []
        carried: set[str] = set()
        for number, line in enumerate(lines, start=1):
            here, carried = carried, set()
            if match := _COMMENT.search(line):
                names = set(re.findall(r"[\w-]+", match[2]))
                for name in sorted(names.difference(rules)):
                    place, message = Position(number, match.start() + 1), f"there is no rule {brief(name)}"
                    self.findings.append(finding("unknown_rule", place, message, rule_hint(name, rules)))
                if match[1]:
                    self._by_line[_WHOLE_FILE] |= names
                elif line[: match.start()].strip():
                    here |= names
                else:  # alone on its line, it is about the next
                    carried = here | names.intersection(rules)
            if line.endswith("\\"):
                carried |= here
            self._by_line[number] = here

    def allows(self, found: Finding) -> bool:
        return found.kind not in self._by_line[_WHOLE_FILE] and found.kind not in self._by_line[found.line]
