"""What the policy makes of a command, with no cluster."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from slurmkit.errors import BadValueError
from slurmkit.notation.options import SET, parse_command_line
from slurmkit.notation.releases import Release
from slurmkit.site.install import filter_path, line_to_add
from slurmkit.site.render import read_stamp, render
from slurmkit.site.settings import load_settings
from slurmkit.site.simulate import simulate
from slurmkit.slurm.batch_variables import predict_batch_variables
from slurmkit.slurm.conf import SlurmConf, find_conf_dir
from slurmkit.textfile import read_bytes


@dataclass
class Preview:
    """This record is `slurmkit policy preview --json`."""

    command: list[str]
    messages: list[str]
    refused: bool


def choose_filter(config: Path | None, conf_dir: Path | None, release: Release) -> tuple[bytes, bool]:
    """The filter from `config`, or the one in force, or else the default one; and whether it is the site's."""
    conf_dir = conf_dir or find_conf_dir()
    if not config and conf_dir:
        conf = SlurmConf(conf_dir)
        if (live := filter_path(conf)).exists() and not line_to_add(conf):
            lua = read_bytes(live)
            if (read_stamp(lua) or {}).get("slurm") == release:
                return lua, True
    return render(load_settings(config, conf_dir), release).encode(), bool(config)


def outside_any_job(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if not name.startswith(("SLURM_", "SLURMD_"))}


def inside_job(sbatch_options: str, environ: Mapping[str, str], release: Release) -> dict[str, str]:
    try:
        words = shlex.split(sbatch_options)
    except ValueError as error:
        raise BadValueError(f"--job cannot be read: {error}; write it like --job '-n1 --gres=gpu:1'") from None
    return outside_any_job(environ) | predict_batch_variables(parse_command_line("sbatch", words, release)[0].options)


def _with_options(words: Sequence[str], added: list[dict[str, str]]) -> list[str]:
    """Each component's new options go at its start."""
    flags = [[f"--{name}" if value == SET else f"--{name}={value}" for name, value in one.items()] for one in added]
    result = [words[0], *flags.pop(0)]
    for word in words[1:]:
        result.append(word)
        if word == ":" and flags:
            result += flags.pop(0)
    return result


def preview(lua: bytes, command: Sequence[str], environ: Mapping[str, str], release: Release) -> Preview:
    outcome = simulate(lua, command, environ, release)
    return Preview(_with_options(command, outcome.added), outcome.messages, outcome.refused)
