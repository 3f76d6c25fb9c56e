"""The name and the level of each of lint's own rules. docs/lint_rules.md has an example of each."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from slurmkit.findings import Finding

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
    output_is_folder typographic_quote"""
_NOTES = "environment_not_exported gpu_not_requested controller_accepts unknown_rule"
LEVELS = {
    rule: level for level, rules in ((ERROR, _ERRORS), (WARNING, _WARNINGS), (NOTE, _NOTES)) for rule in rules.split()
}


class HasPlace(Protocol):
    @property
    def line(self) -> int: ...
    @property
    def column(self) -> int: ...


class Place(NamedTuple):
    line: int = 1
    column: int = 1


def finding(rule: str, place: HasPlace, message: str, fix: str | None, *, is_sure: bool = True) -> Finding:
    """A rule that is not sure, because the answer depends on the site, gives a note."""
    return Finding(rule, message, fix, place.line, place.column, LEVELS[rule] if is_sure else NOTE)


def brief(text: str) -> str:
    """A piece of the script, short enough for a message."""
    return text if len(text) <= 80 else f"{text[:77]}..."
