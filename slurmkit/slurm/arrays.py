"""Job arrays of workers: submitting them, asking how they are, and cancelling them."""

from __future__ import annotations

import os
import re
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from slurmkit.errors import BadValueError, SlurmCommandError, printable, quoted
from slurmkit.notation import whole_number
from slurmkit.notation.sizes import MIB
from slurmkit.slurm.commands import TIMEOUT_SECONDS, run

# Why sbatch refused: there is no room now, the controller did not say, or it never will accept this job.
LIMIT, UNANSWERED, WRONG = "limit", "unanswered", "wrong"
_LIMIT = re.compile(r"SubmitJob|MaxJobCount|sleeping and retrying|temporarily unavailable", re.I)
# Slurm's catch-all for accounting limits. It is a lasting refusal only if a line before it names a limit on one job.
_POLICY, _PER_JOB = "job submit limit", re.compile(r"PerJob|PerNode|(QOS|Assoc)(Min|Grp|Max)")
_UNANSWERED = re.compile(r"Unable to contact|timed out|Zero Bytes|did not answer in|backup.*standby", re.I)

_RESERVED = {
    "--array": "give max_workers instead",
    "--clusters": "workers must run on the driver's cluster",
    "--error": "what tasks print goes to the driver",
    "--output": "what tasks print goes to the driver",
    "--requeue": "the pool runs lost tasks again by itself, up to `retries` times",
    "--test-only": "no worker would start",
    "--wait": "the pool waits by itself",
    "--wrap": "the pool writes the script",
}
_SHORT = {
    "-a": "--array",
    "-c": "--cpus-per-task",
    "-e": "--error",
    "-M": "--clusters",
    "-o": "--output",
    "-W": "--wait",
}
_RESERVED_VARIABLES = ("SBATCH_ARRAY_INX", "SBATCH_CLUSTERS", "SBATCH_REQUEUE", "SBATCH_WAIT", "SLURM_CLUSTERS")

_ENDINGS = {
    "BOOT_FAIL": "could not boot its node",
    "CANCELLED": "was cancelled",
    "COMPLETED": "ended",
    "DEADLINE": "missed its deadline",
    "FAILED": "failed",
    "NODE_FAIL": "lost its node",
    "OUT_OF_MEMORY": "ran out of memory",
    "PREEMPTED": "was preempted",
    "TIMEOUT": "reached its time limit",
    "": "has left the queue",
}
_STUCK = re.compile(
    r"Partition(Time|Node)Limit|PartitionConfig|BadConstraints|DependencyNeverSatisfied|Invalid(Account|QOS)"
    r"|(Account|QOS)NotAllowed|(QOS|Assoc)Max\w+Per(Job|Node)\w*|QOSMin\w+|launch.failed.requeued.held"
)


class State(NamedTuple):
    name: str
    reason: str

    @property
    def has_ended(self) -> bool:
        return self.name in _ENDINGS

    @property
    def is_stuck(self) -> bool:
        """Whether it is pending for a reason that waiting will not cure."""
        return self.name == "PENDING" and bool(_STUCK.fullmatch(self.reason))

    def describe(self) -> str:
        """How it ended, to follow the job's name."""
        words = ", ".join(printable(word) for word in self if word not in ("", "None"))
        return _ENDINGS[self.name] + (f" ({words})" if words else "")


FORGOTTEN = State("", "")


def check_options(options: Sequence[str]) -> int | None:
    """Refuse a user's options that the pool must set itself. Returns their --cpus-per-task, if any."""
    cpus, may_be_value = None, False
    for word, following in zip(options, [*options[1:], ""]):
        if not word.startswith("-"):
            if not may_be_value:  # sbatch would take it for the script
                raise BadValueError(f"sbatch option {quoted(word)} is not an option; write it like '--partition=short'")
            may_be_value = False
            continue
        name, _, value = word.partition("=") if word.startswith("--") else (_SHORT.get(word[:2], ""), "", word[2:])
        may_be_value = not value
        if re.search(r"\s", name) or (not word.startswith("--") and value[:1].isspace()):
            raise BadValueError(f"sbatch option {quoted(word)} is two words; give each as an item of its own")
        if name in _RESERVED:
            raise BadValueError(f"sbatch option {quoted(word)} cannot be used: {_RESERVED[name]}")
        if name == "--cpus-per-task":
            cpus = whole_number(value or following)
    return cpus


