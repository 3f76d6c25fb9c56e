"""How a warning signal travels between a pool's processes.

Slurm sends one either to the batch script (`B:`, `--batch`, `--full`) or to the job's other steps, never to both.
At most sites it signals only a step's first process.
"""

from __future__ import annotations

import math
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from slurmkit.errors import SlurmCommandError
from slurmkit.pool.signals import WARNING_SIGNALS, forward
from slurmkit.pool.wire.channel import start_thread
from slurmkit.slurm import side, srun
from slurmkit.slurm.commands import installed_release

ECHO_SECONDS = 2.0  # in which one warning may arrive by several ways
STOP_SECONDS = 2.0
_MARK = "slurmkit-signal"  # with a signal's number, a line on a step's stdin or stdout


def write_signal(descriptor: int, number: int) -> None:
    with suppress(OSError):  # the step or the driver has ended
        os.write(descriptor, f"{_MARK} {number:d}\n".encode())


def read_signals(descriptor: int, on_signal: Callable[[int], None]) -> None:
    """Start a thread that calls `on_signal` for each signal that is written there, and at last closes `descriptor`."""

    def read() -> None:
        with open(descriptor, errors="replace") as lines:
            for line in lines:
                if (found := re.search(rf"{_MARK} (\d+)$", line)) and int(found[1]) in WARNING_SIGNALS:
                    on_signal(int(found[1]))

    start_thread("signal-reader", read, lambda error: None)


class Echoes:
    """Tells a new warning from one that has just come by another way."""

    def __init__(self) -> None:
        self._last: dict[int, float] = {}
        self._lock = threading.RLock()  # a signal's handler may interrupt another's

    def is_new(self, number: int) -> bool:
        with self._lock:
            if is_new := time.monotonic() - self._last.get(number, -math.inf) > ECHO_SECONDS:
                self._last[number] = time.monotonic()
            return is_new


class SignalRelay:
    """Passes this process's warnings on to workers. Make it in the main thread, and early: then none ends it."""

    def __init__(self, numbers: Iterable[int] = WARNING_SIGNALS) -> None:
        self._worker_pids: Callable[[], list[int]] = list
        self._echoes = Echoes()
        self._tells_driver = self._slurm_signals_workers = False
        for number in numbers:
            signal.signal(number, self._on_signal)

    def forward_to(self, worker_pids: Callable[[], list[int]]) -> None:
        self._worker_pids = worker_pids

    def link_to_driver(self, slurm_signals_workers: bool) -> None:
        """In a step: tell the driver of the step's warnings on stdout, and take the driver's from stdin."""
        self._tells_driver, self._slurm_signals_workers = True, slurm_signals_workers
        read_signals(os.dup(sys.stdin.fileno()), self.pass_on)

    def _on_signal(self, number: int, _frame: object) -> None:
        if self._tells_driver:
            write_signal(sys.stdout.fileno(), number)
        if not self._slurm_signals_workers:
            self.pass_on(number)

    def pass_on(self, number: int) -> None:
        if self._echoes.is_new(number):
            start_thread("signal", lambda: forward(number, self._worker_pids()), lambda error: None)


class SignalStep:
    """A step that only hears the warnings that pass a batch script over. It keeps no other step waiting."""

    def __init__(self, job_id: int, environ: Mapping[str, str], on_signal: Callable[[int], None]) -> None:
        self._job_id, self._environ, self._on_signal = job_id, environ, on_signal
        self._srun: subprocess.Popen[bytes] | None = None

    def start(self, is_in_batch_step: bool) -> None:
        """Start the step that hears warnings.

        If Slurm will not have it, the warnings for steps go unheard. Unless it is closed, it ends with the job.
        """
        traps = "".join(f"trap 'echo {_MARK} {each:d}; woken=1' {each.name[3:]}; " for each in WARNING_SIGNALS)
        # A signal cuts `read` short. A `sleep` could outlive the job, where Slurm loses track of orphans.
        script = f'{traps}while woken=; ! read -r _ && [ "$woken" ]; do :; done'
        options = [*srun.job_options(self._job_id), *srun.OWN_PROGRAM, "--job-name=slurmkit-signals", "--quiet"]
        with suppress(SlurmCommandError, OSError):
            if installed_release().overlap_shares_only_cpus:
                if not is_in_batch_step:
                    return
                # There only the kind of step that salloc makes for its shell takes no CPU. A job can have one.
                options.append("--interactive")
            argv, kept = side.as_step(["sh", "-c", script], self._environ)
            ours, theirs = os.pipe()
            read_signals(ours, self._on_signal)
            with open(theirs, "wb") as output:
                self._srun = srun.start([argv[0], *options, *argv[1:]], kept, stdin=subprocess.PIPE, output=output)

    def close(self) -> None:
        if step := self._srun:
            if step.stdin and step.poll() is None:  # the driver may not be ignoring SIGPIPE
                with suppress(OSError):
                    os.write(step.stdin.fileno(), b"\n")  # a fork of this process may hold the pipe open
            srun.stop([step], STOP_SECONDS)
