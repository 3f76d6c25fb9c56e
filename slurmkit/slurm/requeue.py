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
from slurmkit.model.job import RUNNING, Job
from slurmkit.slurm import sbatch
from slurmkit.slurm.job_output import JobOutput
from slurmkit.slurm.own_job import OwnJob

RETRY_SECONDS = (1, 2, 4, 8)
KILL_SECONDS = 300.0  # well over the KillWait of any site
SIGNALLING_SECONDS = 5.0  # in which Slurm reaches all of a job's nodes
SETTLING_SECONDS = 1.0  # longer than from Slurm's SIGCONT to its SIGTERM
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


@contextmanager
def _ignoring_sigterm() -> Iterator[None]:
    """Ignore it, unless the program has a handler. Python's own call for that works only in the main thread."""
    import ctypes

    set_action = ctypes.CDLL(None).signal
    if is_default := signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        set_action(int(signal.SIGTERM), ctypes.c_void_p(signal.SIG_IGN))
    try:
        yield
    finally:
        if is_default:
            set_action(int(signal.SIGTERM), ctypes.c_void_p(signal.SIG_DFL))


def _waits_only_for_us(parent: int) -> bool:
    host, pid = Host(), str(os.getpid())
    is_alone = host.numbered(f"/proc/{parent}/task") == [str(parent)]
    children = host.read(f"/proc/{parent}/task/{parent}/children").split()
    return is_alone and children == [pid] and host.read(f"/proc/{parent}/wchan") == "do_wait"


def _outlive(parent: int) -> None:
    """Wait for the script to end. Slurm signals one process after another, and it would go on to its next line.

    A shell that traps SIGTERM lasts until SIGKILL, which may reach us first. It is stopped once it can do nothing else.
    """
    is_a_task = Host().read(f"/proc/{parent}/comm").startswith("slurmstepd")
    limit = time.monotonic() + (SIGNALLING_SECONDS if is_a_task else KILL_SECONDS)
    busy_until = time.monotonic()
    while os.getppid() == parent and (now := time.monotonic()) < limit:
        if not _waits_only_for_us(parent):
            busy_until = now
        elif now - busy_until > SETTLING_SECONDS:
            with suppress(OSError):
                os.kill(parent, signal.SIGSTOP)
        time.sleep(0.1)
    if os.getppid() == parent:
        with suppress(OSError):
            os.kill(parent, signal.SIGCONT)


def requeue_and_wait(own: OwnJob, output: JobOutput | None = None) -> NoReturn:
    """Keep the job's output, requeue the job, and end this process once Slurm has ended the script."""
    job = patiently(own.parts)[0]
    if not job.is_batch:
        raise RequeueError(f"job {job.display_id} cannot be requeued: {NOT_BATCH}")
    terms = patiently(lambda: own.controller.requeue_terms(job))
    if not terms.is_allowed:
        raise forbidden(job)
    # Slurm would also requeue a job that scancel is ending, which could then never be stopped.
    if is_wanted := job.state in RUNNING or job.reason == "TimeLimit" or terms.is_preempted:
        flush_output()
    else:
        logger.warning(f"job {job.display_id} has been cancelled or requeued already, so it is left to end")
    if not output:
        output = JobOutput(job)
        output.put_back(here().node())
    output.copy()
    parent = os.getppid()
    with _ignoring_sigterm():
        if is_wanted:
            patiently(lambda: own.controller.requeue(job))
        _outlive(parent)
        os._exit(UNFINISHED)


def requeue() -> NoReturn:
    """Put this job, or this task of an array, back in the queue. Its script then runs again from the start.

    It does not return, and no exit handler runs, so close your files first. Raises SlurmkitError if the job
    cannot be requeued.
    """
    if not (own := OwnJob.of(here())):
        raise RequeueError(f"there is nothing to requeue, as {NO_JOB}")
    requeue_and_wait(own)
