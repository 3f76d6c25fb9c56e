"""In a job, a warning signal that reaches either the driver or the job's steps is passed on to the other side."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import select
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from slurmkit.context import BATCH, INTERACTIVE, NONE, SALLOC, STEP, here, job_id_in
from slurmkit.context.ranks import local_ranks, worker_share
from slurmkit.host.signal_masks import handles
from slurmkit.notation.directives import as_command_line
from slurmkit.notation.releases import RELEASES
from slurmkit.pool.placements.placement import logger
from slurmkit.pool.placements.sbatch_options import requested_warning
from slurmkit.pool.placements.signal_relay import ECHO_SECONDS, Echoes, SignalStep
from slurmkit.pool.signals import WARNING_SIGNALS
from slurmkit.pool.wire.channel import start_thread

_calls: deque[Callable[[], None]] = deque()
STEP_DELAY_SECONDS = 1.0  # so that a loop of brief pools does not ask the controller for a step each
GATHER_SECONDS = 0.5  # Slurm signals a job's steps one after another
WATCH_SECONDS = 0.1

# Takes the signal, and whether Slurm has sent it to the job's steps.
WarnTasks = Callable[[int, bool], None]


def _call_next(_argument: object) -> int:
    with suppress(Exception):  # it would be raised in whatever the main thread is doing
        _calls.popleft()()
    return 0


_CALL_NEXT = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(_call_next)


def _wake_from_lock(thread_id: int) -> None:
    """A wait for a lock, as in `join`, makes the pending calls if a signal interrupts it. Other waits do not."""
    frame = sys._current_frames().get(thread_id)
    if not frame or frame.f_globals is not vars(threading) or not hasattr(signal, "SIGRTMAX"):
        return
    libc, number = ctypes.CDLL(None), int(signal.SIGRTMAX)
    if signal.getsignal(number) == signal.SIG_DFL:
        libc.signal(number, libc.getpid)  # a handler that does nothing
        libc.siginterrupt(number, 1)
        signal.pthread_kill(thread_id, number)


def call_in_main_thread(function: Callable[[], None]) -> None:
    """Have the main thread call a function.

    From another thread this returns at once, and the call is made when the main thread next runs Python code.
    """
    main = threading.main_thread()
    if threading.current_thread() is main:
        function()
    elif main.ident and hasattr(ctypes, "pythonapi"):
        _calls.append(function)
        ctypes.pythonapi.Py_AddPendingCall(_CALL_NEXT, None)
        _wake_from_lock(main.ident)


def _set_wakeup_fd(descriptor: int) -> int | None:
    """Call `signal.set_wakeup_fd` from any thread. Before Python 3.13, any but the main one gets None."""
    with suppress(AttributeError):
        return int(ctypes.pythonapi.PySignal_SetWakeupFd(descriptor))
    with suppress(ValueError):
        return signal.set_wakeup_fd(descriptor)
    return None


class WakeupPipe:
    """Python writes here the number of each signal that has a handler, whoever set that handler and whenever."""

    def __init__(self) -> None:
        self.is_installed = False
        self._ours = self._pythons = -1
        # Python has one such descriptor, and asyncio wants it too. Its owner may close it, so we write to a copy.
        self._displaced = self._copy = -1

    def install(self) -> None:
        """Call this again and again, since an event loop may have taken the place."""
        if self._ours < 0:
            self._ours, self._pythons = os.pipe()
            for descriptor in (self._ours, self._pythons):
                os.set_blocking(descriptor, False)
        if (previous := _set_wakeup_fd(self._pythons)) is not None and previous != self._pythons:
            self.is_installed = True
            self.forget_displaced()
            with suppress(OSError):  # there was none
                self._displaced, self._copy = previous, os.dup(previous)

    def remove(self) -> None:
        """Give the place back. The pipe stays open, since a library may put back the descriptor that it found."""
        self.install()
        back = -1
        with suppress(OSError):
            back = self._displaced if os.path.sameopenfile(self._displaced, self._copy) else -1
        if _set_wakeup_fd(back) is not None:
            self.is_installed = False

    def forget_displaced(self) -> None:
        if self._copy >= 0:
            os.close(self._copy)
        self._displaced = self._copy = -1

    def wait(self, seconds: float) -> None:
        poll = select.poll()
        poll.register(self._ours, select.POLLIN)
        poll.poll(seconds * 1000)

    def read(self) -> bytes:
        """The signals that have come, of which the displaced owner is told too."""
        numbers = b""
        with suppress(OSError):
            numbers = os.read(self._ours, 4096)
            os.write(self._copy, numbers)
        return numbers


class Switchboard:
    """One for the whole process, so that its handler runs once however many pools it has."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self.last_warning = -math.inf
        self.pools: dict[WarnTasks, None] = {}
        self._is_in_step = self._is_watching = False
        self._pipe, self._echoes, self._lock = WakeupPipe(), Echoes(), threading.RLock()
        self._heard_in_steps: dict[int, float] = {}

    def add(self, warn_tasks: WarnTasks, is_in_step: bool) -> None:
        with self._lock:
            self.pools[warn_tasks], self._is_in_step = None, is_in_step
            self._pipe.install()
            if not self._is_watching:
                start_thread("signal-watch", self._watch, lambda error: None)
                self._is_watching = True
        call_in_main_thread(self._set_up)

    def _set_up(self) -> None:
        with self._lock:
            if self.pools:
                self._pipe.install()
                _survive_warnings()

    def discard(self, warn_tasks: WarnTasks) -> None:
        with self._lock:
            del self.pools[warn_tasks]
            if not self.pools:
                self._pipe.remove()
                self._pipe.read()  # or a later pool would take these for new

    def leave_to_parent(self) -> None:
        """Stop handling signals in a fork, since those are not the driver's."""
        if self._pipe.is_installed:
            self._pipe.remove()
        self._reset()

    def _watch(self) -> None:
        while True:
            self._pipe.wait(WATCH_SECONDS)
            with self._lock:
                if not self.pools and not self._pipe.is_installed:
                    self._pipe.forget_displaced()
                    self._is_watching = False
                    return
                self._pipe.install()
                numbers = self._pipe.read()
            for number in numbers:
                if number in WARNING_SIGNALS and self._echoes.is_new(number):
                    start_thread("signal", functools.partial(self._on_own_signal, number), lambda error: None)

    def _on_own_signal(self, number: int) -> None:
        self.last_warning = time.monotonic()
        if self._is_in_step:
            time.sleep(GATHER_SECONDS)
        self._warn_tasks(number, time.monotonic() - self._heard_in_steps.get(number, -math.inf) < ECHO_SECONDS)

    def on_signal_in_step(self, number: int) -> None:
        self._heard_in_steps[number] = self.last_warning = time.monotonic()
        if not self._is_in_step and self._echoes.is_new(number):  # in a step, Slurm signals the driver itself
            _warn_driver(number)
            self._warn_tasks(number, True)

    def _warn_tasks(self, number: int, steps_have_it: bool) -> None:
        for warn_tasks in list(self.pools):
            warn_tasks(number, steps_have_it)


