"""Reading the daemons' logs: from bytes, to blocks of lines, to records, to events."""

from slurmkit.errors import SlurmkitError


class LogError(SlurmkitError):
    """A log cannot be read, or does not have the job."""

    def __init__(self, *sentences: str) -> None:
        super().__init__(" ".join(sentences))
