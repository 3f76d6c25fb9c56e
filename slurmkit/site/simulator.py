"""Running the rendered policy with no cluster, in a Lua that stands in for Slurm's."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from slurmkit.errors import BadValueError
from slurmkit.escaping import printable
from slurmkit.findings import Finding
from slurmkit.notation.directives import as_command_line, has_foreign_directives
from slurmkit.notation.options import (
    COMMANDS,
    CommandLine,
    parse_command_line,
)
from slurmkit.notation.releases import Release
from slurmkit.notation.submission import read_components, script_name
from slurmkit.notation.updates import is_update, options_of_update
from slurmkit.site import PolicyError
from slurmkit.site.options_table import OptionsTable
from slurmkit.site.sandbox import LUA_VERSIONS, LuaError, Sandbox, lua_source, to_bytes, to_text
from slurmkit.site.users import User, current_user

_QUESTIONS = ("get_option", "set_option", "options_as_json", "user", "in_group", "is_unrecorded")
_SOME_USER_ID = 1000
_SOME_TASKS = re.compile(r"(job(id)?=\w+?|\d+)_", re.I)  # of an array, as in JobId=12_[3-9]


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
    updated_job: Sequence[str] = ()
    """For `scontrol update`, the sbatch options of the waiting job."""
    has_filter: bool = True
    """False for a client that runs no cli_filter."""

    def doubts(self, release: Release) -> list[str]:
        """Return the reasons why real Slurm may see this submission differently."""
        if is_update(self.words):
            return []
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
    passed: dict[str, str] = field(default_factory=dict)
    """By rule, an option that it insists on and could not set, with the reason."""
    logged: list[str] = field(default_factory=list)
    """The lines for slurmctld's log."""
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


def _name_of_job(line: CommandLine) -> str:
    if "wrap" in line.options:
        return "wrap"
    return os.path.basename(line.argv[0]) if line.argv else "interactive" if line.command == "salloc" else line.command


