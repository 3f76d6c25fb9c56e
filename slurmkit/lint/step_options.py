"""Options that srun will refuse, once the job has waited its turn."""

from __future__ import annotations

from collections.abc import Iterator

from slurmkit.findings import Finding
from slurmkit.lint.catalog import brief, finding
from slurmkit.lint.parse.header import Given
from slurmkit.lint.parse.script import Script, Step, is_hidden
from slurmkit.lint.rules.refusals import value_fix, why_unknown
from slurmkit.lint.spelling import option_meant
from slurmkit.notation.options import parse_command_line
from slurmkit.notation.releases import Release
from slurmkit.notation.values import COUNTS, DURATIONS, SIZES, is_valid

_SAME_AS_IN_SBATCH = frozenset(f"{COUNTS} {SIZES} {DURATIONS}".split())
_SURELY_MISSPELT = 0.85  # anything less like a known option may be a plugin's


def _unknown_options(step: Step, release: Release) -> Iterator[Finding]:
    for word in parse_command_line("srun", step.command.words[1:], release)[0].not_understood[:1]:
        name = word.removeprefix("--").partition("=")[0]
        if not word.startswith("--") or is_hidden(name) or not name.isascii():
            continue
        message = f"srun has no option --{brief(name)}"
        if reason := why_unknown(name, "srun", release):
            yield finding("bad_step_option", step.command, f"{message} on Slurm {release}: {reason}", "take it out")
        elif (meant := option_meant(name, "srun", release, _SURELY_MISSPELT)) and meant != name:
            yield finding("bad_step_option", step.command, message, f"write --{meant}")


def bad_step_options(script: Script) -> Iterator[Finding]:
    for step in script.steps:
        yield from _unknown_options(step, script.release)
        for name, value in step.options.items():
            if name == "ntasks" and "-np" in step.command.words and value == "p":
                yield finding("bad_step_option", step.command, "-np is an option of mpirun, not of srun", "write -n")
            elif name in _SAME_AS_IN_SBATCH and not is_hidden(value) and not is_valid(name, value, script.release):
                given = Given(name, f"--{name}", value, step.command.typed[0])
                message = f"srun refuses the value in {given}"
                yield finding("bad_step_option", step.command, message, value_fix(given, script.release))
