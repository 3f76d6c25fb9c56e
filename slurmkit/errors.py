class SlurmkitError(Exception):
    """The base of every error that slurmkit raises."""


class BadValueError(SlurmkitError, ValueError):
    """An argument, or text in one of Slurm's notations, that cannot be used."""


class SlurmCommandError(SlurmkitError):
    """One of Slurm's commands is missing, failed or did not answer in time."""


def printable(text: str) -> str:
    """Someone else's text with control characters spelled out, so that a terminal shows it and obeys none of it."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def quoted(value: object) -> str:
    """Someone else's value, made short and safe to print in a message."""
    try:
        shown = repr(value)
    except ValueError:  # an int with thousands of digits
        return "a huge number"
    return shown if len(shown) <= 60 else f"{shown[:50]}...{shown[-7:]}"
