"""Running a rendered filter with no cluster, in a Lua that stands in for Slurm's."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from slurmkit.errors import BadValueError
from slurmkit.escaping import printable, quoted
from slurmkit.findings import Finding
from slurmkit.notation.directives import as_command_line, has_foreign_directives
from slurmkit.notation.options import (
    ALIASES,
    COMMANDS,
    RESET_FOR_EACH_COMPONENT,
    SET,
    CommandLine,
    all_option_names,
    parse_command_line,
)
from slurmkit.notation.releases import Release
from slurmkit.notation.submission import as_filter_sees, read_components, script_name
from slurmkit.site import PolicyError
from slurmkit.site.sandbox import LUA_VERSIONS, LuaError, Sandbox, lua_source, to_bytes, to_text
from slurmkit.site.users import User, current_user

_QUESTIONS = ("get_option", "set_option", "options_as_json", "user", "in_group", "is_unrecorded")
# How Slurm shows unset options to a site's own filter. The rest read as nil.
_UNSET = dict.fromkeys(("exact", "exclusive", "jobid", "overlap", "resv-ports", "hold", "interactive"), "unset")
_UNSET |= {"cpus-per-task": "0", "cpus-per-gpu": "0", "ntasks": "1", "nodes": "1-0", "ntasks-per-node": "-2"}


@dataclass(frozen=True)
class Submission:
    words: Sequence[str]
    environ: Mapping[str, str] = field(default_factory=dict)
    script: str = ""
    user: User = field(default_factory=current_user)
    directory: str = "/"
    files: Mapping[str, str] = field(default_factory=dict)
    """They stand in for those of /proc."""
    unrecorded: frozenset[str] = frozenset()
    """For a job rebuilt from Slurm's records: the facts, and the --options, that those do not tell."""

    components: Sequence[CommandLine] = ()
    """What its words and script come to, if that has been worked out already."""

    def doubts(self, release: Release) -> list[str]:
        """Return the reasons why real Slurm may see this submission differently."""
        command = os.path.basename(self.words[0])
        directives = as_command_line(self.script, release)
        typed = parse_command_line(command, self.words[1:], release)
        doubts = [
            f"{command} has no option {word}, unless a plugin adds it"
            for line in (*typed, *parse_command_line(command, directives, release))
            for word in line.not_understood
        ]
        if (name := script_name(self.words, release)) and not self.script:
            doubts.append(f"there is no script {name}, so it is taken to have no #SBATCH lines")
        if has_foreign_directives(self.script):
            doubts.append("sbatch also reads the script's #PBS and #BSUB lines, which are left out here")
        return doubts


class FilterFailure(NamedTuple):
    """A part of the filter that threw, and was skipped."""

    part: str  # rule, policy, site_filter or site_filter_load
    message: str
    rule: str | None = None


class NotSet(NamedTuple):
    """An option that a rule wanted to set, and that Slurm would have refused."""

    rule: str
    option: str
    reason: str


@dataclass
class Outcome:
    added: list[dict[str, str]] = field(default_factory=list)
    """The options that the filter set, for each component."""
    options: list[dict[str, str]] = field(default_factory=list)
    """All of each component's options afterwards, as a filter sees them."""
    messages: list[str] = field(default_factory=list)
    """What the user would see."""
    refused: bool = False
    findings: list[Finding] = field(default_factory=list)
    """Its warnings and refusals. `kind` is the rule's name."""
    failures: list[FilterFailure] = field(default_factory=list)
    refused_by: set[str] = field(default_factory=set)
    changed_by: set[str] = field(default_factory=set)
    set_by: dict[str, str] = field(default_factory=dict)
    """By option, the last rule that set it."""
    undecided: dict[str, set[str]] = field(default_factory=dict)
    """By rule, the unknown facts that kept it from firing."""
    not_set: list[NotSet] = field(default_factory=list)
    left_alone: bool = False
    """The user is outside the rollout."""

    @property
    def warned_by(self) -> set[str]:
        return {finding.kind for finding in self.findings} - self.refused_by

    def explanations(self) -> list[str]:
        """Say why rules did less than their author might expect. The user is not told this."""
        lines = []
        for rule, facts in self.undecided.items():
            lack = "did not do all that it says" if rule in self.changed_by | self.warned_by else "did not fire"
            lines.append(f"rule {rule} {lack}, since it cannot tell {', '.join(sorted(facts))}")
        lines += [f"rule {one.rule} did not set --{one.option}, since {one.reason}" for one in self.not_set]
        if self.left_alone:
            lines.append("the user is outside [rollout], so the policy leaves this command alone")
        return lines


class _Options:
    """The C side of Slurm's options table. Unlike Slurm's, it refuses a name that does not exist."""

    def __init__(self, line: CommandLine, release: Release, directory: str, earlier: Mapping[str, str]) -> None:
        self.line, self.release, self.directory = line, release, directory
        self.values = {name: value for name, value in earlier.items() if name not in RESET_FOR_EACH_COMPONENT}
        self.written: dict[str, str] = {}

    @staticmethod
    @functools.cache
    def _name(name: bytes) -> str:
        if (text := to_text(name)) not in all_option_names():
            raise ValueError(f"Slurm has no option {quoted(text)}")
        return ALIASES.get(text, text)

    def get(self, name: bytes) -> bytes | None:
        if name == b"type":
            return to_bytes(self.line.command)
        option = self._name(name)
        value = self.values.get(option, self.directory if option == "chdir" else _UNSET.get(option))
        return None if value is None else to_bytes(value)

    def set(self, name: bytes, value: bytes) -> None:
        option, text = self._name(name), to_text(value) or SET
        shown = as_filter_sees(option, text, self.release, self.directory)
        if self.values.get(option) != shown or option not in self.line.options:
            self.written[option] = text
        self.values[option] = shown

    def read_users_options(self) -> None:
        for name, value in self.line.options.items():
            self.values[name] = as_filter_sees(name, value, self.release, self.directory)
            self.written.pop(name, None)

    def as_json(self) -> bytes:
        return json.dumps({**self.values, "argv": self.line.argv}).encode()


