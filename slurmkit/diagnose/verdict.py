"""The answer that `slurmkit why` gives first. The fields are its JSON keys."""

from __future__ import annotations

from dataclasses import dataclass, field

from slurmkit.model.next_steps import NextStep

WITH_STATUS_0 = "with exit status 0."


class Unread(str):
    """Evidence that says what was not read, and so may hide a failure. A verdict on many jobs passes it on."""


class Citation(str):
    """Evidence that is a line of a file, and so is shown unbroken."""

    @classmethod
    def of(cls, file: str, line: int, text: str) -> Citation:
        """Cite a line of a file. `line` is 0 if it is not known."""
        return cls(f"{file}:{line}: {text}" if line else f"{file}: {text}")


@dataclass
class Limit:
    name: str
    """As sacctmgr has it, such as GrpTRES or MaxJobsPerUser."""
    owner: str | None
    owner_kind: str | None
    resource: str | None
    unit: str | None
    allowed: int | None
    used: int | None
    requested: int | None
    jobs: list[str] = field(default_factory=list)


@dataclass
class Output:
    path: str
    last_lines: list[str]


@dataclass
class TaskGroup:
    """The tasks of an array that have one verdict."""

    tasks: str
    count: int
    state: str
    kind: str
    summary: str
    """Of the group's first task."""
    causes: list[str]


@dataclass
class Verdict:
    kind: str
    summary: str
    evidence: list[str] = field(default_factory=list)
    next_steps: list[NextStep] = field(default_factory=list)
    never_starts: bool | None = None
    """True if only a change to the job or to the cluster's settings lets it start."""
    limit: Limit | None = None
    output: Output | None = None
    tasks: list[TaskGroup] = field(default_factory=list)
    rerun: str | None = None
    causes: list[str] = field(default_factory=list)
    """What lies behind the kind."""

    @property
    def has_doubt(self) -> bool:
        """Whether the job completed, and the summary has more to say than that."""
        return self.kind == "completed" and not self.summary.endswith(WITH_STATUS_0)

    @property
    def unread(self) -> list[str]:
        return [line for line in self.evidence if isinstance(line, Unread)]

    def add_causes(self, *causes: str) -> None:
        self.causes = list(dict.fromkeys([*self.causes, *causes]))
