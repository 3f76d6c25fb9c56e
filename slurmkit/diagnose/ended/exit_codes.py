"""Exit statuses, signals and final states, in words."""

from __future__ import annotations

from slurmkit.model.job import ExitCode
from slurmkit.model.next_steps import Next, NextStep
from slurmkit.notation.signal_names import signal_name

# Two of Slurm's own error numbers, which its commands show as signals.
OUT_OF_MEMORY = ExitCode(signal=125)
OUTPUT_NOT_OPENED = ExitCode(signal=53)
KILLED_IN_SHELL = 128  # a shell adds the signal's number to this

# What each means, and what to do.
STATUSES = {
    126: ("a command was found but could not be run", Next.MAKE_EXECUTABLE),
    127: ("a command was not found", Next.CHECK_SPELLING),
}
_SIGNALS: dict[str | None, tuple[str, NextStep | None]] = {
    "SIGSEGV": ("a segmentation fault", Next.CHECK_STACK()),
    "SIGBUS": ("a bus error", Next.CHECK_MAPPED_FILES()),
    "SIGABRT": ("the program aborted itself", None),
    "SIGFPE": ("an arithmetic error", None),
    "SIGILL": ("an illegal instruction", Next.BUILD_FOR_NODES()),
    "SIGINT": ("", Next.SUSPECT_WARNING()),
    "SIGKILL": ("", Next.SUSPECT_MEMORY()),
    "SIGUSR1": ("", Next.HANDLE_SIGNAL(signal="USR1")),
    "SIGUSR2": ("", Next.HANDLE_SIGNAL(signal="USR2")),
    "SIGXCPU": ("a limit on CPU time", Next.LIFT_ULIMIT(flag="t")),
    "SIGXFSZ": ("a limit on file size", Next.LIFT_ULIMIT(flag="f")),
}
_STATES = {
    "COMPLETED": "completed",
    "CANCELLED": "was cancelled",
    "TIMEOUT": "ran out of time",
    "DEADLINE": "missed its deadline",
    "OUT_OF_MEMORY": "ran out of memory",
    "NODE_FAIL": "lost a node",
    "BOOT_FAIL": "had a node that did not boot",
    "PREEMPTED": "was preempted",
}


def describe_signal(number: int) -> str:
    name = signal_name(number)
    meaning = _SIGNALS.get(name, ("", None))[0]
    return f"signal {number}" + (f" ({name}{', ' if meaning else ''}{meaning})" if name else "")


def is_a_kill(code: ExitCode) -> bool:
    """Whether Slurm or the kernel may have stopped it. Accounting drops 128 from a shell's status."""
    return code == OUT_OF_MEMORY or signal_name(code.signal or code.status % KILLED_IN_SHELL) in ("SIGKILL", "SIGTERM")


def step_for_signal(number: int, *, killed_the_script: bool = False) -> NextStep | None:
    name = signal_name(number)
    if killed_the_script and name in ("SIGUSR1", "SIGUSR2"):
        return Next.TRAP_SIGNAL(signal=name.removeprefix("SIG"))
    if killed_the_script and name == "SIGTERM":  # a launcher sends that to its other ranks, too
        return Next.SUSPECT_WARNING()
    return _SIGNALS.get(name, ("", None))[1]


def describe_exit(code: ExitCode) -> str:
    if code == OUT_OF_MEMORY:
        return _STATES["OUT_OF_MEMORY"]
    if code == OUTPUT_NOT_OPENED:
        return "could not open its output"
    return f"was killed by {describe_signal(code.signal)}" if code.signal else f"exited with status {code.status}"


def describe_end(state: str, code: ExitCode) -> str:
    """Say how a job or step ended, in words that follow its name."""
    return _STATES.get(state) or (describe_exit(code) if any(code) else f"is {state}")
