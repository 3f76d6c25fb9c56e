"""Finding in a job's output what programs print when they fail."""

from __future__ import annotations

import functools
import re
import signal
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from slurmkit.model.failures import ANY_SIGNAL, FAILURES, FROM_SRUN, HALTED, SIGNALS, TRACEBACK, Failure

LONGEST_MESSAGE = 1000
MOST_ALIKE = 20_000  # lines with one needle that are looked at
# These say only that something failed, so they count where no other does.
_VAGUE = (FAILURES["mpi_failed"], FAILURES["gave_up"], FAILURES["srun_failed"])
_ERRORS = (FAILURES["error"], FAILURES["logged_error"])

# What launchers and loggers put before a line: a rank, a worker's name, a time.
_LABELS = re.compile(r"^\ufeff?(?: *\d+: |\[[^]]{1,80}\](?:<std\w+>)?:? ?|\(\w[^)]{0,80}pid=[^)]*\) ){0,4}")
_ASIDE = re.compile(
    r"\W*(?:warn(?:ing)?|info|debug|note|tip|hint|help|usage)\b|\+"
    r"|.*\b(?:retrying|ignor(?:ed|ing)|if you|falling back)\b",
    re.I,
)
_LOGGED = re.compile(r"\b(?:WARN(?:ING)?|ERROR)\b|Exception ignored|(?i:retrying)")
_OUTERMOST = re.compile(r" +File .*, in (?:<module>|_run_module_as_main)$")
_EXCEPTION = re.compile(r"(?:[\w.]+\.)?[A-Z]\w*(?:: |:$|$)")
_OF_A_LAUNCHER = re.compile(r"\S*(?:ChildFailedError|CalledProcessError)")
# A start-up file's failure stops nothing, and libraries use sh to try for tools that they can do without.
_BESIDE_THE_SCRIPT = re.compile(r"\S*(?:\.bashrc|[./_]profile|/profile\.d/\S+):|(?:/bin/)?sh: ")
_SCRIPT = re.compile(r"\S*/job0*(\d{1,10})/slurm_script:")
_UNFINISHED_BAR = re.compile(r"^.*?\d%\|.*?\](?=/\S+/slurm_script:|srun: error: |[A-Z])")
# A program that dies may leave any line unfinished, such as "loss: 0.43", and what reports its death goes on there.
_UNFINISHED_LINE = re.compile(
    r"^.*?(?=/\S*job\d+/slurm_script: (?:line )?\d+: |srun: error: \S+ tasks? \d|(?<![\w./-])\S+: line \d+: +\d+ [A-Z])"
)
_TRACEBACK = b"Traceback (most recent call last):"
_OF_A_PROCESS = re.compile(r"Process \S+:$")  # multiprocessing's heading for an exception that ended one
_WRAPPED = re.compile(r"\S+ noticed that process rank (?!.*\)\.$)|Error in .* :$")  # by Open MPI and R
_OF_R = re.compile(r"Error in .* : |Error: cannot allocate vector|there is no package called ")
_R_ERROR = re.compile(r"Error(?: in |: )")
MONITORS = ("sleep", "watch", "tail", "top", "vmstat", "iostat", "nvidia-smi")
_KILLED_MONITOR = re.compile(rf".*\d Killed +(?:\( *)?(?:{'|'.join(MONITORS)}|while (?:true|:);) ")
SURVIVED = f"{_BESIDE_THE_SCRIPT.pattern}|{_KILLED_MONITOR.pattern}"
_OF_AN_ERROR = b"""error,fatal,fail,abort,exception,cannot,can't,could not,couldn't,unable,invalid,denied,killed,panic\
,no such,not found,not exist,exceeded,insufficient,not enough,out of memory,too many,illegal,interrupt""".split(b",")
_NOT_AN_ERROR = re.compile(
    r"srun: (?!error: (?!\S+ tasks? ))|slurmkit: |(?:.*stepd\S*: )?error:(?:$| \*\*\* )"  # passed on by Slurm
    r'|\s+(?:File "|at |raise |except )'  # a traceback's frames
    r"|\W*(?:set|see|for more|please|website) "  # where to find help
    r"|.*(?:\b(?:no|0|without) (?:errors?|fail)|\b(?:errors?|failed|failures?)(?: rate)?\W+[\d.e+-]+(?:$|[,%]))",
    re.I,
)
_LOW_LEVEL = re.compile(r"\[(?i:warn(?:ing)?|info|debug)\]|\b(?:WARN(?:ING)?|INFO|DEBUG)\b|Warning: |^[IW]\d{4} ")
_MOST_ERROR_LIKE = 20  # lines for each word
_NEARBY_BYTES = 4000
_EVERY_BYTE = bytes(range(256))


