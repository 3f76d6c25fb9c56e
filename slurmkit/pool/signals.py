"""The signals with which Slurm warns a job, as for `--signal=USR1@30`. They are for tasks, and must end nothing."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from slurmkit.host.signal_masks import handles, has_an_exit_trap

# TERM and INT are not here: they mean that the job is to end.
WARNING_SIGNALS = [
    getattr(signal, name) for name in ("SIGUSR1", "SIGUSR2", "SIGHUP", "SIGURG") if hasattr(signal, name)
]
_SHELLS = ("sh", "bash", "dash", "ksh", "zsh")
_kept_handlers: dict[int, Any] = {}
# `signal.getsignal` looks for an enum's member, which takes longer than a short task does.
_getsignal = sys.modules.get("_signal", signal).getsignal


def keep_handlers() -> None:
    """Make the handlers that this worker has now outlast any task."""
    _kept_handlers.update({number: _getsignal(number) for number in WARNING_SIGNALS})


def restore_handlers() -> None:
    """The handler of a task that has ended must not run inside another."""
    for number, handler in _kept_handlers.items():
        if handler is not None and _getsignal(number) != handler:
            signal.signal(number, handler)
            signal.siginterrupt(number, False)


def survive_warning_signals(ignore: bool) -> None:
    """Keep warning signals from ending this process.

    Programs that this process starts inherit `ignore`. It protects them too, but a shell cannot undo it.
    """
    for number in WARNING_SIGNALS:
        if ignore:
            signal.signal(number, signal.SIG_IGN)
        elif signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
            signal.siginterrupt(number, False)


@contextmanager
def trappable() -> Iterator[str]:
    """A shell that starts meanwhile can trap these signals. Yields the command that ignores them again."""
    ignored = [number for number in WARNING_SIGNALS if signal.getsignal(number) == signal.SIG_IGN]
    for number in ignored:
        signal.signal(number, lambda *_: None)
    try:
        yield ignoring_in_shell(ignored) if ignored else ""
    finally:
        for number in ignored:
            signal.signal(number, signal.SIG_IGN)


def ignoring_in_shell(numbers: Iterable[signal.Signals]) -> str:
    return f"trap '' {' '.join(number.name[3:] for number in numbers)}; "


def _has_a_users_handler(command: list[str], status: str) -> bool:
    """Tell whether a program's handler is likely to be the user's, who knows what the pool's own warning means.

    srun and mpirun would pass it to programs that it kills, and GROMACS would stop early and exit with 0.
    """
    name = os.path.basename(command[0]) if command else ""
    if name in _SHELLS:
        return not has_an_exit_trap(status) or any("_slurmkit_" in word for word in command)
    return name.startswith(("python", "perl"))


def forward(number: int, worker_pids: Iterable[int], is_unasked: bool = False) -> None:
    """Send the signal to each worker, and each program below one, that has a handler for it.

    One that nobody asked Slurm for goes only to the programs that are scripts.
    """
    import psutil

    processes, workers = [], set(worker_pids)
    for pid in workers:
        with suppress(psutil.Error):
            worker = psutil.Process(pid)
            processes += [worker, *worker.children(recursive=True)]
    for process in processes:
        with suppress(OSError, psutil.Error), open(f"/proc/{process.pid}/status", errors="replace") as file:
            if handles(status := file.read(), number) and (
                not is_unasked or process.pid in workers or _has_a_users_handler(process.cmdline(), status)
            ):
                process.send_signal(number)
