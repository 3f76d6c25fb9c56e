"""The `slurmkit` command."""

import os
import sys


def main() -> None:
    try:
        _run(sys.argv[1:])
    except ModuleNotFoundError as error:
        from slurmkit.errors import MissingPackageError

        print(f"slurmkit: {MissingPackageError.of(error)}", file=sys.stderr)
        sys.exit(2)


def _run(arguments: list[str]) -> None:
    # Scripts call this in place of nproc, and importing click takes several times as long as starting Python.
    if arguments[:1] == ["cpus"] and set(arguments[1:]) <= {"--physical", "--job"} and len(arguments) <= 2:
        from slurmkit.cli.cpus import print_cpus

        # The output is flushed, and tearing the interpreter down would take longer than the count did.
        os._exit(print_cpus(physical="--physical" in arguments, job="--job" in arguments))
    if arguments[:1] == ["exec"]:
        from slurmkit.cli.exec_body import run_usual_form

        run_usual_form(arguments[1:])
    import gc

    # Importing makes many objects and next to no garbage, yet the collector would walk them again and again.
    gc.set_threshold(50_000)
    if arguments[:1] == ["top"]:
        from slurmkit.slurm import pyslurm_process

        pyslurm_process.current(start_at_once=True)  # it loads while this process loads click
    from slurmkit.cli.group import run

    status = run(arguments)
    gc.freeze()  # and once more as Python exits
    sys.exit(status)