class Message(NamedTuple):
    failure: Failure
    line: str
    offset: int
    is_fatal: bool
    """False where the program may have dealt with it."""
    signal: int = 0
    job_id: int | None = None
    """Of the script that the shell names."""
    path: str = ""
    line_number: int = 0
    rest: str = ""
    """The next line, if the message goes on there."""
    is_raised: bool = False
    """Whether it ends a traceback."""

    @property
    def whole(self) -> str:
        return f"{self.line} {self.rest}".rstrip()

    @property
    def is_vague(self) -> bool:
        return self.failure in _VAGUE

    @property
    def is_of_a_launcher(self) -> bool:
        """Whether it says only that a program which Python started has failed."""
        return bool(_OF_A_LAUNCHER.match(self.line))

    @property
    def status(self) -> int | None:
        """The exit status that this failure gives, where that is known."""
        return 1 if self.is_raised else 127 if self.line.endswith("command not found") else None

    @property
    def is_of_a_step(self) -> bool:
        return bool(_compiled(FROM_SRUN).match(self.line))


def fatal_lines() -> list[tuple[tuple[bytes, ...], str]]:
    """List the needles and the pattern of each whole line that may show a crash. The plugin looks for these."""
    before = f"(?:{_UNFINISHED_BAR.pattern[1:]})?{_LABELS.pattern[1:]}\\s*"
    rows = [(row.needles, row.pattern) for row in FAILURES.values() if row.is_fatal]
    rows += [((_TRACEBACK,), r".*Traceback \(most"), ((b"noticed that",), _WRAPPED.pattern)]
    rows += [(FAILURES["signal"].needles, rf".*(?:\S: line \d+: +\d+ |{FROM_SRUN})(?:{ANY_SIGNAL})")]
    rows += [((b"not found", b"Exited with"), rf".*(?:/slurm_script: line \d+: .* not found$|{FROM_SRUN}Exited with)")]
    return [(needles, f"{before}(?:{pattern})") for needles, pattern in rows]


def _decoded(line: bytes, keeps_labels: bool = False) -> str:
    text = line[:LONGEST_MESSAGE].decode(errors="replace").rstrip()
    if keeps_labels:
        return text
    text = _UNFINISHED_BAR.sub("", text, count=1) if "%|" in text else text
    if (": line " in text or "slurm_script: " in text or "srun: error: " in text) and not _ASIDE.match(text):
        text = _UNFINISHED_LINE.sub("", text, count=1)
    return _LABELS.sub("", text, count=1)


def lines_with(text: bytes, needle: bytes, keeps_labels: bool = False) -> Iterator[tuple[int, str]]:
    """Yield each line that has the needle, the last first, with its offset."""
    end = len(text)
    for _ in range(MOST_ALIKE):
        if (at := text.rfind(needle, 0, end)) < 0:
            return
        end = text.rfind(b"\n", 0, at) + 1
        start = end if at - end < LONGEST_MESSAGE - len(needle) else at - LONGEST_MESSAGE // 2  # as after many dots
        yield end, _decoded(text[start : start + LONGEST_MESSAGE].partition(b"\n")[0], keeps_labels)


def error_like_lines(text: bytes) -> list[str]:
    """List the lines that have an error's words, the last first. Only a job that failed may be judged by them."""
    lowered = text.lower()
    found = (islice(lines_with(lowered, word), _MOST_ERROR_LIKE) for word in _OF_AN_ERROR if word in lowered)
    offsets = sorted({offset for lines in found for offset, _ in lines}, reverse=True)
    whole = (text[at : at + LONGEST_MESSAGE].partition(b"\n")[0] for at in offsets)
    lines = (_decoded(line) for line in whole if not _LOW_LEVEL.search(_decoded(line, keeps_labels=True)))
    return [
        line.lstrip()
        for line in lines
        if not (_ASIDE.match(line) or _NOT_AN_ERROR.match(line) or _BESIDE_THE_SCRIPT.match(line))
    ]


def _line_before(text: bytes, offset: int) -> bytes:
    return text[max(offset - LONGEST_MESSAGE, 0) : offset].rstrip(b"\n").rpartition(b"\n")[2]


def _rest_of(text: bytes, offset: int, line: str) -> str:
    if not _WRAPPED.match(line):
        return ""
    return _decoded(text[offset : offset + _NEARBY_BYTES].partition(b"\n")[2].partition(b"\n")[0]).lstrip()


def _error_above(text: bytes, offset: int) -> tuple[int, str] | None:
    """Find the error at which R halted, with its offset."""
    start = max(offset - _NEARBY_BYTES, 0)
    lines = lines_with(text[start:offset], b"Error")
    return next(((start + at, line) for at, line in lines if _R_ERROR.match(line)), None)


def _was_survived(text: bytes, offset: int, line: str) -> bool:
    """Whether the line or those around it show that the work went on."""
    if _OF_R.match(line):
        halt = text.find(HALTED, offset, offset + _NEARBY_BYTES)
        return halt < 0 or (_error_above(text, halt) or (0, ""))[0] > offset
    if line.startswith("java.lang."):  # one that nothing caught follows "Exception in thread"
        return b"WARN" in _line_before(text, offset)
    return bool(_BESIDE_THE_SCRIPT.match(line) or (" Killed " in line and _KILLED_MONITOR.match(line)))


