"""Why a program failed, by the words in its error.

Any program may print these words, in any form. So they are looked for only in a line that is known to be an error, or
in the last lines of a job that failed.
"""

from __future__ import annotations

import functools
import re
from itertools import chain
from typing import NamedTuple

from slurmkit.model.failure_messages import Message, error_like_lines
from slurmkit.model.failures import DISK_FULL, FAILURES, Failure
from slurmkit.model.next_steps import Next


class Reason(NamedTuple):
    cause: str
    shows: str
    step: Next
    words: str  # a pattern, in lower case


def _like(row: str, words: str) -> Reason:
    failure = FAILURES[row]
    assert failure.step
    return Reason(failure.cause, failure.shows, failure.step, words)


# The first that matches counts. tests/diagnose/ended/test_reasons.py wants examples of each.
REASONS = {
    "slurm": _like(
        "slurm_fault",
        r"zero bytes were transmitted|socket timed out on send|unable to contact slurm controller|munge"
        r"|job credential|communication connection failure",
    ),
    "submission": Reason(
        "step_refused", "Slurm refused a job that it submitted", Next.MEND_SUBMISSION, r"sbatch: (?:error|unrecognized)"
    ),
    "interrupt": Reason("interrupted", "the program was sent SIGINT", Next.SUSPECT_WARNING, r"^keyboardinterrupt"),
    "gpu_memory": _like("gpu_memory", r"\b(?:cuda|hip|gpu)\w*\b.*out.of.memory|out of (?:gpu|device) memory"),
    "gpu_fault": Reason(
        "gpu_fault",
        "a GPU was faulty, or in use by another program",
        Next.TRY_ANOTHER_NODE,
        r"ecc error|busy or unavailable|gpu is lost|fallen off the bus|driver/library version mismatch"
        r"|cuda unknown error|cuda_error_unknown|system not yet initialized",
    ),
    "gpu_build": Reason(
        "gpu_mismatch",
        "the program was built for another GPU or driver",
        Next.BUILD_FOR_GPU,
        r"no kernel image|driver version is insufficient|driver on your system is too old|unsupported toolchain"
        r"|invalid device function|unsupported gpu architecture|unsupported.ptx|no binary for gpu",
    ),
    "gpu_number": Reason(
        "no_gpu",
        "the program asked for a GPU that it was not given",
        Next.MATCH_GPUS,
        r"invalid device (?:ordinal|id)|duplicate gpu detected|you requested gpu|cuda_error_invalid_device",
    ),
    "no_gpu": _like(
        "no_gpu",
        r"\bno (?:\w+[ -]){0,2}(?:gpus?|cuda)\b|cuda_error_no_device|cuda.is_available\(\) is false|libcuda\.so"
        r"|(?:need|require)s? a gpu",
    ),
    "disk_full": Reason(
        DISK_FULL, FAILURES["disk_full"].shows, Next.FREE_SPACE, r"no space left|quota exceeded|disk (?:is )?full"
    ),
    "killed": Reason(
        "killed",
        "a process was killed, or died without a word",
        Next.SUSPECT_MEMORY,
        r"\d killed\b|sigkill|signal:? (?:9\b|killed)|(?:exit|error|return) ?(?:code|status)\W{1,3}(?:137|-9)\b"
        r"|brokenprocesspool|terminatedworkererror|killedworker|exited unexpectedly|oom.kill",
    ),
    "threads": Reason(
        "process_limit",
        "the program could not start another thread or process",
        Next.FEWER_THREADS,
        r"pthread_create|can't start new thread|thread creation failed|create (?:new )?native thread|rlimit_nproc"
        r"|fork\b.*resource temporarily",
    ),
    "memory": _like(
        "allocation",
        r"out.of.memory|(?:cannot|can't|could not|couldn't|unable to|failed to) (?:re)?alloc|bad_alloc"
        r"|(?:insufficient|not enough) (?:\w+ )?memory|alloc(?:ation)? (?:has )?failed|could not reserve enough space",
    ),
    "open_files": Reason(
        "process_limit", "the program had too many files open", Next.MORE_OPEN_FILES, r"too many open files"
    ),
    "file_system": Reason(
        "file_system",
        "a file system did not answer as it should",
        Next.SUBMIT_AND_TELL,
        r"stale (?:nfs )?file handle|input/output error|remote i/o error|transport endpoint",
    ),
    "lock": Reason(
        "file_system",
        "a file could not be locked",
        Next.CHECK_LOCK,
        r"unable to lock|database is locked|cannot be locked|no locks available|(?:acquire|obtain)\b.{0,20}\block\b",
    ),
    "container": Reason(
        "container",
        FAILURES["container"].shows,
        Next.CHECK_CONTAINER,
        r"container creation failed|could not open image|failed to (?:pull|import) (?:\w+ )?image",
    ),
    "license": Reason(
        "license",
        "the program got no license",
        Next.CHECK_LICENSE,
        r"licen[cs]e (?:checkout|manager|server|error|file|has expired)|flex(?:lm|net)|\b(?:no|valid) \w* ?licen[cs]e",
    ),
    "display": Reason(
        "no_display",
        "the program wanted a display",
        Next.NO_DISPLAY,
        r"(?:open|connect to) (?:x11 |x )?(?:display|server \S*:\d)|no display name|x11 display|qt platform plugin"
        r"|unable to start (?:device )?(?:x11|png)|headlessexception",
    ),
    "input": Reason(
        "no_terminal",
        "the program waited for somebody to type",
        Next.NO_TERMINAL,
        r"eof when reading a line|not a (?:tty|terminal)|/dev/tty\b|\(no-tty\)",
    ),
    "port": Reason("port_in_use", "a network port was taken", Next.OWN_PORT, r"address already in use|eaddrinuse"),
    "interconnect": Reason(
        "lost_rank",
        FAILURES["lost_rank"].shows,
        Next.FIND_FAILED_RANK,
        r"\b(?:ucx|ofi|dapl|netmod|openib|psm2?|nccl|gloo|btl)\b|\bibv_|retry exceeded|lost communication"
        r"|connection (?:reset|closed) by peer|rendezvous(?:connection|timeout)",
    ),
    "internet": Reason(
        "no_network",
        "the program could not reach a server",
        Next.DOWNLOAD_FIRST,
        r"^(?!.*(?:localhost|127\.0\.0\.1|connection refused)).*"
        r"(?:name resolution|name or service not known|(?:not|n't) resolve host|network is unreachable|no route to host"
        r"|max retries exceeded|urlopen error|unknownhostexception|(?:not|n't|failed to) connect to \W?\w+[.:][\w/]"
        r"|condahttperror|cannot open url|connecttimeout)",
    ),
    "versions": Reason(
        "missing_module",
        "parts of the software are of versions that do not fit together",
        Next.ONE_ENVIRONMENT,
        r"undefined symbol|unsupportedclassversion|binary incompatib|version mismatch",
    ),
    "missing_name": Reason(
        "program_error",
        "a module lacks a name that the program asked for",
        Next.CHECK_NAME,
        r"cannot import name|module '\S+' has no attribute",
    ),
    "refused": Reason(
        "file_refused",
        "the program was refused a file",
        Next.WRITE_ELSEWHERE,
        r"permission denied|read-only file system|accessdeniedexception",
    ),
    "no_command": Reason(
        "missing_file",
        "a command was not found",
        Next.CHECK_SPELLING,
        r"command not found|(?:exit|return) ?(?:code|status)\W{1,3}127\b",
    ),
    "missing_file": Reason(
        "missing_file",
        "a file or a program was not found",
        Next.CHECK_PATH,
        r"no such file|filenotfound|nosuchfile"
        r"|(?:file|directory|path|folder)\b.*(?:not (?:be )?found|(?:not|n't) exist)"
        r"|(?:cannot|can't|could not|couldn't|unable to|failed to) (?:open\b|(?:find|locate) .*(?:file|/))"
        r"|missing input files",
    ),
}
_FORM_OF_AN_ERROR = re.compile(r"(?i:error|fatal|exception)(?: has occurred)?[:!]|\bERROR\b")
OWN_ERROR = Failure("program_error", "the program reported an error", Next.MEND_ERROR, (), "")


@functools.cache
def _compiled() -> list[tuple[re.Pattern[str], Failure]]:
    return [(re.compile(one.words), Failure(one.cause, one.shows, one.step, (), "")) for one in REASONS.values()]


@functools.lru_cache(maxsize=256)  # an array's tasks fail alike
def _reason_in(line: str) -> Failure | None:
    lowered = line.lower()
    return next((failure for pattern, failure in _compiled() if pattern.search(lowered)), None)


def is_general(message: Message) -> bool:
    """Whether its row says that something failed, and not why."""
    return message.failure.step is Next.MEND_ERROR or message.failure is FAILURES["srun_refused"]


def with_reason(message: Message) -> Message:
    failure = _reason_in(message.whole) if is_general(message) else None
    return message._replace(failure=failure) if failure else message


def own_error(end: bytes, path: str) -> Message | None:
    """Find the last line that reads like an error. Those with a known reason come first, and then those in its form."""
    lines = [Message(OWN_ERROR, line, 0, False, path=path) for line in error_like_lines(end)]
    known = (one for one in map(with_reason, lines) if one.failure is not OWN_ERROR)
    return next(chain(known, (one for one in lines if _FORM_OF_AN_ERROR.search(one.line)), lines), None)
