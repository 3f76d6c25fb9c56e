"""The linter, which runs every rule on a script, and how one is set up for this machine's Slurm and policy."""

from __future__ import annotations

import functools
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from slurmkit.errors import BadValueError, SlurmCommandError
from slurmkit.escaping import quoted
from slurmkit.findings import Finding
from slurmkit.lint import fix
from slurmkit.lint.catalog import ERROR, LEVELS, WARNING, DisabledRules, rule_hint
from slurmkit.lint.controller import ControllerCheck
from slurmkit.lint.files import SavedText, read_saved_text
from slurmkit.lint.parse.header import PluginOptions, read_header
from slurmkit.lint.parse.script import JobScript, read_body
from slurmkit.lint.rules import directives, launchers, refusals, request, shell, signals, steps
from slurmkit.lint.rules.site_policy import Policy
from slurmkit.notation.directives import LARGEST_SCRIPT
from slurmkit.notation.releases import NEWEST, Release, parse_release
from slurmkit.site.config.rules import built_in_rules
from slurmkit.site.config.settings import Settings
from slurmkit.site.filters.read_back import choose_settings, read_installed
from slurmkit.site.policy.preview import choose_policy
from slurmkit.slurm.commands import installed_release
from slurmkit.slurm.conf import SlurmConf
from slurmkit.textfile import read_text

_RULES_OF_THE_TEXT: list[Callable[[JobScript], Iterator[Finding]]] = [
    directives.late_directives,
    directives.ignored_directives,
    directives.directives_on_one_line,
    directives.ignored_options,
    directives.swallowed_options,
    request.unexpanded_text,
    request.placeholders,
    request.array_one_output,
    request.array_past_list,
    request.gpu_not_requested,
    request.gpus_by_number,
    request.memory_without_unit,
    request.fractional_gpus,
    request.too_few_nodes,
    request.output_is_folder,
    request.time_in_minutes,
    request.fewer_tasks_than_nodes,
    shell.bad_interpreter,
    shell.broken_continuations,
    shell.comments_inside_commands,
    shell.typographic_quotes,
    shell.script_folder,
    shell.conda_without_hook,
    shell.no_wait,
    signals.replaced_exit_traps,
    shell.loop_input_eaten,
    shell.syntax_errors,
    refusals.bad_step_options,
    steps.steps_larger_than_job,
    steps.more_ranks_than_tasks,
    steps.step_task_counts,
    steps.tasks_for_threads,
    steps.too_many_threads,
    steps.too_many_build_jobs,
    steps.tasks_per_gpu_with_cpus,
    shell.unset_variables,
    shell.environment_not_exported,
    launchers.one_node_launchers,
    launchers.workers_without_cpus,
]
_RULES_THAT_READ_BESIDE = [
    launchers.unused_nodes,
    launchers.tasks_may_spread,
    launchers.launchers_per_task,
    signals.warning_signals,
]


def _as_warning(found: Finding) -> Finding:
    return replace(found, level=WARNING) if found.level == ERROR else found


def _read(data: bytes) -> SavedText:
    if len(data) > LARGEST_SCRIPT:
        cause = "is over sbatch's limit of 4 MiB"
    elif not data.strip():
        cause = "is empty"
    elif "\0" in (saved := read_saved_text(data)).text:
        cause = "is not text, or is UTF-16 with no byte-order mark"
    else:
        return saved
    raise BadValueError(f"{cause}; give the script that you would give to sbatch")


def _read_beside(folder: Path, name: str) -> str | None:
    try:
        beside = folder / name
        return read_text(beside) if beside.is_file() and beside.stat().st_size < LARGEST_SCRIPT else None
    except (OSError, ValueError):
        return None


