"""Making a line fail if a command that it starts in the background does, and wait for them if it ends in &."""

from __future__ import annotations

import fcntl
import os
import re
import select
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

FIRST_DESCRIPTOR = 100  # a line may use the low ones for its own files
STRAGGLER_SECONDS = 1.0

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
DISOWNS = re.compile(r"\bdisown\b")

# Each process is noted as it starts, since `jobs` forgets those that have ended. Only its parent can wait for it, so
# a subshell does that as it exits. The line may drop a subshell's status, so each start and end is written down.
# A command that the line's own shell kills, disowns or waits for by its id counts as having ended well.
# In bash a plain `wait` also waits for `>(tee log)`, which ends only after the shell.
_FUNCTIONS = """_slurmkit_pids= _slurmkit_shell=$$ _slurmkit_note=_slurmkit_note _slurmkit_leave=_slurmkit_leave
_slurmkit_note() {
  set -- $! ${BASHPID:-$(exec sh -c 'echo $PPID')}
  [ $2 = $_slurmkit_shell ] || { _slurmkit_pids= _slurmkit_shell=$2; trap _slurmkit_finish EXIT; }
  _slurmkit_pids="$_slurmkit_pids $1"; echo "$1 started" >>$_slurmkit_record
}
_slurmkit_collect() {
  local IFS=' ' pid status failure=0 left=
  [ $_slurmkit_shell = ${BASHPID:-$(exec sh -c 'echo $PPID')} ] || return 0
  for pid in $_slurmkit_pids; do
    [ "$1" = all ] || ! command kill -0 $pid 2>/dev/null || { left="$left $pid"; continue; }
    command wait $pid 2>/dev/null && status=0 || status=$?
    case " 141 ${_slurmkit_excused-} " in *" $status "*) status=0;; esac
    echo "$pid $status" >>$_slurmkit_record; [ $status = 0 ] || failure=$status
  done
  _slurmkit_pids=$left; return $failure
}
_slurmkit_forget() {
  local IFS=' ' pid left=
  [ $_slurmkit_shell = ${BASHPID:-$(exec sh -c 'echo $PPID')} ] || return 0
  for pid in $_slurmkit_pids; do
    case " $* " in *" $pid "*) echo "$pid 0" >>$_slurmkit_record;; *) left="$left $pid";; esac
  done
  _slurmkit_pids=$left
}
_slurmkit_excuse() { _slurmkit_excused="${_slurmkit_excused-} $*"; }
kill() {
  case "$1 ${2-}" in
    -0*|*USR*|*STOP*|*CONT*|*HUP*|-l*) ;;
    *%*) _slurmkit_excuse 130 137 143; _slurmkit_forget $(jobs -p "$@" 2>/dev/null);;
    *) _slurmkit_forget "$@";;
  esac
  command kill "$@"
}
pkill() { _slurmkit_excuse 130 137 143; command pkill "$@"; }
killall() { _slurmkit_excuse 130 137 143; command killall "$@"; }
disown() {
  case ${1-} in -a*) _slurmkit_forget $_slurmkit_pids;; '') _slurmkit_forget ${!-};; *) _slurmkit_forget "$@";; esac
  command disown "$@" 2>/dev/null || :
}
wait() {
  local status=0
  if [ $# = 0 ]; then
    _slurmkit_collect all || status=$?; command wait
  else
    command wait "$@" || status=$?
    case $1 in
      -n) _slurmkit_excuse 127; [ $status = 127 ] || [ $status = 141 ] || echo "any $status" >>$_slurmkit_record;;
      %*) _slurmkit_excuse 127;;
      *) _slurmkit_forget "$@";;
    esac
  fi
  return $status
}
_slurmkit_leave() { [ $_slurmkit_shell != ${BASHPID:-none} ] || { trap - EXIT; _slurmkit_finish; }; }
_slurmkit_finish() {
  _slurmkit_status=$?; unset IFS
  _slurmkit_collect $_slurmkit_waits_for || _slurmkit_status=$?
  if [ $_slurmkit_waits_for = ended ]; then :
  elif [ -n "${BASH_VERSION-}" ]; then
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


def _if_it_runs(quoted: re.Match[str]) -> str:
    return quoted[0] if _runs_a_command(quoted[0]) else "_"


def _only_closes(rest: str) -> bool:
    """Whether it has no further work, but only remarks, pauses and the ends of loops and groups, as in `done <list`."""
    rest = _QUOTED.sub(lambda found: "`" if _runs_a_command(found[0]) else "_", _HARMLESS.sub("_", rest))
    rest = _REMARKS.sub("", _ARITHMETIC.sub("let", _COMMENT.sub("", rest)))
    parts = map(_CLOSING.match, rest.split(";"))
    return all(part and (part[1] or not part[0].strip()) for part in parts) and not _ENDS_IN_A_PAUSE.search(rest)


class NotedLine(NamedTuple):
    """A line that notes each command which it starts in the background."""

    text: str
    waits: bool  # for all of them, since it has no further work


def with_noted_processes(line: str, parses: Callable[[str], bool]) -> NotedLine | None:
    """Return None if the line has no background commands. `parses` asks the shell."""
    if DISOWNS.search(line) and not _LONE_AMPERSAND.search(line):
        return NotedLine(line, waits=False)
    if "&" not in line or ("$'" not in line and not _LONE_AMPERSAND.search(_QUOTED.sub(_if_it_runs, line))):
        return None  # as for an address in quotes, without starting a shell to ask
    ends = [found.end() for found in _LONE_AMPERSAND.finditer(line)]
    # Unless an & is quoted or in a comment, a command can follow it, but no pipe.
    ends = [at for at in ends if not parses(f"{line[:at]} | : {line[at:]}") and parses(f"{line[:at]} :; {line[at:]}")]
    if not ends:
        return None
    first, *rest = (line[start:end] for start, end in zip([0, *ends], [*ends, len(line)]))
    parts = [first, *(_GROUP_IN_BACKGROUND.sub(lambda found: found[0] + _LEAVE, part) for part in rest)]
    return NotedLine(NOTE.join(parts), waits=_only_closes(line[ends[-1] :]) and not DISOWNS.search(line))


class Stragglers:
    """A pipe that all of a line's processes inherit, so that it stays open while a script has left any running."""

    def __init__(self) -> None:
        self._reader, writer = os.pipe()
        self.descriptor = fcntl.fcntl(writer, fcntl.F_DUPFD_CLOEXEC, FIRST_DESCRIPTOR)
        os.close(writer)
        self._open = [self._reader, self.descriptor]

    def remain(self) -> bool:
        """Call this once the line has ended. It gives them a moment, as `>(tee log)` needs."""
        os.close(self._open.pop())
        (poller := select.poll()).register(self._reader, select.POLLHUP)
        return not poller.poll(STRAGGLER_SECONDS * 1000)

    def close(self) -> None:
        while self._open:
            os.close(self._open.pop())


@contextmanager
def file_for_the_record() -> Iterator[int]:
    """Yields the descriptor of a file with no name, which the line's shell must inherit."""
    with tempfile.TemporaryFile() as file:
        descriptor = fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, FIRST_DESCRIPTOR)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def script_for(line: NotedLine, record: int) -> str:
    settings = f"_slurmkit_waits_for={'all' if line.waits else 'ended'}"
    return f"_slurmkit_record=/dev/fd/{record} {settings} {_FUNCTIONS}{line.text}\n_slurmkit_finish"


def read_record(record: int) -> tuple[int, bool]:
    """Return the status of the first background command that failed or else 0, and whether any was not seen to end."""
    failure, running = 0, set()
    for row in os.pread(record, os.fstat(record).st_size, 0).splitlines():
        pid, _, status = row.partition(b" ")
        if status.isdigit():
            running.discard(pid)
            failure = failure or int(status)
        else:
            running.add(pid)
    return failure, bool(running)