def _exceptions(text: bytes) -> dict[int, Message]:
    """Find the last line of each traceback, by its offset."""
    found, end = {}, len(text)
    for start, _ in lines_with(text, _TRACEBACK):
        header, *lines = text[start:end].split(b"\n", 2000)
        before = _line_before(text, start)
        # The traceback of an exception that was caught begins where that was, and a logger announces it.
        is_fatal = any(_OUTERMOST.match(_decoded(line)) for line in lines[:1])
        is_fatal &= not _LOGGED.search(before.decode(errors="replace"))
        is_fatal |= bool(_OF_A_PROCESS.match(_decoded(before)))
        offset, end = start + len(header) + 1, start
        for line in lines:
            if _EXCEPTION.match(words := _decoded(line)):
                found[offset] = Message(TRACEBACK, words, offset, is_fatal, is_raised=True)
                break
            offset += len(line) + 1
    return found


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern)


def _matches(failure: Failure, text: bytes, needle: bytes) -> Iterator[Message]:
    pattern = _compiled(failure.pattern)
    for offset, line in lines_with(text, needle, failure.needs_labels):
        rest = _rest_of(text, offset, line := line.lstrip())
        if (found := pattern.match(f"{line} {rest}" if rest else line)) and not _ASIDE.match(line):
            groups, script = found.groupdict(), _SCRIPT.match(line)
            number = SIGNALS.get(groups.get("name") or "") or int(groups.get("number") or 0)
            is_fatal = failure.is_fatal and not _was_survived(text, offset, found.string)
            if needle == HALTED and (error := _error_above(text, offset)):
                yield Message(failure, error[1], error[0], is_fatal, rest=_rest_of(text, *error))
            else:
                yield Message(failure, line, offset, is_fatal, number, int(script[1]) if script else None, rest=rest)


def _best(messages: Iterator[Message]) -> Message | None:
    """The first that is fatal, or else the first."""
    first = None
    for message in messages:
        if message.is_fatal or not message.failure.is_fatal:
            return message
        first = first or message
    return first


@functools.lru_cache(maxsize=256)
def _rows_without(absent: bytes) -> list[tuple[Failure, list[bytes]]]:
    """The rows, each with those of its needles that have none of these bytes. An array's outputs lack the same."""
    rows = ((row, [one for one in row.needles if one.translate(None, absent) == one]) for row in FAILURES.values())
    return [(row, needles) for row, needles in rows if needles]


def find_messages(text: bytes, job_id: int) -> list[Message]:
    """Find the last message of each kind, in the order in which they were printed."""
    exceptions = _exceptions(text)
    # A script that stops an srun of its own, such as a monitor, has it killed. A shell in it may report that.
    stops_steps = b"srun: forcing job termination" in text

    def as_meant(messages: Iterator[Message]) -> Iterator[Message]:
        for message in messages:
            is_caught = message.offset in exceptions and not exceptions[message.offset].is_fatal
            is_stopped = stops_steps and (message.signal == signal.SIGKILL or message.line.endswith("exit code 137"))
            if message.job_id in (None, job_id):
                message = message._replace(is_raised=message.offset in exceptions)  # noqa: PLW2901
                yield message._replace(is_fatal=False) if is_caught or is_stopped else message

    found: dict[int, Message] = {}
    for failure, possible in _rows_without(_EVERY_BYTE.translate(None, text)):
        if failure in _VAGUE and any(one.is_fatal for one in (*found.values(), *exceptions.values())):
            continue
        if failure in _ERRORS and (
            exceptions
            or any(one.failure in _ERRORS or (one.is_fatal and one.failure not in _VAGUE) for one in found.values())
        ):
            break
        if needles := [needle for needle in possible if needle in text]:
            messages = (one for needle in needles for one in _matches(failure, text, needle) if one.offset not in found)
            if message := _best(as_meant(messages)):
                # An error that a launcher's report of a failure follows is likely to be its cause.
                reports = (one for one in found.values() if one.failure in _VAGUE and not one.is_of_a_step)
                is_borne_out = failure in _ERRORS and any(one.offset > message.offset for one in reports)
                found[message.offset] = message._replace(is_fatal=True) if is_borne_out else message
    # A launcher's own traceback says only that its program failed.
    by_interest = sorted(exceptions.values(), key=lambda one: one.is_of_a_launcher)
    known = max((one.offset for one in found.values() if one.is_fatal and one.is_raised), default=-1)
    last = _best(one for one in by_interest if known < 0 or (one.is_fatal and one.offset > known))
    if last and not (found and last.is_of_a_launcher):
        found.setdefault(last.offset, last)
    return [found[offset] for offset in sorted(found)]
