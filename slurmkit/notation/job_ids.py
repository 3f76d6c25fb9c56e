"""Job ids: `12`, the array task `12_3`, and the heterogeneous component `12+1`."""

import re

from slurmkit.notation import bad_value

NO_TASK = 4294967294  # Slurm's task id for what is no task of an array
_FIRST_RESERVED = 0xFFFFFFF0


def parse_job_id(value: object) -> str:
    """Check a job's id, and return it without leading zeros."""
    text = str(value) if isinstance(value, str) or (type(value) is int and abs(value) < 1 << 63) else ""
    match = re.fullmatch(r"(\d{1,10})(?:([_+])(\d{1,10}))?", text.strip(), re.A)
    if not match or not 0 < int(match[1]) < _FIRST_RESERVED:
        raise bad_value(value, "is not a job id; write it like 1234, 1234_5 or 1234+1")
    return f"{int(match[1])}{match[2]}{int(match[3])}" if match[2] else str(int(match[1]))


def parse_pasted_job_id(text: str) -> str:
    """Read an id as squeue and sacct print one too: `12_[3-9]` stands for its whole array, and `12.0` for its job."""
    return parse_job_id(re.sub(r"(?<=\d)(_\[[\d,:%-]+]|\.(\d+|batch|extern))$", "", text))


def leading_id(job_id: str) -> int:
    """Return the id of the whole array or heterogeneous job."""
    return int(re.split(r"[_+]", job_id)[0])


def parse_task_ids(text: str) -> list[int]:
    """Read the task ids of an array, as in `1,4-10:2%3`."""
    ids: list[int] = []
    for first, last, step in re.findall(r"(?:^|,)(\d{1,10})(?:-(\d{1,7})(?::([1-9]\d{0,6}))?)?", text, re.A):
        ids += range(int(first), int(last or first) + 1, int(step or 1))
    return ids


def task_ids_of(name: str) -> list[int]:
    """Return the task ids in 12_3 or 12_[4-9%2]. Empty for a job that is not of an array."""
    return parse_task_ids(name.partition("_")[2].lstrip("["))
