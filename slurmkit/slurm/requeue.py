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
from slurmkit.host.signal_masks import handles, has_an_exit_trap
from slurmkit.model.job import RUNNING, Job
from slurmkit.slurm import sbatch
from slurmkit.slurm.job_output import JobOutput
from slurmkit.slurm.own_job import OwnJob

RETRY_SECONDS = (1, 2, 4, 8)
KILL_SECONDS = 300.0  # well over the KillWait of any site
SIGNALLING_SECONDS = 3.0  # in which Slurm reaches all of a job's nodes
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


def _hold_back(parent: int) -> None:
    """Keep a script that has had its SIGTERM from going on. SIGKILL may reach us first, so its shell is stopped."""
    limit = time.monotonic() + KILL_SECONDS
    while os.getppid() == parent and time.monotonic() < limit:
        time.sleep(0.1)
        if _waits_only_for_us(parent):
            with suppress(OSError):
                os.kill(parent, signal.SIGSTOP)


def _outlive(parent: int, has_had_sigterm: bool) -> None:
    """Wait for the script to end. Slurm signals one process after another, and it would go on to its next line."""
    host = Host()
    name, status = host.read(f"/proc/{parent}/comm"), host.read(f"/proc/{parent}/status")
    is_a_task, may_have_a_trap = name.startswith("slurmstepd"), handles(status, signal.SIGTERM)
    limit = time.monotonic() + (SIGNALLING_SECONDS if is_a_task or may_have_a_trap else KILL_SECONDS)
    while os.getppid() == parent and time.monotonic() < limit:
        time.sleep(0.1)
    if is_a_task or os.getppid() != parent:
        return
    is_in_the_foreground = signal.getsignal(signal.SIGQUIT) != signal.SIG_IGN and _waits_only_for_us(parent)
    if has_had_sigterm:
        _hold_back(parent)
    elif is_in_the_foreground and has_an_exit_trap(status):
        # A trap waits for us to end. If SIGINT ends us both, bash runs its traps and no further line.
        _set_action(signal.SIGINT, signal.SIG_DFL)
        os.kill(parent, signal.SIGINT)
        time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGINT)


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
        _outlive(parent, has_had_sigterm=job.state not in RUNNING)
        os._exit(UNFINISHED)


def requeue() -> NoReturn:
    """Put this job, or this task of an array, back in the queue. Its script then runs again from the start.

    It does not return, and no exit handler runs, so close your files first. Raises SlurmkitError if the job
    cannot be requeued.
    """
    if not (own := OwnJob.of(here())):
        raise RequeueError(f"there is nothing to requeue, as {NO_JOB}")
    requeue_and_wait(own)
