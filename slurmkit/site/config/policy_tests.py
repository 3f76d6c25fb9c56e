"""The [[tests]] of the settings: a command, and what the policy must make of it."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from slurmkit.errors import BadValueError
from slurmkit.escaping import quoted
from slurmkit.notation.options import ALIASES, COMMANDS, SET, all_option_names, as_word, parse_command_line
from slurmkit.notation.releases import NEWEST, Release
from slurmkit.notation.submission import as_filter_sees, script_name
from slurmkit.notation.updates import is_update, options_of_update
from slurmkit.site import PolicyError
from slurmkit.site.config.tables import ACCOUNT_NAME, TOP_KEYS, Table, nearest
from slurmkit.site.simulator import Outcome, Submission
from slurmkit.site.users import User

_KEYS = (
    "command",
    "refused_by",
    "warned_by",
    "becomes",
    "user",
    "groups",
    "directory",
    "job",
    "default_account",
    "default_qos",
)


@dataclass(frozen=True)
class PolicyTest:
    position: str
    submission: Submission
    job: list[str] | None
    """The sbatch options of the job that the command runs in, or that it updates."""
    refused_by: frozenset[str]
    warned_by: frozenset[str] | None
    becomes: Mapping[str, str | None] | None
    """None for an option that must be absent."""

    def submission_for(self, release: Release) -> Submission:
        if self.job is None:
            return self.submission
        if is_update(self.submission.words):
            return replace(self.submission, updated_job=self.job)
        from slurmkit.site.job_shape import predict_batch_variables  # slow to import, and most tests have no job

        options = parse_command_line("sbatch", self.job, release)[0].options
        return replace(self.submission, environ=predict_batch_variables(options, release))


def _words(table: Table, key: str) -> list[str]:
    if not isinstance(text := table.values[key], str):
        raise table.wrong(key, text, "some text, in quotes")
    try:
        return shlex.split(text)
    except ValueError as error:
        raise PolicyError(f"{table.prefix}{key} cannot be read: {str(error).lower()}") from None


def _rule_names(table: Table, key: str, known: Collection[str]) -> frozenset[str]:
    names = table.names(key, ".+", "a rule's name")
    for name in names:
        if name not in known:
            raise PolicyError(
                f'{table.prefix}{key}: no rule is named {quoted(name)}; did you mean "{nearest(name, known)}"?'
            )
    return frozenset(names)


def _becomes(table: Table) -> dict[str, str | None]:
    wanted, options = table.table("becomes", all_option_names()), {}
    for name, value in wanted.values.items():
        if isinstance(value, bool):
            options[ALIASES.get(name, name)] = SET if value else None
        elif isinstance(value, str) or (isinstance(value, int) and abs(value) < 1e18):
            options[ALIASES.get(name, name)] = str(value)
        else:
            raise wanted.wrong(name, value, "text, a whole number, true or false")
    return options


def read_test(
    value: object, position: str, rule_names: Collection[str], read_script: Callable[[str], str]
) -> PolicyTest:
    """Read one [[tests]] table. `read_script` gives the script of that name beside the settings, or nothing."""
    table = Table(value, f"{position}: ", _KEYS, TOP_KEYS)
    words = _words(table, "command") if "command" in table.values else []
    if is_update(words):
        try:
            options_of_update(words)
        except BadValueError as error:
            raise PolicyError(f"{table.prefix}command: {error}") from None
    elif not words or os.path.basename(words[0]) not in COMMANDS:
        raise table.wrong("command", table.values.get("command", ""), 'like "sbatch -p gpu --wrap true"')
    script = script_name(words, NEWEST)
    name, groups = table.text("user") or "user", frozenset(table.names("groups", ACCOUNT_NAME, "a group's name"))
    submission = Submission(
        words,
        script=read_script(script) if script else "",
        user=User(name, groups, table.text("default_account"), table.text("default_qos")),
        directory=table.text("directory") or f"/home/{name}",
    )
    return PolicyTest(
        position=position,
        submission=submission,
        job=_words(table, "job") if "job" in table.values else None,
        refused_by=_rule_names(table, "refused_by", rule_names),
        warned_by=_rule_names(table, "warned_by", rule_names) if "warned_by" in table.values else None,
        becomes=_becomes(table) if "becomes" in table.values else None,
    )


def _listed(names: Collection[str]) -> str:
    return " and ".join(sorted(names)) or "no rule"


def _option(name: str, value: str | None) -> str:
    return f"no --{name}" if value is None else as_word(name, value)


def _differences(test: PolicyTest, outcome: Outcome, release: Release) -> Iterator[str]:
    yield from (failure.message for failure in outcome.failures)
    if not test.refused_by <= outcome.refused_by or (outcome.refused and not test.refused_by):
        yield f"it should be refused by {_listed(test.refused_by)}, but is refused by {_listed(outcome.refused_by)}"
    warned = outcome.warned_by
    if test.warned_by is not None and (not test.warned_by <= warned or (warned and not test.warned_by)):
        yield f"it should be warned by {_listed(test.warned_by)}, but is warned by {_listed(warned)}"
    if test.becomes == {} and outcome.changed_by:
        yield f"it should stay as it is, but is changed by {_listed(outcome.changed_by)}"
    for name, value in (test.becomes or {}).items():
        wanted = value and as_filter_sees(name, value, release, test.submission.directory)
        if all(options.get(name) != wanted for options in outcome.options):
            found = outcome.added[0].get(name) or outcome.options[0].get(name)
            yield f"it should have {_option(name, value)}, but has {_option(name, found)}"


def why_it_fails(test: PolicyTest, outcome: Outcome, release: Release) -> str | None:
    if not (differences := list(_differences(test, outcome, release))):
        return None
    untold = {fact for facts in outcome.undecided.values() for fact in facts} & {"account", "qos"}
    hints = [f"with enforce, a test can give default_{fact}" for fact in sorted(untold)]
    return f"{test.position}, `{shlex.join(test.submission.words)}`: " + "; ".join(
        differences + outcome.explanations() + hints
    )
