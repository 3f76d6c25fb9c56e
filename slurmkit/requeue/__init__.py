"""Why a job was requeued: from bytes, to log records, to events, to attempts, to verdicts."""

from slurmkit.errors import SlurmkitError


class LogError(SlurmkitError):
    """A log cannot be read, or does not have the job."""
