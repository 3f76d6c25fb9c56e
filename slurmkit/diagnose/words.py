"""Counts, lists, times and amounts, as a sentence has them."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime, timedelta

from slurmkit.host.users import login_name

MOST_LISTED = 5
_NOUNS = {"cpu": "CPU", "node": "node", "gres/gpu": "GPU", "gpu": "GPU", "billing": "billing unit"}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(names: Sequence[str], conjunction: str = "and") -> str:
    if len(names) > MOST_LISTED:
        return f"{', '.join(names[:MOST_LISTED])} and {len(names) - MOST_LISTED:,} more"
    return f"{', '.join(names[:-1])} {conjunction} {names[-1]}" if len(names) > 1 else "".join(names)


def first_few(sentences: Sequence[str], noun: str) -> list[str]:
    """Keep the first few sentences, which are each about one `noun`, and count the rest."""
    left_out = len(sentences) - MOST_LISTED
    return [*sentences[:MOST_LISTED], f"There are {left_out:,} more such {noun}s."] if left_out > 1 else [*sentences]


def resource_noun(resource: str) -> str:
    """Name a TRES or a GRES, such as cpu, gres/gpu:a100 or license/matlab, as a sentence would."""
    name, _, kind = resource.partition(":")
    if name.startswith("license/"):
        return f"{resource.removeprefix('license/')} license"
    return f"{kind} {_NOUNS.get(name, name.removeprefix('gres/'))}".strip()


def memory(mib: int) -> str:
    """An amount that is asked for, granted or allowed. It is never rounded, as two may differ by little."""
    return f"{mib / 1024:.10g} GiB" if mib >= 1024 and not mib % 256 else f"{mib} MiB"


def amount(count: int, resource: str) -> str:
    """Word so much of a resource, such as "2 CPUs". Memory is given in MiB."""
    return f"{memory(count)} of memory" if resource == "mem" else counted(count, resource_noun(resource))


def span(length: timedelta) -> str:
    """Word a length of time in its two largest units."""
    seconds = max(int(length.total_seconds()), 0)
    parts: list[tuple[int, str]] = []
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if parts or seconds >= size:
            parts.append((seconds // size, unit))
            seconds %= size
    return " ".join(f"{count} {unit}" for count, unit in parts[:2] if count) or "0 s"


def moment(time: datetime, now: datetime) -> str:
    """Word a time on the local clock, with how far off it is."""
    distance = abs(time - now)
    if distance > timedelta(minutes=5):
        distance = timedelta(minutes=distance // timedelta(minutes=1))
    relative = f"in {span(distance)}" if time > now else f"{span(distance)} ago"
    return f"{time.astimezone():%Y-%m-%d %H:%M} ({relative})"


def user_name(user_id: int) -> str:
    return login_name(user_id) or f"the user with UID {user_id}"
