"""One line of a log, without the prefixes of Slurm's LogTimeFormat, syslog, journalctl, grep or a mail client."""

from __future__ import annotations

import calendar
import re
import time
from dataclasses import dataclass

_MONTHS = "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split()
_CLOCK = r"(?P<h>\d\d):(?P<m>\d\d):(?P<s>\d\d)(?:[.,](?P<part>\d{1,9}))?"
_ISO = re.compile(rf"(?P<year>\d{{4}})-(?P<month>\d\d)-(?P<day>\d\d)[T ]{_CLOCK}(?P<zone>Z| UTC|[+-]\d\d:?\d\d)?", re.A)
_SHORT = re.compile(rf"(?P<month>{'|'.join(_MONTHS)}) +(?P<day>\d\d?) {_CLOCK}", re.A)
_UNIX = re.compile(r"(?P<unix>1\d{9}\.\d{6})", re.A)
# What may stand before a time: quoting, grep's file name and line number, a syslog priority, a weekday, a bracket.
_LEAD = re.compile(
    r"[\ufeff\0>|\s]*(?:(?:[\w./-]*[A-Za-z][\w./-]*:)?(?:\d+:)?(?=\[|\d{4}-|[A-Z][a-z]{2} ))?"
    r"(?:<\d+>1? ?)?(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun) )?(\[?)",
    re.A,
)
_SYSLOG = re.compile(r"(?:[A-Z]{2,5} )?(\S+) slurm\w+(?:-\S+?)?(?:\[\d+\]:|:| \d+ \S+ -) ", re.A)
_TICKS = re.compile(r"\[ *[\d.]+\] (?!sending REQUEST|done with|error: \*\*\*)", re.A)
_QUOTING = re.compile(r"[\ufeff\0>|\s]*")
_COLOUR = re.compile(rb"\x1b\[[0-9;:]{0,40}[mK]")
# In UTF-8, and then in the one byte of Latin-1 and Windows-1252.
_NO_BREAK_SPACE = re.compile(rb"\xc2\xa0|\xe2\x80[\x87\xaf]|\xa0(?<![\x80-\xff]\xa0)")


@dataclass
class Record:
    file: str
    line: int
    text: str
    """As in the file, with wrapped lines joined."""
    message: str
    wall: float | None = None
    """The time on its writer's clock, as seconds since 1970 as if that clock were in UTC."""
    zone: int | None = None
    """Seconds east of UTC, if the log says."""
    has_year: bool = True
    host: str | None = None


def as_written(block: bytes) -> bytes:
    """Strip what a terminal, a web page or a mail client adds to pasted lines."""
    if b"\x1b" in block:
        block = _COLOUR.sub(b"", block)
    return block if block.isascii() else _NO_BREAK_SPACE.sub(b" ", block)


def without_quoting(text: str) -> str:
    return _QUOTING.sub("", text, count=1).rstrip()


def _take_time(text: str) -> tuple[re.Match[str] | None, str]:
    lead = _LEAD.match(text)
    assert lead
    for pattern in (_ISO, _SHORT, _UNIX):
        if found := pattern.match(text, lead.end()):
            rest = text[found.end() :]
            return found, (rest.partition("]")[2] if lead[1] else rest.removeprefix("]")).lstrip()
    return None, text


def has_time(text: str) -> bool:
    return _take_time(text)[0] is not None or bool(_TICKS.match(without_quoting(text)))


def in_year_nearest(wall: float, reference: float) -> float:
    """Move a time that has no year into the year nearest to `reference`."""
    _, *rest = time.gmtime(wall)[:6]
    year = time.gmtime(reference).tm_year
    years = (calendar.timegm((year + shift, *rest)) + wall % 1 for shift in (-1, 0, 1))
    return min(years, key=lambda candidate: abs(candidate - reference))


def _set_time(record: Record, found: re.Match[str], modified: float) -> None:
    fields = found.groupdict()
    if "unix" in fields:
        record.wall, record.zone = float(fields["unix"]), 0
        return
    month = _MONTHS.index(fields["month"]) + 1 if "year" not in fields else int(fields["month"])
    year, part = int(fields.get("year", 2000)), fields["part"] or "0"
    if not (1 <= month <= 12 and 1970 < year < 9000):
        return
    wall = float(calendar.timegm((year, month, *(int(fields[name]) for name in ("day", "h", "m", "s")))))
    # thread_id prints microseconds without leading zeros.
    wall += int(part) / 1e6 if "year" not in fields and len(part) <= 6 else float(f"0.{part}")
    record.has_year = "year" in fields
    record.wall = wall if record.has_year else in_year_nearest(wall, modified - 180 * 86400)
    if zone := (fields.get("zone") or "").replace(":", ""):
        seconds = int(zone[1:3]) * 3600 + int(zone[3:]) * 60 if zone[0] in "+-" else 0  # else Z or UTC
        record.zone = -seconds if zone[0] == "-" else seconds


def parse_record(file: str, line: int, text: str, modified: float) -> Record:
    """Split a line into its time, host and message.

    `modified` is when the file was last written, which gives a year to times that have none.
    """
    record = Record(file, line, without_quoting(text), "")
    outer, rest = _take_time(text)
    if not outer:
        rest = _TICKS.sub("", record.text, count=1) if _TICKS.match(record.text) else record.text
    if syslog := _SYSLOG.match(rest):
        record.host, rest = syslog[1].partition(".")[0], rest[syslog.end() :]
    # A daemon in the foreground writes its own time inside the journal's.
    inner, record.message = _take_time(rest)
    if found := inner or outer:
        _set_time(record, found, modified)
    return record
