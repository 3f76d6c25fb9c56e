"""Exit statuses, signals and final states, in words."""

from __future__ import annotations

from slurmkit.model.job import ExitCode
from slurmkit.notation.signal_names import signal_name

# Two of Slurm's own error numbers, which its commands show as signals.
OUT_OF_MEMORY = ExitCode(signal=125)
OUTPUT_NOT_OPENED = ExitCode(signal=53)
KILLED_IN_SHELL = 128  # a shell adds the signal's number to this

# What each means, and what to do.
STATUSES = {
    126: (
        "a command was found but could not be run",
        "Make it executable with `chmod +x`, and check its #! line and that it is built for these nodes.",
    ),
    127: (
        "a command was not found",
        "Check its spelling, and that the script loads the module or environment that has it.",
    ),
}
SIGNALS = {
    "SIGSEGV": ("a segmentation fault", "That is a bug in the program, or a stack that is too small (`ulimit -s`)."),
    "SIGBUS": ("a bus error", "Check for a full disk or /dev/shm, and for a file that changed while it was mapped."),
    "SIGABRT": ("the program aborted itself", ""),
    "SIGFPE": ("an arithmetic error", ""),
    "SIGILL": ("an illegal instruction", "Build the program for these nodes' CPUs, or pick others with --constraint."),
    "SIGKILL": ("", "The kernel sends SIGKILL when memory runs out, but so can a person or a script."),
    "SIGUSR1": ("", "If --signal sent it, catch it with `trap`: by default it ends the script."),
    "SIGUSR2": ("", "If --signal sent it, catch it with `trap`: by default it ends the script."),
    "SIGXCPU": ("a limit on CPU time", "Check `ulimit -t` where you submit, since sbatch passes it on."),
    "SIGXFSZ": ("a limit on file size", "Check `ulimit -f` where you submit, since sbatch passes it on."),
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
    meaning = SIGNALS.get(name or "", ("", ""))[0]
    return f"signal {number}" + (f" ({name}{', ' if meaning else ''}{meaning})" if name else "")


def describe_exit(code: ExitCode) -> str:
    if code == OUT_OF_MEMORY:
        return _STATES["OUT_OF_MEMORY"]
    if code == OUTPUT_NOT_OPENED:
        return "could not open its output"
    return f"was killed by {describe_signal(code.signal)}" if code.signal else f"exited with status {code.status}"


def describe_end(state: str, code: ExitCode) -> str:
    """Say how a job or step ended, in words that follow its name."""
    return _STATES.get(state) or (describe_exit(code) if any(code) else f"is {state}")