def resource_options(cpus: int, memory_bytes: int | None) -> list[str]:
    memory = [f"--mem={-(-memory_bytes // MIB)}M"] if memory_bytes else []
    return ["--job-name=slurmkit-worker", "--nodes=1", "--ntasks=1", f"--cpus-per-task={cpus}", *memory]


def _sbatch(arguments: list[str], env: Mapping[str, str]) -> str:
    """Not by `run`: at MaxJobCount sbatch retries for two minutes, and only its stderr tells that from a hang."""
    try:
        process = subprocess.Popen(
            ["sbatch", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=env,
            start_new_session=True,
        )
    except OSError as error:
        raise SlurmCommandError(
            f"sbatch could not be started: {error.strerror}; run this on a machine with Slurm's commands"
        ) from None
    deadline = time.monotonic() + TIMEOUT_SECONDS
    with process:
        while True:
            try:
                printed, said = process.communicate(timeout=0.1)
                break
            except subprocess.TimeoutExpired as waiting:
                printed, said = b"", waiting.stderr or b""
            if b"sleeping and retrying" in said:
                process.kill()
                break
            if time.monotonic() > deadline:
                process.kill()
                raise SlurmCommandError(f"sbatch did not answer in {TIMEOUT_SECONDS:g} s; try `scontrol ping`")
    if process.returncode:
        lines = "; ".join((said or printed).decode(errors="replace").strip().splitlines())
        raise SlurmCommandError(f"sbatch failed: {printable(lines) or f'exit {process.returncode}'}")
    return printed.decode(errors="replace")


def submit(script: Path, count: int, logs: Path, options: Sequence[str], env: Mapping[str, str], directory: str) -> str:
    """Returns the array's id. Its jobs are ID_0 and so on, and each writes to ID_N.log in `logs`."""
    log = f"{str(logs).replace('%', '%%')}/%A_%a.log"
    ours = ["--parsable", f"--array=0-{count - 1}", "--no-requeue", f"--output={log}", f"--error={log}"]
    kept = {name: value for name, value in env.items() if name not in _RESERVED_VARIABLES}
    printed = _sbatch([f"--chdir={directory}", *options, *ours, str(script)], kept)
    # A site's wrapper or filter may print lines of its own.
    if not (found := re.findall(r"^(\d+)(?:;.*)?$", printed, re.M)):
        raise SlurmCommandError(f"sbatch printed no job id, but {quoted(printed)}")
    return str(found[-1])


def classify_refusal(message: str, count: int) -> str:
    """`count` is the size of the array that was refused."""
    if _LIMIT.search(message) or (_POLICY in message and not _PER_JOB.search(message)):
        return LIMIT
    if count > 1 and "Invalid job array specification" in message:  # it exceeds MaxArraySize
        return LIMIT
    return UNANSWERED if _UNANSWERED.search(message) else WRONG


def _own_jobs(*options: str) -> str:
    # By user, since squeue fails on an id that it has forgotten, and fetches every job when given several.
    return run(["squeue", "--noheader", "--all", f"--user={os.getuid()}", *options])


def parse_states(printed: str) -> dict[str, State]:
    rows = (line.strip().split("|", 2) for line in printed.splitlines())
    return {row[0]: State(row[1], row[2]) for row in rows if len(row) == 3}


def states() -> dict[str, State]:
    """Each of this user's jobs that the controller remembers, in one call."""
    return parse_states(_own_jobs("--array", "--states=all", "--format=%i|%T|%r"))


def running_script(script: Path) -> list[str]:
    """The ids of this user's unfinished arrays that run `script`, whose directory's name must be unique."""
    rows = (line.partition("|") for line in _own_jobs("--format=%F|%o").splitlines())
    return sorted({array for array, _, command in rows if f"/{script.parent.name}/{script.name}" in command})


def cancel(job_ids: Sequence[str]) -> None:
    if job_ids:
        run(["scancel", "--quiet", *job_ids])
