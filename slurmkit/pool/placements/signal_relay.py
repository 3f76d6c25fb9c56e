"""Passing Slurm's warning signals on to tasks. At most sites Slurm signals only a step's first process, the agent."""

from __future__ import annotations

import math
import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from slurmkit.errors import SlurmCommandError
from slurmkit.pool.signals import WARNING_SIGNALS, forward
from slurmkit.pool.wire.channel import start_thread
from slurmkit.slurm import side, srun
from slurmkit.slurm.commands import installed_release

ECHO_SECONDS = 0.5  # `scancel --full` reaches a worker job by both of its ways


class SignalRelay:
    """Make it in the main thread, and early: from then on these signals do not end this process."""

    def __init__(self, numbers: Iterable[int] = WARNING_SIGNALS) -> None:
        self._worker_pids: Callable[[], list[int]] = list
        self._last: dict[int, float] = {}
        for number in numbers:
            signal.signal(number, self._on_signal)

    def forward_to(self, worker_pids: Callable[[], list[int]]) -> None:
        self._worker_pids = worker_pids

    def _on_signal(self, number: int, _frame: object = None) -> None:
        if time.monotonic() - self._last.get(number, -math.inf) > ECHO_SECONDS:
            self._last[number] = time.monotonic()
            start_thread("signal", lambda: forward(number, self._worker_pids()), lambda error: None)

    def listen_in_a_step(self, job_id: int, environ: Mapping[str, str]) -> None:
        """For a batch script, which `scancel --signal` passes over. The step ends with the job."""
        traps = "".join(f"trap 'echo {number:d}; woken=1' {number.name[3:]}; " for number in WARNING_SIGNALS)
        # A signal cuts `read` short. A `sleep` could outlive the job, where Slurm loses track of orphans.
        script = f'{traps}while woken=; read -r _ || [ "$woken" ]; do :; done'
        with suppress(SlurmCommandError):
            if installed_release().overlap_shares_only_cpus:
                return  # the step would keep the tasks' own sruns waiting
            argv, kept = side.as_step(["sh", "-c", script], environ)
            options = [*srun.job_options(job_id), *srun.OWN_PROGRAM, "--job-name=slurmkit-signals", "--quiet"]
            step = srun.start([argv[0], *options, *argv[1:]], kept, stdin=subprocess.PIPE, output=subprocess.PIPE)

            def listen() -> None:
                for line in step.stdout or ():
                    if line.strip().isdigit() and int(line) in WARNING_SIGNALS:
                        self._on_signal(int(line))

            start_thread("signal-step", listen, lambda error: None)
