"""Why a job waits, as fields, and the sentences that all verdicts on pending jobs share."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime, timedelta

from slurmkit.diagnose import words
from slurmkit.diagnose.verdict import Limit, Verdict
from slurmkit.model.job import Job
from slurmkit.model.next_steps import NextStep

# The values of never_starts, the most hopeful first, each with what it says.
OUTLOOKS = {
    False: "It will start by itself.",
    None: "Whether waiting helps is not known.",
    True: "Waiting will not help.",
}
_FOR_EVER = timedelta(days=300)  # Slurm takes a job with no time limit to end in a year


def hopelessness(never_starts: bool | None) -> int:
    """A sort key that puts the most hopeful first."""
    return list(OUTLOOKS).index(never_starts)


@dataclass
class Wait:
    """What keeps a job pending. It becomes a sentence only in `verdict`."""

    kind: str
    because: str  # follows "Job 12 waits because"
    never_starts: bool | None
    outlook: str = ""  # whether waiting helps, where never_starts alone cannot say
    next_obstacle: str = ""
    never_starts_then: bool | None = False  # as never_starts, for the next obstacle
    evidence: list[str] = field(default_factory=list)
    next_steps: list[NextStep] = field(default_factory=list)
    limit: Limit | None = None
    causes: list[str] = field(default_factory=list)

    @property
    def said_outlook(self) -> str:
        return self.outlook or OUTLOOKS[self.never_starts]

    def verdict(self, job: Job) -> Verdict:
        summary = f"Job {job.display_id} waits because {self.because}. {self.said_outlook}"
        if self.next_obstacle:
            summary += f" But {self.next_obstacle}, so it will then wait for that."
        never_starts = max(self.never_starts, self.never_starts_then, key=hopelessness)
        return Verdict(self.kind, summary, self.evidence, self.next_steps, never_starts, self.limit, causes=self.causes)


def is_foreseeable(time: datetime, now: datetime) -> bool:
    return time - now < _FOR_EVER


def estimate(job: Job, now: datetime) -> str:
    start = job.start_time
    if start and start > now and is_foreseeable(start, now):
        return f"Slurm expects it to start at {words.moment(start, now)}."
    return "It will start by itself, but Slurm has no estimate of when."


def holds(other: Job, what: str, now: datetime) -> str:
    """A sentence that says that another job has `what`, and until when."""
    end = other.end_time if other.state != "PENDING" else None
    until = f", at most until {words.moment(end, now)}" if end and is_foreseeable(end, now) else ""
    return f"Job {other.display_id} of {other.user} {what}{until}."