@dataclass
class Linter:
    release: Release
    policy: Policy
    knows_release: bool = True
    """It was given or found, and not assumed."""
    is_on_cluster: bool = False
    """So an absolute path means here what it means to the job."""
    plugin_options: PluginOptions = field(default_factory=PluginOptions)
    rule_names: Collection[str] = tuple(LEVELS)
    disabled: Collection[str] = ()
    controller: ControllerCheck | None = None

    def _refusals(self, text: str) -> list[Finding]:
        return refusals.check_header(read_header(text, self.release, self.plugin_options.has), self.release)

    def _repair_header(self, lines: list[str], is_on: Callable[[Finding], bool]) -> list[Finding]:
        return fix.repair_header(lines, self.release, lambda line: bool(self._refusals(line)), is_on)

    def _form(self, saved: SavedText, script: JobScript, repaired: list[Finding]) -> list[Finding]:
        """Return the faults of the script's form.

        Errors are for what sbatch refuses as the script stands. What a repair uncovers may be only a warning.
        """
        findings = [*refusals.check_shebang(script.text), *refusals.check_header(script.header, self.release)]
        as_it_stands = findings
        if repaired:
            as_it_stands = [*refusals.check_shebang(saved.text), *self._refusals(saved.text)]
        refused_lines = {found.line for found in as_it_stands}
        findings = [one if one.line in refused_lines else _as_warning(one) for one in (*repaired, *findings)]
        if not any(found.level == ERROR for found in findings):
            findings += as_it_stands
        misread = refusals.misread_long_options(script.header, self.release)
        findings += [_as_warning(found) for found in misread if found.line not in refused_lines]
        return findings + [one if saved.is_refused() else _as_warning(one) for one in saved.findings()]

    def _is_missing(self, path: str, folder: Path) -> bool:
        if os.path.isabs(path) and not self.is_on_cluster:
            return False
        return not os.path.exists(path) and not os.path.exists(folder / path)  # it may be submitted from either

    def _on_disk(self, script: JobScript, folder: Path) -> Iterator[Finding]:
        read_beside = functools.cache(functools.partial(_read_beside, folder))
        for rule in _RULES_THAT_READ_BESIDE:
            yield from rule(script, read_beside)
        sh_is_not_bash = self.is_on_cluster and Path("/bin/sh").resolve().name != "bash"
        yield from shell.bash_under_sh(script, sh_is_not_bash=sh_is_not_bash)
        yield from request.missing_output_folders(
            script, lambda path: self._is_missing(path, folder), knows_release=self.knows_release
        )

    def check(self, data: bytes, folder: Path = Path()) -> list[Finding]:
        """Return the script's findings, in order.

        `folder` is the script's. The rules see the script as `fix` would leave it, so one fault hides no other.
        """
        saved = _read(data)
        lines = list(saved.lines)
        repaired = self._repair_header(lines, lambda found: True)
        text = "\n".join(lines)
        script = JobScript(
            text, self.release, read_header(text, self.release, self.plugin_options.has), read_body(text)
        )

        findings = [refusals.with_old_prefix_explained(one, lines) for one in self._form(saved, script, repaired)]
        is_refused = any(found.level == ERROR for found in findings)
        unread_lines = {found.line for found in refusals.check_header(script.header, self.release)}
        filtered = self.policy.apply(script, unread_lines)
        warnings = [_as_warning(one.finding) for one in fix.repairs_of_commands(script.shell.commands, self.release)]
        warnings += [found for rule in _RULES_OF_THE_TEXT for found in rule(script)]
        warnings += self._on_disk(script, folder)
        warnings += steps.cpus_per_task_not_inherited(script, filtered.steps)
        if len(script.header.components) == 1:
            commands = script.shell.commands
            warnings += steps.blocked_steps(commands, filtered.steps, filtered.job, filtered.environ, self.release)
        findings += filtered.findings + [found for found in warnings if found.line not in unread_lines]
        if self.controller and not is_refused and not filtered.is_refused:
            findings += self.controller.verdict(data, script, filtered.job)

        disabled = DisabledRules(saved.lines, self.disabled, self.rule_names)
        kept = filter(disabled.allows, {*findings, *disabled.findings})
        return sorted(kept, key=lambda found: (found.line, found.column, found.kind, found.message))

    def fix(self, data: bytes) -> bytes:
        """Return the script with every safe repair made."""
        saved = _read(data)
        lines, is_on = list(saved.lines), DisabledRules(saved.lines, self.disabled, self.rule_names).allows
        self._repair_header(lines, is_on)
        by_line = defaultdict(list)
        for repair in fix.repairs_of_commands(read_body("\n".join(lines)).commands, self.release):
            if is_on(repair.finding):
                by_line[repair.finding.line].append(repair)
        for number, line in enumerate(lines, start=1):
            if number in by_line:
                lines[number - 1] = fix.apply(line, by_line[number])
        return saved.to_bytes(lines, is_on)


def _release_here() -> Release | None:
    try:
        return parse_release(installed_release())
    except SlurmCommandError:
        return None


def _settings(config: Path | None, conf: SlurmConf | None, is_in_force: bool) -> Settings:
    if conf and is_in_force and not config:
        installed = read_installed(conf)
        return (installed and installed.settings) or Settings()
    return choose_settings(config, conf)


def make_linter(
    release: Release | None,
    config: Path | None,
    conf: SlurmConf | None,
    *,
    plugin_options: Collection[str],
    disabled: Collection[str],
    asks_controller: bool,
) -> Linter:
    # With no slurm.conf, Slurm's commands take long to say anything, so a given release spares asking them.
    here = _release_here() if conf or not release else None
    chosen = release or here or NEWEST
    policy = choose_policy(config, conf, chosen)
    settings = _settings(config, conf, policy.counts)
    rule_names = {*LEVELS, *(rule.name for rule in (*built_in_rules(), *settings.rules))}
    for name in disabled:
        if name not in rule_names:
            raise BadValueError(f"--disable: there is no rule {quoted(name)}; {rule_hint(name, rule_names)}")
    return Linter(
        chosen,
        Policy(policy.simulator(chosen), installed=policy.counts),
        knows_release=bool(release or here),
        is_on_cluster=chosen == here,
        plugin_options=PluginOptions({*plugin_options, *settings.plugin_options}, asks_sbatch=chosen == here),
        rule_names=rule_names,
        disabled=disabled,
        controller=ControllerCheck() if asks_controller else None,
    )
