"""Running one of Slurm's commands: an argument list, a time limit, and one kind of error."""

from __future__ import annotations

import codecs
import os
import re
import selectors
import shutil
import subprocess
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence

from slurmkit.errors import SlurmCommandError, SlurmTimeoutError
from slurmkit.escaping import printable
from slurmkit.notation.releases import Release

TIMEOUT_SECONDS = 30.0
_PIPE_BYTES = 1 << 16
# A user's own filters and formats would change what we parse.
_PREFERENCES = ("SQUEUE_", "SINFO_", "SACCT_", "SCONTROL_", "SCANCEL_", "SLURM_TIME_FORMAT", "SLURM_JSON", "SLURM_YAML")
# As `variables`, for a command about the cluster that this machine belongs to, whichever the user's commands go to.
OWN_CLUSTER: Mapping[str, None] = {"SLURM_CLUSTERS": None}


def not_started(program: str, error: OSError) -> SlurmCommandError:
    if isinstance(error, FileNotFoundError):
        return SlurmCommandError(f"{program} is not on PATH; run this on a machine with Slurm's commands")
    return SlurmCommandError(f"{program} could not be started: {error.strerror}")


def timed_out(program: str, timeout: float) -> SlurmTimeoutError:
    return SlurmTimeoutError(f"{program} did not answer in {timeout:.3g} s; try `scontrol ping`")


def failed(program: str, returncode: int, stdout: bytes, stderr: bytes) -> SlurmCommandError:
    said = (stderr or stdout).decode(errors="replace").strip()
    cause = printable("; ".join(said.splitlines())) or f"exit {returncode}"
    return SlurmCommandError(f"{program} failed: {cause}", stderr=said, returncode=returncode)


def _environment(variables: Mapping[str, str | None] | None) -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if not name.startswith(_PREFERENCES)}
    for name, value in (variables or {}).items():
        if value is None:
            env.pop(name, None)
        else:
            env[name] = value
    return env


def _run(
    argv: Sequence[str], timeout: float, stdin: bytes, variables: Mapping[str, str | None] | None
) -> subprocess.CompletedProcess[bytes]:
    env = _environment(variables)
    try:
        done = subprocess.run(argv, input=stdin, capture_output=True, timeout=timeout, env=env, check=False)
    except subprocess.TimeoutExpired:
        raise timed_out(argv[0], timeout) from None
    except OSError as error:
        raise not_started(argv[0], error) from None
    if done.returncode:
        raise failed(argv[0], done.returncode, done.stdout, done.stderr)
    return done


def run(
    argv: Sequence[str],
    *,
    timeout: float = TIMEOUT_SECONDS,
    stdin: bytes = b"",
    variables: Mapping[str, str | None] | None = None,
) -> str:
    """What the command printed. Bytes that are not UTF-8 come back as surrogates, and line ends are left alone.

    None in `variables` unsets one.
    """
    return _run(argv, timeout, stdin, variables).stdout.decode(errors="surrogateescape")


def run_for_stderr(
    argv: Sequence[str],
    *,
    timeout: float = TIMEOUT_SECONDS,
    stdin: bytes = b"",
    variables: Mapping[str, str | None] | None = None,
) -> str:
    """As `run`, for a command that answers on stderr."""
    return _run(argv, timeout, stdin, variables).stderr.decode(errors="replace")


def _read_stdout(process: subprocess.Popen[bytes], program: str, timeout: float) -> Iterator[bytes]:
    assert process.stdout and process.stderr
    deadline, stderr = time.monotonic() + timeout, b""
    with selectors.DefaultSelector() as pipes:
        pipes.register(process.stdout, selectors.EVENT_READ)
        pipes.register(process.stderr, selectors.EVENT_READ)
        while pipes.get_map():
            if (seconds_left := deadline - time.monotonic()) <= 0:
                raise timed_out(program, timeout)
            for pipe, _ in pipes.select(seconds_left):
                if not (piece := os.read(pipe.fd, _PIPE_BYTES)):
                    pipes.unregister(pipe.fileobj)
                elif pipe.fileobj is process.stdout:
                    yield piece
                else:
                    stderr += piece
    try:
        returncode = process.wait(deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        raise timed_out(program, timeout) from None
    if returncode:
        raise failed(program, returncode, b"", stderr)


def stream(argv: Sequence[str], *, timeout: float, variables: Mapping[str, str | None] | None = None) -> Iterator[str]:
    """As `run`, in pieces, so that a long answer is parsed while the command prints the rest."""
    env, pipe = _environment(variables), subprocess.PIPE
    try:
        process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, env=env)
    except OSError as error:
        raise not_started(argv[0], error) from None
    with process:
        try:
            yield from codecs.iterdecode(_read_stdout(process, argv[0], timeout), "utf-8", "surrogateescape")
        finally:
            process.kill()


def new_mark() -> str:
    """Text for Slurm to print, which no user can guess and so none can put in a job's name."""
    return f"@{os.urandom(6).hex()}"  # with the seconds before it, it must fit Slurm's 32 bytes for a time


def iter_rows(pieces: Iterable[str], mark: str, width: int) -> Iterator[list[str]]:
    """`mark` follows each field, so a field may hold anything. No row's first field is a user's text."""
    rest = ""
    for piece in pieces:
        fields = (rest + piece).split(mark)
        in_whole_rows = (len(fields) - 1) // width * width
        for at in range(0, in_whole_rows, width):
            fields[at] = fields[at].strip()
            yield fields[at : at + width]
        rest = mark.join(fields[in_whole_rows:])


def parse_rows(printed: str, mark: str, width: int) -> list[list[str]]:
    return list(iter_rows([printed], mark, width))


def installed_release() -> Release:
    return installed_version()[0]


def installed_version() -> tuple[Release, int]:
    """The release and patch level of the commands on PATH. Does not contact the controller."""
    # With no slurm.conf to read, srun retries for a minute even to print this. The daemons need none.
    try:
        printed = run(["srun", "--version"], timeout=10)
    except SlurmCommandError:
        if not (daemon := shutil.which("slurmd") or shutil.which("slurmctld")):
            raise
        printed = run([daemon, "-V"], timeout=10)
    if not (match := re.search(r"(\d\d\.\d\d)(?:\.(\d{1,3}))?", printed)):
        raise SlurmCommandError(f"`srun --version` printed no version: {printable(printed.strip())}")
    return Release(match[1]), int(match[2] or 0)
