"""Slurm's and Linux's little languages."""

MOST_NODES = 1 << 20  # several times the largest cluster; keeps a damaged variable from filling memory


def bad_value(value: object, complaint: str) -> Exception:
    """Make a BadValueError. The imports are in here because cpus() loads this package, and seldom needs them."""
    from slurmkit.errors import BadValueError
    from slurmkit.escaping import quoted

    return BadValueError(f"{quoted(value)} {complaint}")


def whole_number(text: str) -> "int | None":
    """Read 1 to 18 plain digits. `int` alone would also take signs, underscores and other scripts' digits."""
    return int(text) if text.isascii() and text.isdigit() and len(text) <= 18 else None