class Simulator:
    """One policy, loaded once for any number of submissions. Lua calls the `on_` methods and `_QUESTIONS`.

    `lua` is the filter, and `job_submit` the controller's file if there is one. Both lie in `folder`.
    """

    def __init__(
        self,
        lua: bytes,
        release: Release,
        lua_version: str = LUA_VERSIONS[0],
        environ: Mapping[str, str] | None = None,
        *,
        job_submit: bytes | None = None,
        folder: str = ".",
    ) -> None:
        self.release, self.sandbox = release, Sandbox(lua_version)
        self.sandbox.environ = environ or {}  # a site's own filter may read variables as it loads
        self._submission, self._outcome = Submission(()), Outcome()
        self._watch: Callable[[Any], None] | None = None  # it gets each job of lua/job.lua before the rules do
        self._components: list[OptionsTable] = []
        self._offset = 0
        self._filters_own: set[str] = set()  # the rules that the controller does not have
        # Lua gets these functions once, and no other Python object. lupa knows an object by its address, and can
        # mistake a short-lived one for an earlier one that Lua is still collecting.
        events = [name for name in dir(self) if name.startswith("on_")]
        listener = {name.encode(): getattr(self, name) for name in (*events, *_QUESTIONS)}
        self._listener = self.sandbox.table({**listener, b"has_controller": bool(job_submit)})
        self._hook = self._load("stand_in", lua, f"{folder}/cli_filter.lua")
        self._controller = job_submit and self._load("stand_in_controller", job_submit, f"{folder}/job_submit.lua")

    def _load(self, stand_in: str, lua: bytes, path: str) -> Any:
        arguments = (lua, to_bytes(path), self._listener, self.sandbox.limit_time)
        return self._call(self.sandbox.compile(lua_source(stand_in)), *arguments)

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
        if self._watch:
            self._watch(job)

    def on_finding(self, rule: bytes, message: bytes, fix: bytes | None, level: bytes) -> None:
        shown_fix = printable(to_text(fix)) if fix else None
        found = Finding(to_text(rule), printable(to_text(message)), shown_fix)
        if not self._controller or found not in self._outcome.findings:
            self._outcome.findings.append(found)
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

    def on_passed(self, rule: bytes, reason: bytes) -> None:
        self._outcome.passed[to_text(rule)] = printable(to_text(reason))

    def on_rule_of_filter(self, rule: bytes) -> None:
        self._filters_own.add(to_text(rule))

    def on_log(self, line: bytes) -> None:
        self._outcome.logged.append(printable(to_text(line)))

    def on_left_alone(self) -> None:
        self._outcome.left_alone = True

    def _texts(self, values: Mapping[str, str | None]) -> Any:
        return self.sandbox.table({to_bytes(key): to_bytes(text) for key, text in values.items() if text is not None})

    def _run_filter(self, components: Sequence[CommandLine], is_step: bool) -> None:
        outcome, earlier = self._outcome, dict[str, str]()
        for offset, line in enumerate(components):
            self._offset = offset
            state = OptionsTable(line, self.release, self._submission.directory, earlier)
            self._components.append(state)
            hooks = [b"slurm_cli_setup_defaults", b"slurm_cli_pre_submit"] if self._submission.has_filter else []
            arguments = (self.sandbox.table(map(to_bytes, line.argv)), self._offset)
            if hooks and not is_step:
                outcome.refused |= bool(self._call(self._hook, hooks[0], *arguments))
            state.read_users_options()
            if hooks:
                outcome.refused |= bool(self._call(self._hook, hooks[1], *arguments))
            earlier = state.values
            if outcome.refused:  # Slurm goes no further
                break

    def _ask_controller(self, state: OptionsTable, job: Mapping[str, str] | None = None) -> None:
        """Send the controller one component of a job, or an update of `job`."""
        submission, line = self._submission, state.line
        is_batch = bool(job is not None or (line.command == "sbatch" and not self._offset))
        about = self._texts(
            {
                "user_name": submission.user.name,
                "default_account": submission.user.account,
                "default_qos": submission.user.qos,
                "script": submission.script or "#!/bin/sh\n" if is_batch else None,
                "work_dir": submission.directory if job is None else None,
                "name": _name_of_job(line) if job is None else None,
            }
        )
        about[b"user_id"] = 0 if submission.user.name == "root" else _SOME_USER_ID
        about[b"environment"] = self._texts(submission.environ)
        if job is not None and any(_SOME_TASKS.match(word) for word in submission.words):
            about[b"is_of_tasks"] = True
        if len(self._components) > 1:
            about[b"het_job_offset"] = self._offset
        options = self._texts(state.values)
        status, changed = self._call(self._controller, options, about, None if job is None else self._texts(job))
        self._outcome.refused |= bool(status)
        state.take_changes(dict(self.sandbox.to_python(changed)))

    def _forget_what_the_filter_could_not_do(self) -> None:
        """The controller runs the same rules again, and may know more."""
        outcome = self._outcome
        outcome.undecided = {rule: facts for rule, facts in outcome.undecided.items() if rule in self._filters_own}
        outcome.passed = {rule: reason for rule, reason in outcome.passed.items() if rule in self._filters_own}

    def _waiting_job(self, update: Submission) -> dict[str, str]:
        """Return the options of the job that an update changes. One that the policy refuses is from before it."""
        submitted = self.submit(replace(update, words=["sbatch", *update.updated_job, "job"]))
        typed = OptionsTable(parse_command_line("sbatch", update.updated_job, self.release)[0], self.release, "/", {})
        typed.read_users_options()
        return {"chdir": update.directory, "job-name": "job"} | (
            typed.values if submitted.refused else submitted.options[0]
        )

    def _update(self, submission: Submission, job: Mapping[str, str] | None) -> None:
        state = OptionsTable(CommandLine("sbatch", options_of_update(submission.words)), self.release, "/", {})
        state.read_users_options()
        self._components.append(state)
        if job is not None:
            self._ask_controller(state, job)

    def _submit(self, submission: Submission) -> int:
        """Returns the number of components."""
        words, environ = submission.words, submission.environ
        if not words or (command := os.path.basename(words[0])) not in COMMANDS:
            raise BadValueError(f"give a command that starts with {', '.join(COMMANDS)}, such as: -- srun --pty bash")
        components = submission.components or read_components(
            command, words[1:], as_command_line(submission.script, self.release), environ, self.release
        )
        files = {"/proc/self/cmdline": "".join(f"{word}\0" for word in words), **submission.files}
        if command == "sbatch" and components[0].argv:
            files[components[0].argv[0]] = submission.script
        self.sandbox.files = files
        self._run_filter(components, is_step=command == "srun" and bool(environ.get("SLURM_JOB_ID")))
        first = self._components[0].values
        if self._controller and not self._outcome.refused and not first.keys() & {"jobid", "clusters"}:
            self._forget_what_the_filter_could_not_do()
            for offset, state in enumerate(self._components):
                self._offset = offset
                self._ask_controller(state)
            was_set = {(rule, option) for option, rule in self._outcome.set_by.items()}
            self._outcome.not_set = [one for one in dict.fromkeys(self._outcome.not_set) if one[:2] not in was_set]
        return len(components)

    def submit(self, submission: Submission) -> Outcome:
        """Run the policy on a submission or an update. The first outcome also has what the files did as they loaded."""
        job = self._waiting_job(submission) if self._controller and is_update(submission.words) else None
        self._submission, self._listener[b"is_rebuilt"] = submission, bool(submission.unrecorded)
        self._components, self._offset = [], 0
        self.sandbox.environ = {**submission.environ, "PWD": submission.directory}
        count = 1
        if is_update(submission.words):
            self._update(submission, job)
        else:
            count = self._submit(submission)
        outcome, self._outcome = self._outcome, Outcome()
        outcome.options = [state.values for state in self._components]
        outcome.added = [state.written for state in self._components] + [
            {} for _ in range(count - len(outcome.options))
        ]
        outcome.messages = [printable(to_text(line)) for line in b"".join(self.sandbox.printed).splitlines()]
        self.sandbox.printed.clear()
        return outcome

    def facts(self, submission: Submission, names: Iterable[str]) -> list[dict[str, object]]:
        """Return what the first rule sees of each component, in the controller if there is one."""
        ask, found = self.sandbox.run("return function(job, name) return job:fact(name) end"), {}

        def watch(job: Any) -> None:
            found[self._offset] = {name: self.sandbox.to_python(ask(job, name.encode())) for name in names}

        self._watch = watch
        self.submit(submission)
        self._watch = None
        return list(found.values())