_switchboard = Switchboard()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_switchboard.leave_to_parent)


def seconds_since_warning() -> float:
    return time.monotonic() - _switchboard.last_warning


def _survive(number: int, _frame: object) -> None:
    """The handler of a driver that has none. Once its pools have closed, the signal acts as it did before them."""
    if not _switchboard.pools and signal.getsignal(number) is _survive:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def _is_handled(pid: int | str, number: int) -> bool:
    """Tell whether a process handles a signal.

    By the kernel's account, which includes a handler that C code has set. True if that cannot be read.
    """
    with suppress(OSError), open(f"/proc/{pid}/status", errors="replace") as status:
        return handles(status.read(), number)
    return True


def _survive_warnings() -> None:
    """Keep warning signals from ending the driver. HUP is left alone, as it also says that the terminal has gone."""
    for number in WARNING_SIGNALS:
        if number != signal.SIGHUP and signal.getsignal(number) == signal.SIG_DFL and not _is_handled("self", number):
            signal.signal(number, _survive)
            signal.siginterrupt(number, False)


def _warn_driver(number: int) -> None:
    # To the main thread, as /proc tells of that one's blocked signals.
    if signal.getsignal(number) is not _survive and _is_handled("self", number):
        signal.pthread_kill(threading.main_thread().ident or 0, number)


@functools.cache  # once, however many pools the program makes
def _tell_of_doomed_script() -> None:
    """Warn of a batch script that its own --signal will end.

    Nothing here can save a batch script that Slurm signals. An option on sbatch's command line is not in sight.
    """
    place = here()
    if place.context != BATCH or (pid := place.job.number("SLURM_TASK_PID")) in (None, os.getpid()):
        return
    scripts = [word for word in place.host.read(f"/proc/{pid}/cmdline").split("\0") if word.endswith("/slurm_script")]
    directives = as_command_line(place.host.read(scripts[0]), RELEASES[-1]) if scripts else []
    variable = place.own.text("SBATCH_SIGNAL")  # which wins over a directive
    warning = requested_warning([] if variable else directives, os.environ)
    if not warning or "B" not in warning.flags or warning.number == signal.SIGURG:
        return
    if not _is_handled(pid or 0, warning.number):
        logger.warning(
            f"--signal={warning.flags}:{warning.text} will go to the batch script's shell alone, which has no trap "
            "for it, so it will end the job and warn nobody. Drop the B:, or start this program with exec"
        )


class DriverSignals:
    """One pool's part in this, until it is closed. Outside a job it does nothing.

    `warn_tasks` is called from any thread. A pool that has no step of its own to report warnings `needs_a_step`.
    """

    def __init__(self, warn_tasks: WarnTasks, needs_a_step: bool) -> None:
        self._warn_tasks, place = warn_tasks, here()
        self._step: tuple[threading.Timer, SignalStep] | None = None
        # What warns a task also warns every process below it, which includes the workers of its own pool.
        self._is_on = bool(WARNING_SIGNALS) and place.context != NONE and not worker_share(place)
        if not self._is_on:
            return
        _switchboard.add(warn_tasks, place.context == STEP)
        _tell_of_doomed_script()
        is_passed_over = place.context in (BATCH, INTERACTIVE, SALLOC) and local_ranks(place).count == 1
        if needs_a_step and is_passed_over and (job_id := job_id_in(place.job)):
            step = SignalStep(job_id, dict(place.job.environ), self.on_signal_in_step)
            timer = threading.Timer(STEP_DELAY_SECONDS, step.start, [place.context == BATCH])
            self._step, timer.daemon = (timer, step), True
            timer.start()

    def on_signal_in_step(self, number: int) -> None:
        if self._is_on:
            _switchboard.on_signal_in_step(number)

    def close(self) -> None:
        if self._step:
            timer, step = self._step
            timer.cancel()
            timer.join()
            step.close()
        if self._is_on:
            _switchboard.discard(self._warn_tasks)
