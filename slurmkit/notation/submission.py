"""The options that a submission comes to, from its script, its variables and its command line."""

from __future__ import annotations

import functools
import math
import os
import re
from collections.abc import Mapping, Sequence
from datetime import timedelta

from slurmkit.notation.options import RESET_FOR_EACH_COMPONENT, SET, CommandLine, options_of, parse_command_line
from slurmkit.notation.releases import Release
from slurmkit.notation.sizes import MIB, parse_slurm_memory
from slurmkit.notation.srun_variables import inherited_options
from slurmkit.notation.times import format_duration, is_unlimited, parse_duration, whole_minutes

# sbatch reads these with the prefix SBATCH_, and salloc with SALLOC_.
_NAMED_AFTER_THEIR_OPTION = """account clusters constraint cpus-per-gpu exclusive gpu-bind gpus gpus-per-node
    gpus-per-socket gpus-per-task gres gres-flags hint mem-bind mem-per-cpu mem-per-gpu overcommit partition qos
    reservation signal tres-per-task wckey""".split()
_OF_BOTH = {"CPU_FREQ_REQ": "cpu-freq", "MEM_PER_NODE": "mem", "TIMELIMIT": "time"}
_OF_BOTH |= {option.upper().replace("-", "_"): option for option in _NAMED_AFTER_THEIR_OPTION}
_OF_SBATCH = {"ARRAY_INX": "array", "DISTRIBUTION": "distribution", "EXPORT": "export", "JOB_NAME": "job-name"}
OPTION_OF_SUFFIX = {"sbatch": _OF_BOTH | _OF_SBATCH, "salloc": _OF_BOTH}

_SIZES = ("mem", "mem-per-cpu", "mem-per-gpu", "tmp")
_WITH_NO_VALUE = {"exclusive": "exclusive", "oversubscribe": "oversubscribe", "nice": "100"}


def _from_variables(line: CommandLine, environ: Mapping[str, str], release: Release) -> dict[str, str]:
    if line.command == "srun":
        return inherited_options(line.options, environ, release)
    prefix, suffixes = f"{line.command.upper()}_", OPTION_OF_SUFFIX[line.command]
    found = {suffixes.get(name.removeprefix(prefix), ""): environ[name] for name in environ if name.startswith(prefix)}
    return {option: value or SET for option, value in found.items() if option in options_of(line.command, release)}


def read_components(
    command: str, words: Sequence[str], directives: Sequence[str], environ: Mapping[str, str], release: Release
) -> list[CommandLine]:
    """Return each component with its own options. The command line beats variables, which beat the script."""
    typed = parse_command_line(command, words, release)
    scripted = parse_command_line(command, directives, release, unknown_takes_value=True)
    components = []
    # sbatch reads its whole command line once beforehand, so the first component starts with the others' options.
    every_typed = {name: value for line in typed for name, value in line.options.items() if command == "sbatch"}
    left_over = {name: value for name, value in every_typed.items() if name not in RESET_FOR_EACH_COMPONENT}
    for index in range(max(len(typed), len(scripted))):
        line = typed[min(index, len(typed) - 1)]  # the last part of the command line goes on applying
        from_script = scripted[index].options if index < len(scripted) else {}
        options = ({} if index else left_over) | from_script | _from_variables(line, environ, release) | line.options
        argv = line.argv if command == "srun" else typed[-1].argv
        components.append(CommandLine(command, options, argv, line.not_understood))
    return components


def script_name(words: Sequence[str], release: Release) -> str | None:
    if os.path.basename(words[0]) != "sbatch":
        return None
    line = parse_command_line("sbatch", words[1:], release)[-1]
    return line.argv[0] if line.argv and "wrap" not in line.options else None


def _shown_size(size: int) -> str:
    number = math.ceil(size / MIB)
    for unit in ("", "G", "T"):
        if number % 1024:
            return f"{number}{unit}"
        number //= 1024
    return f"{number}P" if number else "0?"


def _shown_time(text: str) -> str:
    duration = parse_duration(text)
    if duration is None and not is_unlimited(text):
        return text
    if not duration:
        return "UNLIMITED"
    return format_duration(timedelta(minutes=whole_minutes(duration))).zfill(len("00:00:00"))


def _shown_nodes(text: str) -> str:
    """Write `2`, `2-4`, `1k` or `1,2,4` as a filter sees it."""
    found = re.findall(r"(\d{1,9})([kK]?)", text.partition(":")[0], re.A)
    counts = [int(number) * (1024 if suffix else 1) for number, suffix in found]
    if not counts or not text[0].isdigit():
        return text
    return str(counts[0]) if len(set(counts)) == 1 else f"{min(counts)}-{max(counts)}"


@functools.lru_cache(maxsize=4096)
def as_filter_sees(name: str, value: str, release: Release, directory: str) -> str:
    """Return an option's value as Slurm shows it to a cli_filter. One that Slurm would refuse stays as it is."""
    if name in _SIZES and (size := parse_slurm_memory(value)) is not None:
        return _shown_size(size)
    if name in ("time", "time-min"):
        return _shown_time(value)
    if name == "nodes":
        return _shown_nodes(value)
    if name == "chdir":
        return os.path.join(directory, value)
    if name == "gres" and value != "none" and (release.gres_has_colon_prefix or release.gres_has_slash_prefix):
        prefix = "gres:" if release.gres_has_colon_prefix else "gres/"
        return ",".join(prefix + item for item in value.split(","))
    return _WITH_NO_VALUE.get(name, value) if value == SET else value
