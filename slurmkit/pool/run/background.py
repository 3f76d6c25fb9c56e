"""Making a line that ends in & wait for the commands that it starts, and fail if any of them does."""

from __future__ import annotations

import fcntl
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager

FIRST_DESCRIPTOR = 100  # a line may use the low ones for its own files

_LONE_AMPERSAND = re.compile(r"(?<![&|<>;])&(?![&>])")
_COMMENT = re.compile(r"(?<![^\s;])#.*")
_CLOSING = re.compile(r"(\s*(done\b|fi\b|esac\b|[)}]|sleep [\d.]+s?))*\s*($|(\d*[<>]|&>|\|)(?!\|)(?!.*(&&|\|\|)))")
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|\$\{[^}]*\}|(?<==)\([^()]*\)""")
_HARMLESS = re.compile(r"\$\((?:date|basename|hostname|jobs)\b[^()]*\)|\$\(\([^()]*\)\)")
_ARITHMETIC = re.compile(r"\(\([^()]*\)\)")
# A command that only keeps the books is no client of what is in the background. Tests and waits throttle a loop.
_WORDS = r"(?![^\s;)])(?:[^;&|()`]|(?<=[<>])&)*"
_REMARK = (
    rf"\s*(?:(?:echo|printf|date|let){_WORDS}|(?:\w+(?:\[\S*\])?\+?=[^\s;&|()`]*\s*)+"
    rf"|(?:test|\[\[?|wait){_WORDS}(?=.*\bdone\b))"
)
_REMARKS = re.compile(rf"(?:^|(?<=;))(?:\s*(?:if|then|elif|else)\s)?{_REMARK}(?:(?:&&|\|\|){_REMARK})*(?=$|[;)])")
_ENDS_IN_A_PAUSE = re.compile(r"sleep [\d.]+s?[\s;]*$")  # `server & sleep 5` leaves the server running

# Each process is noted as it starts, since `jobs` forgets those that have ended. Only its parent can wait for it, so
# a subshell does that as it exits. A plain `wait` returns 0 whatever happened, and a line that calls it has dealt
# with its processes so far. The line may drop a subshell's status, so each failure but SIGPIPE is also written down.
# In bash a plain `wait` also waits for `>(tee log)`, which ends only after the shell.
_FUNCTIONS = """_slurmkit_pids= _slurmkit_shell=$$ _slurmkit_note=_slurmkit_note _slurmkit_leave=_slurmkit_leave
wait() { _slurmkit_pids=; command wait "$@"; }
_slurmkit_note() {
  set -- $! ${BASHPID:-$(exec sh -c 'echo $PPID')}
  [ $2 = $_slurmkit_shell ] || { _slurmkit_pids= _slurmkit_shell=$2; trap _slurmkit_finish EXIT; }
  _slurmkit_pids="$_slurmkit_pids $1"
}
_slurmkit_leave() { [ $_slurmkit_shell != ${BASHPID:-none} ] || { trap - EXIT; _slurmkit_finish; }; }
_slurmkit_finish() {
  _slurmkit_status=$?; unset IFS
  for _slurmkit_pid in $_slurmkit_pids; do
    command wait $_slurmkit_pid && continue
    _slurmkit_status=$?; [ $_slurmkit_status = 141 ] || echo $_slurmkit_status >>$_slurmkit_failures
  done
  if [ -n "${BASH_VERSION-}" ]; then
    for _slurmkit_pid in $(jobs -p); do command wait $_slurmkit_pid 2>/dev/null || :; done
  else command wait; fi
  exit $_slurmkit_status
}
"""
NOTE = " ${_slurmkit_note:-:};"  # a function of the line may be exported to a shell that lacks ours
# bash runs no trap at the end of a loop or group that is itself in the background.
_GROUP_IN_BACKGROUND = re.compile(r"(?:^|;)\s*(?:done\b|fi\b|\})[^;|]*(?=&$)")
_LEAVE = " && ${_slurmkit_leave:-:} "


def _runs_a_command(quoted: str) -> bool:
    return quoted[0] not in "'\\" and ("$(" in quoted or "`" in quoted)


def _only_closes(rest: str) -> bool:
    """Whether it has no further work, but only remarks, pauses and the ends of loops and groups, as in `done <list`."""
    rest = _QUOTED.sub(lambda found: "`" if _runs_a_command(found[0]) else "_", _HARMLESS.sub("_", rest))
    rest = _REMARKS.sub("", _ARITHMETIC.sub("let", _COMMENT.sub("", rest)))
    parts = map(_CLOSING.match, rest.split(";"))
    return all(part and (part[1] or not part[0].strip()) for part in parts) and not _ENDS_IN_A_PAUSE.search(rest)


def with_noted_processes(line: str, parses: Callable[[str], bool]) -> str | None:
    """The line for `waiting_for_them`, or None if it does not end in &. `parses` asks the shell about some text."""
    ends = [found.end() for found in _LONE_AMPERSAND.finditer(line)]
    if not any(_only_closes(line[end:]) for end in ends):
        return None
    # Unless an & is quoted or in a comment, a command can follow it, but no pipe.
    ends = [at for at in ends if not parses(f"{line[:at]} | : {line[at:]}") and parses(f"{line[:at]} :; {line[at:]}")]
    if not ends or not _only_closes(line[ends[-1] :]):
        return None
    first, *rest = (line[start:end] for start, end in zip([0, *ends], [*ends, len(line)]))
    return NOTE.join([first, *(_GROUP_IN_BACKGROUND.sub(lambda found: found[0] + _LEAVE, part) for part in rest)])


@contextmanager
def file_for_failures() -> Iterator[int]:
    """Yields the descriptor of a file with no name, which the line's shell must inherit."""
    with tempfile.TemporaryFile() as file:
        descriptor = fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, FIRST_DESCRIPTOR)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def waiting_for_them(line: str, failures: int) -> str:
    return f"_slurmkit_failures=/dev/fd/{failures} {_FUNCTIONS}{line}\n_slurmkit_finish"


def first_failure(failures: int) -> int:
    """The status of the first background command that was found to have failed, or 0."""
    return int(os.pread(failures, 8, 0).partition(b"\n")[0] or 0)
