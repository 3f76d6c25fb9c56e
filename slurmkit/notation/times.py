"""Lengths of time and moments, as Slurm and its users write them."""

from __future__ import annotations

import calendar
import math
import re
from datetime import datetime, timedelta, timezone

from slurmkit.notation import bad_value

NO_LIMIT_SECONDS = 365 * 86400  # after its start, where Slurm puts the end of a job that has no time limit
# No field has a limit: 00:120:00 is two hours. After days, the hours may be left out.
_DURATION = re.compile(r"(?:(\d+)-(?=\d|$)|(?=\d))(?:(\d+)(?::(\d+)(?::(\d+))?)?)?", re.A)
_UNLIMITED = ("-1", "infinite", "unlimited")
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def parse_duration(text: str) -> timedelta | None:
    """Read M, M:S, H:M:S, D-H, D-H:M or D-H:M:S as Slurm does. None for anything else, such as UNLIMITED."""
    if not (match := _DURATION.fullmatch(text)):
        return None
    days, first, second, third = match.groups()
    hours, minutes, seconds = (first, second, third) if days or third else (None, first, second)
    try:
        return timedelta(int(days or 0), int(hours or 0) * 3600 + int(minutes or 0) * 60 + int(seconds or 0))
    except (OverflowError, ValueError):  # millions of years
        return None


def is_unlimited(text: str) -> bool:
    """Tell whether this is one of Slurm's words for no time limit. A limit of 0 means the same."""
    return text.lower() in _UNLIMITED


def is_duration(text: str) -> bool:
    """Tell whether sbatch takes this as a time limit. It even takes negative days, which squeue shows as INVALID."""
    return is_unlimited(text) or bool(_DURATION.fullmatch(text) or re.fullmatch(r"-\d+", text, re.A))


def parse_spoken_duration(text: str) -> timedelta | None:
    """Read `2h`, `1h30m` or `1.5 days`, which Slurm does not take."""
    part = r"(\d{1,5}(?:\.\d{1,5})?) ?(s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?|w|weeks?)(?![a-z]) ?"
    if not re.fullmatch(f"(?:{part}){{1,4}}", text := text.lower(), re.A):
        return None
    return timedelta(seconds=sum(float(number) * _UNIT_SECONDS[unit[0]] for number, unit in re.findall(part, text)))


def real_limit(seconds: float | None) -> int | None:
    """Return a time limit in whole seconds, or None if it only stands for having none."""
    return int(seconds) if seconds and seconds > 0 and seconds != NO_LIMIT_SECONDS else None


def whole_minutes(duration: timedelta) -> int:
    """Round up to minutes, as Slurm does with a time limit."""
    return math.ceil(duration.total_seconds() / 60)


def format_duration(duration: timedelta) -> str:
    """Write a duration as Slurm takes it: 2:00:00 or 3-00:00:00."""
    hours, minutes, seconds = duration.seconds // 3600, duration.seconds // 60 % 60, duration.seconds % 60
    start = f"{duration.days}-{hours:02}" if duration.days else str(hours)
    return f"{start}:{minutes:02}:{seconds:02}"


def from_epoch(seconds: int | None) -> datetime | None:
    """Return the moment in UTC, or None for 0, which Slurm writes for a time that has not come."""
    return datetime.fromtimestamp(seconds, timezone.utc) if seconds else None


def parse_moment(text: str, now: datetime, *, end: bool = False) -> float:
    """Read `2026-03-01`, `2026-03-01T14:00` or `7d` (ago), as seconds since 1970 with the local clock for UTC.

    With `end`, it is the last instant of the day or second that the text names.
    """
    text = text.strip()
    if ago := re.fullmatch(r"(\d{1,4}) ?([smhdw])[a-z]*( ago)?", text, re.A):
        return calendar.timegm(now.timetuple()) - int(ago[1]) * _UNIT_SECONDS[ago[2]]
    try:
        start = calendar.timegm(datetime.fromisoformat(text).timetuple())
    except ValueError:
        raise bad_value(text, "is not like 2026-03-01, 2026-03-01T14:00 or 7d") from None
    length = _UNIT_SECONDS["d"] if len(text) == len("2026-03-01") else 1
    return start + length - 0.001 if end else start


def format_hours(hours: float) -> str:
    """Write an amount such as CPU hours, with decimals only while it is small."""
    return f"{hours:,.{2 if 0 < abs(hours) < 10 else 0}f}"
