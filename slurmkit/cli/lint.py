"""slurmkit lint."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from pathlib import Path

import click

from slurmkit.cli import site_options
from slurmkit.cli.output import print_json, print_lines, remark
from slurmkit.errors import BadValueError
from slurmkit.findings import Finding
from slurmkit.lint import files
from slurmkit.lint.catalog import NOTE
from slurmkit.lint.linter import Linter, make_linter
from slurmkit.notation.directives import LARGEST_SCRIPT
from slurmkit.notation.releases import parse_release
from slurmkit.textfile import read_bytes

STDIN = "-"


def _row(name: str, found: Finding) -> dict[str, object]:
    place = {"file": name, "line": found.line, "column": found.column}
    return {**place, "level": found.level, "rule": found.kind, "message": found.message, "fix": found.fix}


def _lines(name: str, found: Finding) -> Iterator[str]:
    yield f"{name}:{found.line}:{found.column}: {found.level}: {found.message} [{found.kind}]"
    if found.fix:  # a site's rule need not give one
        yield f"  Fix: {found.fix}"


class _LintCommand:
    def __init__(self, linter: Linter, *, fixes: bool, shows_diff: bool, as_json: bool) -> None:
        self.linter, self.fixes, self.shows_diff, self.as_json = linter, fixes, shows_diff, as_json
        self.rows: list[dict[str, object]] = []
        self.status = 0

    def cannot_read(self, message: str) -> None:
        remark(message)
        self.status = 2

    def scripts_in(self, name: str, only_jobs: bool) -> Iterator[str]:
        is_folder = name != STDIN and Path(name).is_dir()
        if name == STDIN or not (is_folder or only_jobs):
            yield name
            return
        found = False
        for path in files.files_under(Path(name), self.cannot_read) if is_folder else [Path(name)]:
            try:
                if files.is_job_script(path):
                    found = True
                    yield str(path)
            except BadValueError as error:
                self.cannot_read(str(error))
        if is_folder and not found:
            remark(f"found no job script in {name}")

    def _report(self, name: str, data: bytes) -> None:
        for found in self.linter.check(data, Path(name).parent):
            if found.level != NOTE:
                self.status = self.status or 1
            if self.as_json:
                self.rows.append(_row(name, found))
            else:
                print_lines(_lines(name, found))

    def _lint(self, name: str, data: bytes) -> None:
        fixed = self.linter.fix(data) if self.fixes or self.shows_diff else data
        if self.shows_diff:
            print_lines(files.diff(name, data, fixed))
            self.status = self.status or int(fixed != data)
        elif self.fixes and name == STDIN:
            sys.stdout.buffer.write(fixed)
        else:
            if fixed != data:
                files.rewrite(Path(name), fixed)
                remark(f"fixed {name}")
            self._report(name, fixed)

    def lint(self, name: str) -> None:
        try:
            most = LARGEST_SCRIPT + 1
            data = sys.stdin.buffer.read(most) if name == STDIN else read_bytes(Path(name), most)
        except BadValueError as error:
            self.cannot_read(str(error))
            return
        try:
            self._lint(name, data)
        except BadValueError as error:
            self.cannot_read(f"{'the input' if name == STDIN else name} {error}")


def _names(values: tuple[str, ...]) -> list[str]:
    return [name.strip().lstrip("-") for value in values for name in value.split(",") if name.strip()]


class _CommandOnFiles(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Take `-x.sh` for a file if there is one, since pre-commit puts no `--` before the names."""
        options = {STDIN, "--", *(name for parameter in self.get_params(ctx) for name in parameter.opts)}
        names = {word for word in args if word.startswith("-") and word not in options and os.path.isfile(word)}
        return super().parse_args(ctx, [f"./{word}" if word in names else word for word in args])


@click.command(cls=_CommandOnFiles)
@click.argument("scripts", metavar="SCRIPT...", nargs=-1, required=True)
@click.option("--fix", "fixes", is_flag=True, help="Make the safe repairs, then report what is left.")
@click.option("--diff", "shows_diff", is_flag=True, help="Show what --fix would change, and change nothing.")
@click.option("--test-only", is_flag=True, help="Ask the controller too, with sbatch --test-only. Submits nothing.")
@click.option("--disable", metavar="RULE,...", multiple=True, help="Turn these rules off.")
@click.option("--plugin-option", metavar="NAME,...", multiple=True, help="Options that the site's plugins add.")
@click.option("--only-jobs", is_flag=True, help="Skip the named files that are not job scripts.")
@site_options.version_option
@site_options.config_option
@site_options.json_option
def lint(
    *,
    scripts: tuple[str, ...],
    fixes: bool,
    shows_diff: bool,
    test_only: bool,
    disable: tuple[str, ...],
    plugin_option: tuple[str, ...],
    only_jobs: bool,
    slurm_version: str | None,
    config: Path | None,
    as_json: bool,
) -> int:
    """Find faults in job scripts. Exits 1 if there is an error or a warning.

    SCRIPT is a file, a folder to search for job scripts, or - for standard input.

    \b
    Example:
      slurmkit lint train.sbatch --slurm-version 22.05
    """
    if as_json and (shows_diff or (fixes and STDIN in scripts)):
        raise click.UsageError("--json cannot go with --diff, or with --fix on standard input. Leave one out.")
    linter = make_linter(
        parse_release(slurm_version) if slurm_version is not None else None,
        config,
        site_options.find_slurm_conf(None),
        plugin_options=_names(plugin_option),
        disabled=_names(disable),
        asks_controller=test_only,
    )
    if not linter.knows_release:
        remark(site_options.ASSUMING_NEWEST)
    run = _LintCommand(linter, fixes=fixes, shows_diff=shows_diff, as_json=as_json)
    for argument in scripts:
        for name in run.scripts_in(argument, only_jobs):
            run.lint(name)
    if as_json:
        print_json({"findings": run.rows, "slurm_version": linter.release})
    return run.status
