"""Running one of Slurm's commands: an argument list, a time limit, and one kind of error."""

from __future__ import annotations

import codecs
import os
import re
import selectors
import shutil
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO

from slurmkit.errors import SlurmCommandError, SlurmTimeoutError
from slurmkit.escaping import printable
from slurmkit.notation.releases import Release

TIMEOUT_SECONDS = 30.0
_PIPE_BYTES = 1 << 16
_POLL_SECONDS = 0.2
# A user's own filters and formats would change what we parse. Only some commands obey SLURM_CLUSTERS, so each of our
# readers names its cluster itself.
_PREFERENCES = (
    *("SQUEUE_", "SINFO_", "SACCT_", "SCONTROL_", "SCANCEL_"),
    *("SLURM_TIME_FORMAT", "SLURM_JSON", "SLURM_YAML", "SLURM_CLUSTERS"),
)
Variables = Mapping[str, "str | None"]  # to add to a command's environment; None unsets one


def not_started(program: str, error: OSError) -> SlurmCommandError:
    if isinstance(error, FileNotFoundError):
        return SlurmCommandError(f"{program} is not on PATH; run this on a machine with Slurm's commands")
    return SlurmCommandError(f"{program} could not be started: {error.strerror}")


def _environment(base: Mapping[str, str], variables: Variables) -> dict[str, str]:
    kept = {name: value for name, value in base.items() if not name.startswith(_PREFERENCES)}
    return {name: value for name, value in {**kept, **variables}.items() if value is not None}


def cluster_options(cluster: str | None) -> list[str]:
    """The options that send scontrol, squeue, sacct or srun to a cluster. None is this machine's own."""
    return [f"--clusters={cluster}"] if cluster else []


def read_pipes(process: subprocess.Popen[bytes]) -> Iterator[tuple[bytes, bytes]]:
    """Yield what comes on stdout and stderr, until both end. In a silence both are empty, for the caller's clock."""
    with selectors.DefaultSelector() as pipes:
        for pipe in filter(None, (process.stdout, process.stderr)):
            pipes.register(pipe, selectors.EVENT_READ)
        while pipes.get_map():
            if not (ready := pipes.select(_POLL_SECONDS)):
                yield b"", b""
            for key, _ in ready:
                if not (piece := os.read(key.fd, _PIPE_BYTES)):
                    pipes.unregister(key.fileobj)
                else:
                    yield (piece, b"") if key.fileobj is process.stdout else (b"", piece)


@dataclass
class Invocation:
    """One run of a command. It raises SlurmCommandError if it cannot start, fails or takes too long."""

    argv: Sequence[str]
    timeout: float = TIMEOUT_SECONDS
    variables: Variables = field(default_factory=dict)
    environ: Mapping[str, str] = field(default_factory=lambda: os.environ)
    stdin: int | IO[bytes] = subprocess.DEVNULL
    give_up_at: str = ""  # a pattern; the command has failed as soon as its stderr has it
    own_session: bool = False  # so that Ctrl-C does not reach it
    stderr: str = ""  # so far

    def _timed_out(self) -> SlurmTimeoutError:
        return SlurmTimeoutError(f"{self.argv[0]} did not answer in {self.timeout:.3g} s; try `scontrol ping`")

    def _stdout(self, process: subprocess.Popen[bytes]) -> Iterator[bytes]:
        deadline, last_words, complaints = time.monotonic() + self.timeout, b"", b""
        for stdout, stderr in read_pipes(process):
            if stdout:
                last_words = (last_words + stdout)[-_PIPE_BYTES:]
                yield stdout
            if stderr:
                complaints += stderr
                self.stderr = complaints.decode(errors="replace")
                if self.give_up_at and re.search(self.give_up_at, self.stderr):
                    process.kill()
                    break
            if time.monotonic() > deadline:
                raise self._timed_out()
        try:
            returncode = process.wait(max(deadline - time.monotonic(), _POLL_SECONDS))
        except subprocess.TimeoutExpired:
            raise self._timed_out() from None
        if returncode:
            said = (self.stderr or last_words.decode(errors="replace")).strip()
            cause = printable("; ".join(said.splitlines())) or f"exit {returncode}"
            raise SlurmCommandError(f"{self.argv[0]} failed: {cause}", stderr=said, returncode=returncode)

    def stream(self) -> Iterator[str]:
        """Yield its stdout in pieces, so that a long answer is parsed while the command prints the rest."""
        env, pipe = _environment(self.environ, self.variables), subprocess.PIPE
        try:
            process = subprocess.Popen(
                self.argv, stdin=self.stdin, stdout=pipe, stderr=pipe, env=env, start_new_session=self.own_session
            )
        except OSError as error:
            raise not_started(self.argv[0], error) from None
        with process:
            try:
                yield from codecs.iterdecode(self._stdout(process), "utf-8", "surrogateescape")
            finally:
                process.kill()

    def run(self) -> str:
        """Return its stdout. Bytes that are not UTF-8 come back as surrogates, and line ends are left alone."""
        return "".join(self.stream())


def run(argv: Sequence[str], *, timeout: float = TIMEOUT_SECONDS, variables: Variables | None = None) -> str:
    return Invocation(argv, timeout, variables or {}).run()


def run_on_text(argv: Sequence[str], text: bytes, variables: Variables, timeout: float = TIMEOUT_SECONDS) -> str:
    """Give `text` to a command that judges it on stderr, and return that."""
    import tempfile  # slow to import, and only `lint` needs it

    with tempfile.TemporaryFile() as stdin:
        stdin.write(text)
        stdin.seek(0)
        command = Invocation(argv, timeout, variables, stdin=stdin)
        command.run()
    return command.stderr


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
