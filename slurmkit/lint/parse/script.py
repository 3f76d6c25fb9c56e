"""A job script as sbatch and the shell read it, which is what each rule is given."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from slurmkit.lint.catalog import HasPosition, Position
from slurmkit.lint.parse.header import GivenOption, Header, last_uses, values_of
from slurmkit.lint.spelling import DASHES
from slurmkit.model.shape import Shape
from slurmkit.notation.directives import Word, has_foreign_directives
from slurmkit.notation.options import parse_command_line
from slurmkit.notation.releases import Release
from slurmkit.notation.shell import Command, Shell, is_shell, read_shell, without_wrappers
from slurmkit.site.job_shape import job_shape

MPI_LAUNCHERS = ("mpirun", "mpiexec", "mpiexec.hydra", "orterun")


class SrunCall(NamedTuple):
    """An srun whose options can be known from the text."""

    command: Command
    options: Mapping[str, str]
    program: list[str]
    """With its arguments."""


def is_hidden(value: str) -> bool:
    """Tell whether the shell decides this value only as the script runs."""
    return "$" in value or "`" in value


def read_body(text: str) -> Shell:
    """Read a script's commands. Of a language other than the shell's, only the comments are read."""
    if is_shell(text):
        return read_shell(text)
    lines = enumerate(text.split("\n"), start=1)
    comments = [Word(line[line.index("#") :], number, line.index("#") + 1) for number, line in lines if "#" in line]
    return Shell(comments=comments, code=text)


def _read_step(command: Command, release: Release) -> SrunCall | None:
    line, *others = parse_command_line("srun", command.words[1:], release)
    if others or not line.argv:
        return None
    # In `srun $OPTIONS prog` a variable stands where the program should; `srun $PROGRAM input` looks alike.
    if len(line.argv) > 1 and line.argv[0].startswith(("$", "`", *DASHES)) and "/" not in line.argv[0]:
        return None
    if line.not_understood:
        # A plugin's option, such as `--container-name x`, may take the next word and have more options after it.
        other_reading = parse_command_line("srun", command.words[1:], release, unknown_takes_value=True)[0]
        if other_reading.options != line.options:
            return None
    return SrunCall(command, line.options, without_wrappers(line.argv))


@dataclass
class JobScript:
    text: str
    release: Release
    header: Header
    shell: Shell

    @functools.cached_property
    def given(self) -> dict[str, GivenOption]:
        """Return the options of the job's first component, which is where the script runs."""
        return last_uses(self.header.components[0])

    @functools.cached_property
    def job(self) -> dict[str, str]:
        return values_of(self.header.components[0])

    @functools.cached_property
    def shape(self) -> Shape:
        return job_shape(self.job, self.release)

    @functools.cached_property
    def knows_job(self) -> bool:
        """Tell whether `job` says all that the job asks for. A script with no directives gets them from its caller."""
        is_one_component = len(self.header.components) == 1
        is_whole = not (self.header.faults or self.header.unreadable or has_foreign_directives(self.text))
        return bool(self.job) and is_one_component and is_whole

    @functools.cached_property
    def steps(self) -> list[SrunCall]:
        sruns = (command for command in self.shell.commands if command.program == "srun")
        return [step for command in sruns if (step := _read_step(command, self.release))]

    @functools.cached_property
    def variables(self) -> dict[str, str]:
        """Return the last value that the script gives each variable."""
        return {assignment.name: assignment.value for assignment in self.shell.assignments}

    def place_of(self, *options: str) -> HasPosition:
        """Return the position of the first of these options that the job has, or else of the first directive."""
        places = (self.given[name] for name in options if name in self.given)
        return next(places, Position(min(self.header.lines, default=1)))
