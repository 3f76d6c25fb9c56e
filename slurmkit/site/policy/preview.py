"""What the policy makes of a command, with no cluster."""

from __future__ import annotations

import math
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from slurmkit.errors import BadValueError
from slurmkit.notation.directives import LARGEST_SCRIPT
from slurmkit.notation.options import CommandLine, as_word, parse_command_line
from slurmkit.notation.releases import Release
from slurmkit.notation.submission import script_name
from slurmkit.notation.updates import is_update, update_words
from slurmkit.site.cluster_facts import with_cluster_facts
from slurmkit.site.config.settings import Settings
from slurmkit.site.config.vocabulary import FACTS
from slurmkit.site.filters.kinds import CLI_FILTER, JOB_SUBMIT
from slurmkit.site.filters.read_back import choose_settings, read_installed, read_ours, read_stamp
from slurmkit.site.filters.render import PROBE, render_rules
from slurmkit.site.filters.validate import simulator_of_facts
from slurmkit.site.simulator import Simulator, Submission
from slurmkit.site.users import User
from slurmkit.slurm.conf import SlurmConf
from slurmkit.textfile import decode, read_bytes


@dataclass
class Preview:
    """What a command would become. This record is `slurmkit policy preview --json`."""

    command: list[str]
    messages: list[str]
    refused: bool
    explanations: list[str]
    facts: list[dict[str, object]] | None = None


class ChosenPolicy(NamedTuple):
    lua: bytes
    job_submit: bytes | None
    folder: str
    counts: bool
    """It is in force, or the user named its settings."""

    def simulator(self, release: Release, environ: Mapping[str, str] | None = None) -> Simulator:
        return Simulator(self.lua, release, environ=environ, job_submit=self.job_submit, folder=self.folder)


def _job_submit_in_force(lua: bytes, conf: SlurmConf, release: Release) -> bytes | None:
    """Return the controller's file. Where this machine does not have it, the filter's settings give the same rules."""
    if JOB_SUBMIT.line_to_add(conf):
        return None
    if os.access(path := JOB_SUBMIT.path(conf), os.R_OK):
        return read_ours(path)
    installed = read_installed(conf) if PROBE.encode() in lua else None
    settings = installed and installed.settings
    return render_rules(settings, release)[1] if settings else None


def choose_policy(config: Path | None, conf: SlurmConf | None, release: Release, *, asks: bool = False) -> ChosenPolicy:
    """Return the policy from `config`, the one in force or the one `install` would write.

    With `asks`, a new one gets the partitions' defaults from the controller.
    """
    if not config and conf and (live := conf.filter_path).exists() and not CLI_FILTER.line_to_add(conf):
        lua = read_bytes(live)
        if (read_stamp(lua) or {}).get("slurm") == release:
            return ChosenPolicy(lua, _job_submit_in_force(lua, conf, release), str(live.parent), counts=True)
    settings = with_cluster_facts(choose_settings(config, conf), conf if asks else None)
    return ChosenPolicy(*render_rules(settings, release), ".", counts=bool(config))


def outside_any_job(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if not name.startswith(("SLURM_", "SLURMD_"))}


def words_of_job(sbatch_options: str) -> list[str]:
    try:
        return shlex.split(sbatch_options)
    except ValueError as error:
        raise BadValueError(f"--job cannot be read: {error}; write it like --job '-n1 --gres=gpu:1'") from None


def inside_job(sbatch_options: str, environ: Mapping[str, str], release: Release) -> dict[str, str]:
    from slurmkit.site.job_shape import predict_batch_variables  # slow to import, and only --job needs it

    options = parse_command_line("sbatch", words_of_job(sbatch_options), release)[0].options
    return outside_any_job(environ) | predict_batch_variables(options, release)


def read_submission(words: Sequence[str], environ: Mapping[str, str], user: User, release: Release) -> Submission:
    """Make a submission, with the script that an sbatch names if it is there."""
    name = script_name(words, release)
    data = read_bytes(Path(name), LARGEST_SCRIPT + 1) if name and os.path.exists(name) else b""
    if len(data) > LARGEST_SCRIPT:
        raise BadValueError(f"{name} is over sbatch's limit of 4 MiB; give the script that you would give to sbatch")
    return Submission(words, environ, decode(data), user, os.path.abspath("."))


def _option_words(words: Sequence[str], lines: list[CommandLine]) -> list[list[str]]:
    """Return each component's words before its program."""
    groups: list[list[str]] = [[]]
    for word in words:
        if word == ":" and len(groups) < len(lines):
            groups.append([])
        else:
            groups[-1].append(word)
    return [group[: len(group) - len(line.argv)] for group, line in zip(groups, lines)]


def _with_options(words: Sequence[str], added: list[dict[str, str]], release: Release) -> list[str]:
    """Return the command with the filter's options.

    New options go at the start of their component. One that replaces the user's goes after it, and so wins.
    """
    lines = parse_command_line(os.path.basename(words[0]), words[1:], release)
    typed, result = _option_words(words[1:], lines), [words[0]]
    for index, options in enumerate(added):
        last = min(index, len(lines) - 1)  # a script may have more components than the command line
        line, own = lines[last], typed[last]
        end_of_options = ["--"] if own[-1:] == ["--"] else []
        result += [as_word(name, value) for name, value in options.items() if name not in line.options]
        result += own[: len(own) - len(end_of_options)]
        result += [as_word(name, value) for name, value in options.items() if name in line.options]
        if line.command == "srun" or index == len(added) - 1:
            result += [*end_of_options, *line.argv]
        result.append(":")
    return result[:-1]


def _for_json(value: object) -> object:
    """Convert a fact for JSON. A range is [least, most], and no limit is "unlimited"."""
    if isinstance(value, list):
        return [_for_json(bound) for bound in value]
    if isinstance(value, float):
        return "unlimited" if math.isinf(value) else int(value) if value.is_integer() else value
    return value


def facts_of(submission: Submission, settings: Settings, release: Release) -> list[dict[str, object]]:
    """Return the facts that the site's first rule sees, for each component. None is unknown."""
    simulator = simulator_of_facts(settings, release)
    return [{name: _for_json(value) for name, value in facts.items()} for facts in simulator.facts(submission, FACTS)]


def preview(policy: ChosenPolicy, submission: Submission, release: Release) -> Preview:
    outcome = policy.simulator(release, submission.environ).submit(submission)
    explanations = outcome.explanations() + [f"the controller logs: {line}" for line in outcome.logged]
    if policy.job_submit and submission.user.name == "root":
        explanations.append("the controller refuses nothing to root; --user tries another")
    if not is_update(submission.words):
        command = _with_options(submission.words, outcome.added, release)
    else:
        command = [*submission.words, *update_words(outcome.added[0])[3:]]
        explanations += [] if policy.job_submit else ["without enforce = true, no rule sees an update"]
    return Preview(command, outcome.messages, outcome.refused, explanations)
