"""The body of `slurmkit exec`. It delays the start of every task, so it imports little unless it fails."""

import os
import sys

from slurmkit.errors import BadValueError
from slurmkit.host import Host
from slurmkit.host.become import become
from slurmkit.notation import whole_number
from slurmkit.sizing.cpus import cpus
from slurmkit.sizing.task_variables import python_path, task_variables

NOT_FOUND, NOT_EXECUTABLE = 127, 126  # as in a shell


def run_sized(command: list[str], *, limits_threads: bool = False, threads: "int | None" = None) -> int:
    """Returns only if the command cannot be run."""
    # Not os.environ, to which Python adds LC_CTYPE in the C locale.
    environ = Host().environment("self") or dict(os.environ)
    environ |= task_variables(cpus(), environ)
    environ["PYTHONPATH"] = python_path(environ)
    if limits_threads:
        from slurmkit.sizing.threads import thread_variables

        environ |= thread_variables(threads, environ)
    environ.pop("", None)  # execve refuses a variable with no name
    try:
        become(command, environ)
    except BadValueError as error:
        from slurmkit.cli.output import remark

        remark(str(error))
        return NOT_FOUND if isinstance(error.__cause__, FileNotFoundError) else NOT_EXECUTABLE


def run_usual_form(words: list[str]) -> None:
    """Returns if the words need click, which is slow to import."""
    end = words.index("--") if "--" in words else len(words)
    options, command = words[:end], words[end + 1 :]
    threads = whole_number(options[1]) if len(options) == 2 and options[0] == "--threads" else None
    if command and (threads or options in ([], ["--limit-threads"])):
        sys.exit(run_sized(command, limits_threads=bool(options), threads=threads))
