"""The body of `slurmkit exec`. It delays the start of every task, so it imports little unless it fails."""

import os
import sys

from slurmkit.context import WORKER_VARIABLE, Place, here, het_suffixes
from slurmkit.context.thread_variables import ON_REQUEST, runtimes_in
from slurmkit.errors import BadValueError, SlurmkitError
from slurmkit.host import Host
from slurmkit.host.become import become
from slurmkit.notation import whole_number
from slurmkit.sizing.cpus import cpus
from slurmkit.sizing.task_variables import python_path, task_variables

NOT_FOUND, NOT_EXECUTABLE = 127, 126  # as in a shell
DID_NOT_MEET, UNUSABLE = 1, 2
CHECK_SECONDS, MOST_CHECK_SECONDS = 60, 86400
_FLAGS, _WITH_A_VALUE = ("--limit-threads", "--distributed", "--check"), ("--threads", "--runtime", "--check-timeout")


def _remark(text: str) -> None:
    from slurmkit.cli.output import remark

    remark(text)


def _is_for_several_tasks(place: Place) -> bool:
    """Whether the job asked for several tasks, or for room that it leaves to srun to divide."""
    job = place.job
    if WORKER_VARIABLE in place.own.environ:
        return False
    if tasks := job.number("SLURM_NTASKS"):
        return tasks > 1 or bool(het_suffixes(job))
    # A core of two threads is what a job gets unasked.
    has_spare_cpus = not job.number("SLURM_CPUS_PER_TASK") and (job.number("SLURM_CPUS_ON_NODE") or 1) > 2
    has_several_gpus = "," in job.text("SLURM_JOB_GPUS")
    return has_spare_cpus or has_several_gpus or bool(het_suffixes(job)) or (job.number("SLURM_JOB_NUM_NODES") or 1) > 1


def rank_variables(check_seconds: "float | None" = None, *, tries_port: bool = False) -> dict[str, "str | None"]:
    """Return the variables of `--distributed`. Raises if the ranks could not meet by them."""
    from slurmkit.context.master import try_port
    from slurmkit.sizing.ranks import Launch

    launch = Launch(here(), keeps_port=not tries_port, sets_devices=True)
    for text in launch.remarks:
        _remark(text)
    if launch.errors:
        raise BadValueError("\n".join(launch.errors))
    ranks = launch.ranks
    if launch.is_torchruns():  # they have met, and torchrun holds the port
        return launch.variables()
    if check_seconds:
        from slurmkit.sizing.rank_check import check_ranks

        ranks.master_port = check_ranks(launch, check_seconds)
    elif tries_port and ranks.rank == 0 and not try_port(ranks.master_port):
        taken = f"another program has port {ranks.master_port} of {launch.layout.node}, where the ranks would meet"
        if "master_port" not in launch.given:
            raise BadValueError(f"{taken}. Add --check, with which they agree on a free one, or set MASTER_PORT")
        _remark(f"kept your MASTER_PORT, though {taken}")
    elif not (tries_port or launch.layout.launcher or "rank" in launch.given) and _is_for_several_tasks(launch.place):
        raise BadValueError(
            "this shell is a lone rank, and every task of a later srun would inherit its values. Start the tasks with "
            "`srun slurmkit exec --distributed -- PROGRAM`, or leave out srun there for one rank"
        )
    return launch.variables()


def run_sized(
    command: list[str],
    *,
    limits_threads: bool = False,
    threads: "int | None" = None,
    runtimes: tuple[str, ...] = (),
    is_distributed: bool = False,
    check_seconds: "float | None" = None,
) -> int:
    """Returns only if the command cannot be run."""
    # Not os.environ, to which Python adds LC_CTYPE in the C locale.
    environ = Host().environment("self") or dict(os.environ)
    environ |= task_variables(cpus(), environ, runtimes, threads)
    environ["PYTHONPATH"] = python_path(environ)
    if limits_threads:
        from slurmkit.sizing.threads import thread_variables

        environ |= thread_variables(threads, environ)
    try:
        changes = rank_variables(check_seconds, tries_port=True) if is_distributed else {}
    except SlurmkitError as error:
        _remark(str(error))
        return UNUSABLE if isinstance(error, BadValueError) else DID_NOT_MEET
    try:
        # execve refuses a variable with no name.
        become(command, {name: value for name, value in (environ | changes).items() if name and value is not None})
    except BadValueError as error:
        _remark(str(error))
        return NOT_FOUND if isinstance(error.__cause__, FileNotFoundError) else NOT_EXECUTABLE


def _split_options(words: list[str]) -> tuple[dict[str, list[str]], list[str]]:
    """Return the values of each option, and the command. There is none if an option is not one of ours."""
    options, rest = dict[str, list[str]](), list(words)
    while rest and rest[0].startswith("-"):
        name, has_value, value = (word := rest.pop(0)).partition("=")
        if word == "--":
            break
        if word not in _FLAGS and not (name in _WITH_A_VALUE and (has_value or rest)):
            return {}, []
        options.setdefault(name, []).append(value if has_value or word in _FLAGS else rest.pop(0))
    return options, rest


def run_usual_form(words: list[str]) -> None:
    """Returns if the words are wrong or ask for help. That needs click, which is slow to import and may be missing."""
    options, command = _split_options(words)
    last = {name: whole_number(values[-1]) or 0 for name, values in options.items()}
    threads, seconds = last.get("--threads"), last.get("--check-timeout", CHECK_SECONDS if "--check" in last else None)
    runtimes, is_distributed = runtimes_in(options.get("--runtime", ())), "--distributed" in options
    can_check = seconds is None or (is_distributed and 0 < seconds <= MOST_CHECK_SECONDS)
    if command and threads != 0 and can_check and set(runtimes) <= set(ON_REQUEST):
        status = run_sized(
            command,
            limits_threads="--limit-threads" in options or bool(threads),
            threads=threads,
            runtimes=runtimes,
            is_distributed=is_distributed,
            check_seconds=seconds,
        )
        sys.exit(status)
