class SlurmkitError(Exception):
    """The base of every error that slurmkit raises."""


class BadValueError(SlurmkitError, ValueError):
    """An argument, or text in one of Slurm's notations, that cannot be used."""


def quoted(value: object) -> str:
    """Someone else's value, made short and safe to print in a message."""
    try:
        shown = repr(value)
    except ValueError:  # an int with thousands of digits
        return "a huge number"
    return shown if len(shown) <= 60 else f"{shown[:50]}...{shown[-7:]}"
