"""Job ids: `12`, the array task `12_3`, and the heterogeneous component `12+1`."""

import re

from slurmkit.notation import bad_value

_FIRST_RESERVED = 0xFFFFFFF0


def parse_job_id(value: object) -> str:
    """Without leading zeros."""
    text = str(value) if isinstance(value, str) or (type(value) is int and abs(value) < 1 << 63) else ""
    match = re.fullmatch(r"(\d{1,10})(?:([_+])(\d{1,10}))?", text.strip(), re.A)
    if not match or not 0 < int(match[1]) < _FIRST_RESERVED:
        raise bad_value(value, "is not a job id; write it like 1234, 1234_5 or 1234+1")
    return f"{int(match[1])}{match[2]}{int(match[3])}" if match[2] else str(int(match[1]))


def leading_id(job_id: str) -> int:
    """The id of the whole array or heterogeneous job."""
    return int(re.split(r"[_+]", job_id)[0])
