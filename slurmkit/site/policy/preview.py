"""What the policy makes of a command, with no cluster."""

from __future__ import annotations

import math
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from slurmkit.errors import BadValueError
from slurmkit.notation.directives import LARGEST_SCRIPT
from slurmkit.notation.options import CommandLine, as_word, parse_command_line
from slurmkit.notation.releases import Release
from slurmkit.notation.submission import script_name
from slurmkit.site.cli_filter.read_back import choose_settings, read_stamp
from slurmkit.site.cli_filter.render import render
from slurmkit.site.config.expressions import FACTS
from slurmkit.site.config.settings import Settings, parse_settings
from slurmkit.site.policy.install import line_to_add
from slurmkit.site.simulator import Simulator, Submission
from slurmkit.site.users import User
from slurmkit.slurm.conf import SlurmConf
from slurmkit.textfile import decode, read_bytes

_ANY_RULE = 'rules = [{ name = "facts", when = false, warn = "never" }]'  # so that the filter can work facts out


@dataclass
class Preview:
    """What a command would become. This record is `slurmkit policy preview --json`."""

    command: list[str]
    messages: list[str]
    refused: bool
    explanations: list[str]
    facts: list[dict[str, object]] | None = None


def choose_filter(config: Path | None, conf: SlurmConf | None, release: Release) -> tuple[bytes, bool]:
    """Return the filter from `config`, the one in force or the one `install` would write, and whether it counts."""
    if not config and conf and (live := conf.filter_path).exists() and not line_to_add(conf):
        lua = read_bytes(live)
        if (read_stamp(lua) or {}).get("slurm") == release:
            return lua, True
    return render(choose_settings(config, conf), release).encode(), bool(config)


def outside_any_job(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if not name.startswith(("SLURM_", "SLURMD_"))}


def inside_job(sbatch_options: str, environ: Mapping[str, str], release: Release) -> dict[str, str]:
    from slurmkit.site.job_shape import predict_batch_variables  # slow to import, and only --job needs it

    try:
        words = shlex.split(sbatch_options)
    except ValueError as error:
        raise BadValueError(f"--job cannot be read: {error}; write it like --job '-n1 --gres=gpu:1'") from None
    options = parse_command_line("sbatch", words, release)[0].options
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
    settings = replace(settings, rules=parse_settings(_ANY_RULE).rules, rollout=None)
    simulator = Simulator(render(settings, release).encode(), release)
    simulator.submit(replace(submission, environ={**submission.environ, "SLURMKIT_POLICY_SKIP": "all"}))
    ask = simulator.sandbox.run("return function(job, name) return job:fact(name) end")
    return [
        {name: _for_json(simulator.sandbox.to_python(ask(job, name.encode()))) for name in FACTS}
        for job in simulator.jobs
    ]


def preview(lua: bytes, submission: Submission, release: Release) -> Preview:
    outcome = Simulator(lua, release, environ=submission.environ).submit(submission)
    command = _with_options(submission.words, outcome.added, release)
    return Preview(command, outcome.messages, outcome.refused, outcome.explanations())
