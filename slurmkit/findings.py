"""What every check in slurmkit returns."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """Something that is wrong or wasteful, in a job, a script or a site's installation."""

    kind: str
    """A fixed name, for programs to compare."""
    message: str
    fix: str | None = None
    line: int | None = None
    """Only for a finding in a job script, as is `column`."""
    column: int | None = None
    level: str | None = None
    """One of error, warning and note. Outside a job script, only a note has one."""

    def to_dict(self) -> dict[str, str]:
        """The keys of the JSON reports, which leave out those that have no value."""
        return {key: value for key, value in vars(self).items() if value is not None}

    def __str__(self) -> str:
        return f"{self.message} {self.fix}" if self.fix else self.message
