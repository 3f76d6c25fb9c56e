"""Counts that users give to slurmkit's own functions."""

import operator

from slurmkit.errors import BadValueError
from slurmkit.escaping import quoted


def checked_count(value: object, name: str, least: int) -> int:
    """Return `value` as an int, NumPy's included, or raise an error that blames the argument `name`."""
    try:
        count = operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        count = least - 1
    if count < least or isinstance(value, bool):
        raise BadValueError(f"{name}={quoted(value)} must be a whole number of {least} or more")
    return count