class Simulator:
    """One filter, loaded once for any number of submissions. Lua calls the `on_` methods and `_QUESTIONS`."""

    def __init__(
        self, lua: bytes, release: Release, lua_version: str = LUA_VERSIONS[0], environ: Mapping[str, str] | None = None
    ) -> None:
        self.release, self.sandbox = release, Sandbox(lua_version)
        self.sandbox.environ = environ or {}  # a site's own filter may read variables as it loads
        self._submission, self._outcome = Submission(()), Outcome()
        self.jobs: list[Any] = []  # the last submission's components, as lua/job.lua has them
        self._components: list[_Options] = []
        # Lua gets these functions once, and no other Python object. lupa knows an object by its address, and can
        # mistake a short-lived one for an earlier one that Lua is still collecting.
        events = [name for name in dir(self) if name.startswith("on_")]
        listener = {name.encode(): getattr(self, name) for name in (*events, *_QUESTIONS)}
        self._listener = self.sandbox.table(listener)
        arguments = (lua, self._listener, self.sandbox.limit_time)
        self._hook = self._call(self.sandbox.compile(lua_source("stand_in")), *arguments)

    def _call(self, function: Any, *arguments: object) -> Any:
        try:
            return self.sandbox.call(function, *arguments)
        except LuaError as error:
            raise PolicyError(f"the filter fails in Lua {self.sandbox.version}: {error}") from None

    def get_option(self, offset: int, name: bytes) -> bytes | None:
        return self._components[offset].get(name)

    def set_option(self, offset: int, name: bytes, value: bytes) -> None:
        self._components[offset].set(name, value)

    def options_as_json(self, offset: int) -> bytes:
        return self._components[offset].as_json()

    def user(self) -> bytes | None:
        return to_bytes(self._submission.user.name) if self._submission.user.name else None

    def in_group(self, name: bytes) -> bool | None:
        return self._submission.user.in_group(to_text(name))

    def is_unrecorded(self, name: bytes) -> bool:
        return to_text(name) in self._submission.unrecorded

    def on_job(self, job: Any) -> None:
        self.jobs.append(job)

    def on_finding(self, rule: bytes, message: bytes, fix: bytes | None, level: bytes) -> None:
        shown_fix = printable(to_text(fix)) if fix else None
        self._outcome.findings.append(Finding(to_text(rule), printable(to_text(message)), shown_fix))
        if level == b"refuse":
            self._outcome.refused_by.add(to_text(rule))

    def on_failure(self, part: bytes, message: bytes, rule: bytes | None = None) -> None:
        self._outcome.failures.append(
            FilterFailure(to_text(part), printable(to_text(message)), to_text(rule) if rule else None)
        )

    def on_change(self, rule: bytes, option: bytes) -> None:
        self._outcome.changed_by.add(to_text(rule))
        self._outcome.set_by[to_text(option)] = to_text(rule)

    def on_undecided(self, rule: bytes, fact: bytes) -> None:
        self._outcome.undecided.setdefault(to_text(rule), set()).add(to_text(fact))

    def on_not_set(self, *texts: bytes) -> None:
        self._outcome.not_set.append(NotSet(*(printable(to_text(text)) for text in texts)))

    def on_left_alone(self) -> None:
        self._outcome.left_alone = True

    def submit(self, submission: Submission) -> Outcome:
        """Run the filter on a submission. The first outcome also has what the filter did as it loaded."""
        words, environ = submission.words, submission.environ
        if not words or (command := os.path.basename(words[0])) not in COMMANDS:
            raise BadValueError(f"give a command that starts with {', '.join(COMMANDS)}, such as: -- srun --pty bash")
        components = submission.components or read_components(
            command, words[1:], as_command_line(submission.script, self.release), environ, self.release
        )
        files = {"/proc/self/cmdline": "".join(f"{word}\0" for word in words), **submission.files}
        if command == "sbatch" and components[0].argv:
            files[components[0].argv[0]] = submission.script
        self._submission, self.jobs, self._listener[b"is_rebuilt"] = submission, [], bool(submission.unrecorded)
        self.sandbox.environ, self.sandbox.files = {**environ, "PWD": submission.directory}, files

        outcome = self._outcome
        earlier: dict[str, str] = {}
        for offset, line in enumerate(components):
            state = _Options(line, self.release, submission.directory, earlier)
            self._components[offset:] = [state]
            arguments = (self.sandbox.table(map(to_bytes, line.argv)), offset)
            if command != "srun" or not environ.get("SLURM_JOB_ID"):
                outcome.refused |= bool(self._call(self._hook, b"slurm_cli_setup_defaults", *arguments))
            state.read_users_options()
            outcome.refused |= bool(self._call(self._hook, b"slurm_cli_pre_submit", *arguments))
            outcome.added.append(state.written)
            outcome.options.append(earlier := state.values)
            if outcome.refused:  # Slurm goes no further
                outcome.added += [{} for _ in components[offset + 1 :]]
                break
        outcome.messages = [printable(to_text(line)) for line in b"".join(self.sandbox.printed).splitlines()]
        self.sandbox.printed.clear()
        self._outcome = Outcome()
        return outcome
