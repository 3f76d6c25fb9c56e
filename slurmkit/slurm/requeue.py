"""Putting the job that this process is in back in the queue."""

from __future__ import annotations

import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn, TypeVar

from slurmkit.context import here
from slurmkit.errors import UNFINISHED, RequeueError, SlurmCommandError, SlurmTimeoutError
from slurmkit.host import Host
from slurmkit.host.signal_masks import handles, has_an_exit_trap, times_slept
from slurmkit.model.job import RUNNING, Job
from slurmkit.slurm import sbatch
from slurmkit.slurm.job_output import JobOutput
from slurmkit.slurm.own_job import OwnJob

RETRY_SECONDS = (1, 2, 4, 8)
KILL_SECONDS = 300.0  # well over the KillWait of any site
SIGTERM_SECONDS = 30.0  # in which a busy Slurm follows a requeue with the signal
SIGNALLING_SECONDS = 3.0  # in which Slurm reaches all of a job's nodes
RELAY_SECONDS = 0.5  # in which srun or tee passes on what was printed last
NO_JOB = "this process is in no Slurm job; submit it with sbatch"
NOT_BATCH = "Slurm requeues only batch jobs, and salloc or srun made this one; submit it with sbatch"

T = TypeVar("T")

logger = logging.getLogger("slurmkit")


def patiently(request: Callable[[], T]) -> T:
    """Make a request, and repeat it a few times if the controller does not answer."""
    for pause in RETRY_SECONDS:
        try:
            return request()
        except SlurmCommandError as error:
            if not (isinstance(error, SlurmTimeoutError) or sbatch.is_unanswered(error.stderr)):
                raise
        time.sleep(pause)
    return request()


def forbidden(job: Job) -> RequeueError:
    return RequeueError(
        f"job {job.display_id} may not be requeued, as it has --no-requeue or the site has JobRequeue=0 or a rule "
        "against it; submit it with sbatch --requeue"
    )


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError, RuntimeError):  # the last, inside a signal's handler
            stream.flush()


def _set_action(number: int, action: signal.Handlers) -> None:
    """Python's own call for that works only in the main thread."""
    import ctypes

    ctypes.CDLL(None).signal(int(number), ctypes.c_void_p(action))


@contextmanager
def _ignoring_sigterm() -> Iterator[None]:
    """Ignore it, unless the program has a handler."""
    if is_default := signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        _set_action(signal.SIGTERM, signal.SIG_IGN)
    try:
        yield
    finally:
        if is_default:
            _set_action(signal.SIGTERM, signal.SIG_DFL)


def _waits_only_for_us(parent: int) -> bool:
    host, pid = Host(), str(os.getpid())
    is_alone = host.numbered(f"/proc/{parent}/task") == [str(parent)]
    children = host.read(f"/proc/{parent}/task/{parent}/children").split()
    return is_alone and children == [pid] and host.read(f"/proc/{parent}/wchan") == "do_wait"


def _while_alive(parent: int, seconds: float) -> Iterator[None]:
    """Yield ten times a second, until the parent has ended or the time is up."""
    limit = time.monotonic() + seconds
    while os.getppid() == parent and time.monotonic() < limit:
        yield
        time.sleep(0.1)


def _hold_back(parent: int) -> None:
    """Keep a script that has had its SIGTERM from going on. SIGKILL may reach us first, so its shell is stopped."""
    for _ in _while_alive(parent, KILL_SECONDS):
        if _waits_only_for_us(parent):
            with suppress(OSError):
                os.kill(parent, signal.SIGSTOP)


def _interrupt(parent: int) -> None:
    """A trap waits for us to end. If SIGINT ends us both, bash runs its traps and no further line."""
    _set_action(signal.SIGINT, signal.SIG_DFL)
    os.kill(parent, signal.SIGINT)
    time.sleep(0.1)
    os.kill(os.getpid(), signal.SIGINT)


def _outlive(parent: int, status: str, has_had_sigterm: bool) -> None:
    """Wait for the script to end. Slurm signals one process after another, and it would go on to its next line.

    `status` is the text of the parent's /proc/PID/status from before the request.
    """
    host = Host()
    is_a_task = host.read(f"/proc/{parent}/comm").startswith("slurmstepd")
    is_in_the_foreground = signal.getsignal(signal.SIGQUIT) != signal.SIG_IGN
    may_interrupt = is_in_the_foreground and has_an_exit_trap(status) and not (is_a_task or has_had_sigterm)
    # Slurm's SIGTERM wakes the shell. It may come late, and SIGKILL may follow it soon.
    for _ in _while_alive(parent, SIGTERM_SECONDS if may_interrupt else 0):
        if times_slept(host.read(f"/proc/{parent}/status")) != times_slept(status):
            break
    for _ in _while_alive(parent, SIGNALLING_SECONDS if is_a_task or handles(status, signal.SIGTERM) else KILL_SECONDS):
        if may_interrupt and _waits_only_for_us(parent):
            _interrupt(parent)
    if has_had_sigterm and not is_a_task:
        _hold_back(parent)
    elif os.getppid() == parent and not is_a_task:  # holding the shell back would lose what its trap saves
        logger.warning(
            f"the job is requeued. Its script handles SIGTERM, so it now gets status {UNFINISHED}, and goes on unless "
            "its trap ends with exit"
        )


def requeue_and_wait(own: OwnJob, output: JobOutput | None = None) -> NoReturn:
    """Keep the job's output, requeue the job, and end this process once Slurm has ended the script."""
    flush_output()
    if not all(os.path.isfile(f"/proc/self/fd/{descriptor}") for descriptor in (1, 2)):
        time.sleep(RELAY_SECONDS)
    job = patiently(own.parts)[0]
    if not job.is_batch:
        raise RequeueError(f"job {job.display_id} cannot be requeued: {NOT_BATCH}")
    terms = patiently(lambda: own.controller.requeue_terms(job))
    if not terms.is_allowed:
        raise forbidden(job)
    # Slurm would also requeue a job that scancel is ending, which could then never be stopped.
    if not (is_wanted := job.state in RUNNING or job.reason == "TimeLimit" or terms.is_preempted):
        logger.warning(f"job {job.display_id} has been cancelled or requeued already, so it is left to end")
    if not output:
        output = JobOutput(job)
        output.put_back(here().node())
    output.copy()
    parent = os.getppid()
    status = Host().read(f"/proc/{parent}/status")
    with _ignoring_sigterm():
        if is_wanted:
            patiently(lambda: own.controller.requeue(job))
            output.copy()
        _outlive(parent, status, has_had_sigterm=job.state not in RUNNING)
        os._exit(UNFINISHED)


def requeue() -> NoReturn:
    """Put this job, or this task of an array, back in the queue. Its script then runs again from the start.

    It does not return, and no exit handler runs, so close your files first. Raises SlurmkitError if the job
    cannot be requeued.
    """
    if not (own := OwnJob.of(here())):
        raise RequeueError(f"there is nothing to requeue, as {NO_JOB}")
    requeue_and_wait(own)
