"""The group of commands, and the one place where errors become messages and exit statuses."""

from __future__ import annotations

import importlib
import io
import os
import sys

import click

import slurmkit
from slurmkit.cli.output import remark

# Each command's module, imported only when that command runs.
COMMANDS = dict.fromkeys(("explain", "cpus", "memory", "gpus", "workers", "env"), "sizing")
COMMANDS |= {name: name for name in "exec usage top pid steps run lint side why guard policy spank".split()}
COMMANDS |= dict.fromkeys(("time-left", "requeue"), "time_limit")
SECTIONS = {
    "In a job script": "cpus memory gpus workers env exec explain time-left requeue side guard",
    "Before and after a job": "lint why usage steps",
    "For many commands": "run",
    "For an admin": "top pid policy spank",
}


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f"slurmkit.cli.{COMMANDS[cmd_name]}")
        command: click.Command = getattr(module, cmd_name.replace("-", "_"))
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, COMMANDS))
        for title, names in SECTIONS.items():
            commands = {name: self.get_command(ctx, name) for name in names.split()}
            rows = [(name.ljust(width), one.get_short_help_str(sys.maxsize)) for name, one in commands.items() if one]
            with formatter.section(title):
                formatter.write_dl(rows)


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(slurmkit.__version__, message="slurmkit %(version)s")
def group() -> None:
    """What Slurm really gave you, and help with using it. With no command, runs explain.

    \b
    Example:
      make -j "$(slurmkit cpus)"
    """


def run(arguments: list[str]) -> int:
    """Returns the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names need not fit the locale
    if arguments in ([], ["--json"]):
        arguments = ["explain", *arguments]
    try:
        status = group.main(arguments, prog_name="slurmkit", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        return 2
    except click.Abort:
        return 130
    except (slurmkit.SlurmkitError, OSError) as error:
        try:
            remark(str(error))
            sys.stdout.flush()
        except OSError:
            os._exit(2)  # a normal exit would flush again, and print a traceback
        return 2
    return status if isinstance(status, int) else 0
