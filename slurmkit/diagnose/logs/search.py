"""Finding the few lines that matter in logs of any size. Only blocks of bytes are searched; only hits are parsed."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator

from slurmkit.diagnose.logs import LogError, events
from slurmkit.diagnose.logs.events import Event
from slurmkit.diagnose.logs.lines import has_time, parse_record, without_quoting
from slurmkit.diagnose.logs.logfile import LogFile
from slurmkit.host import native_library

Finder = Callable[[bytes], Iterable[int]]

LONGEST_RECORD = 2000
MOST_WRAPS = 4
WIDEST_MAIL = 100
NEARBY_BLOCKS = 8
_OF_CONTROLLER = b"_slurm_rpc_"
_ANY_JOB = re.compile(rb"[= \[(\n](\d{1,10})(?![\d:-])")


def find_first(block: bytes, needle: bytes) -> int:
    if library := native_library():
        return int(library.sk_find(block, len(block), needle, len(needle)))
    return block.find(needle)


def count_lines(block: bytes) -> int:
    if library := native_library():
        return int(library.sk_count_lines(block, len(block)))
    return block.count(b"\n")


def find_text(*needles: bytes) -> Finder:
    def find(block: bytes) -> Iterator[int]:
        for needle in needles:
            at = find_first(block, needle)
            while at >= 0:
                yield at
                at = block.find(needle, at + 1)

    return find


def find_jobs(ids: Collection[int]) -> Finder:
    wanted = {b"%d" % job_id for job_id in ids}
    if len(wanted) > 3:
        return lambda block: (found.start(1) for found in _ANY_JOB.finditer(block) if found[1] in wanted)
    # A short id is also in most lines' times, so a pattern must tell them apart before Python sees each.
    patterns = [re.compile(rb"%s(?<![\d:.T-]%s)(?![\d:-])" % (digits, digits)) for digits in wanted]
    return lambda block: (
        found.start()
        for digits, pattern in zip(wanted, patterns)
        if (first := find_first(block, digits)) >= 0
        for found in pattern.finditer(block, first)
    )


def _line_at(block: bytes, at: int) -> tuple[int, int, str]:
    start, end = block.rfind(b"\n", 0, at) + 1, block.find(b"\n", at)
    text = block[start : min(end, start + LONGEST_RECORD * 8)].lstrip(b"\0")[:LONGEST_RECORD]
    return start, end, text.decode(errors="replace").rstrip()


def _continues(block: bytes, before: str, at: int, text: str) -> bool:
    """Whether a mail client broke `before` here: it was full, as the longest log line nearby shows."""
    words = without_quoting(text).split()
    if not words or not 20 <= len(before) <= WIDEST_MAIL or has_time(text):
        return False
    nearby = block[max(at - 2000, 0) : at + 2000].decode(errors="replace").splitlines()
    width = max((len(line.rstrip()) for line in nearby if len(line) <= WIDEST_MAIL and has_time(line)), default=0)
    return len(before) + 1 + len(words[0]) > width


def _record_from(block: bytes, at: int) -> tuple[int, int, str]:
    start, end, text = _line_at(block, at)
    last = text
    for _ in range(MOST_WRAPS if len(text) <= WIDEST_MAIL and has_time(text) else 0):
        if end + 1 == len(block):
            break
        _, next_end, following = _line_at(block, end + 1)
        if not _continues(block, last, end, following):
            break
        end, last, text = next_end, following, f"{text} {without_quoting(following)}"
    return start, end, text


def _record_around(block: bytes, at: int) -> tuple[int, str]:
    start, _, text = _line_at(block, at)
    earlier = start
    for _ in range(MOST_WRAPS):
        if has_time(text) or not earlier:
            break
        earlier, _, text = _line_at(block, earlier - 1)
    first, end, joined = _record_from(block, earlier)
    return (first, joined) if end >= at else (start, _line_at(block, at)[2])


def _events_in(log: LogFile, block: bytes, line: int, hits: Iterable[int]) -> Iterator[Event]:
    counted = 0
    for start, text in sorted(dict(_record_around(block, at) for at in hits).items()):
        line, counted = line + block.count(b"\n", counted, start), start
        yield events.classify(parse_record(log.name, line, text, log.modified))


def search(log: LogFile, find: Finder, *, with_nodes: bool = True) -> list[Event]:
    """The events that `find` points at, and the lines about nodes and other requeues that stand near them.

    Looking for those everywhere would take a pass over the log for each wording. They matter only when they are close
    in time to a line about the job, so they are close to it in its file, or at the edge of the next or previous file.
    The one exception is a login environment that failed to load: that node's log may have no line about the job.
    """
    find_nearby = find_text(*events.NODE_NEEDLES, events.LOGIN_NEEDLE, b"Requeuing ")
    find_logins = find_text(events.LOGIN_NEEDLE)
    found: dict[int, Event] = {}
    recent: deque[tuple[bytes, int]] = deque(maxlen=NEARBY_BLOCKS + 1)
    line, ahead = 1, 1

    def look_nearby() -> None:
        while recent and with_nodes:
            block, first_line = recent.popleft()
            for event in _events_in(log, block, first_line, find_nearby(block)):
                found.setdefault(event.record.line, event)

    for block in log.blocks():
        recent.append((block, line))
        for event in _events_in(log, block, line, find(block)):
            found[event.record.line], ahead = event, NEARBY_BLOCKS + 1
        if with_nodes and block.find(_OF_CONTROLLER, 0, 1 << 14) < 0:
            found |= {event.record.line: event for event in _events_in(log, block, line, find_logins(block))}
        if ahead:
            look_nearby()
            ahead -= 1
        line += count_lines(block)
    look_nearby()
    if not found and log.starts_like_binary:
        raise LogError(f"{log.name} is binary, not a log; give it as text, or compressed by gzip, xz, bzip2 or zstd")
    return [found[number] for number in sorted(found)]
