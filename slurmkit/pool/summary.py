"""What a pool did, and what that cost."""

from __future__ import annotations

import dataclasses
from typing import Any

from slurmkit.escaping import printable
from slurmkit.notation.sizes import format_bytes_briefly

FUNCTIONS_SHOWN = 3


@dataclasses.dataclass
class Summary:
    tasks: int = 0
    """Tasks that ended with a result or an error. Each item of a `map` is one."""
    failed: int = 0
    retries: int = 0
    cpu_seconds_held: float = 0.0
    """The workers' CPUs, times how long the pool had them."""
    cpu_seconds_used: float = 0.0
    """By tasks, and by the processes that they waited for."""
    reused: int = 0
    """Results that came from the journal. They are not among `tasks`."""
    peak_bytes: dict[str, int] = dataclasses.field(default_factory=dict)
    """By function, the largest first: the most memory that a worker and its programs held while they ran it."""
    suggested_memory: str | None = None
    """The `--mem` that keeps all of a node's workers busy with such tasks, or with "jobs" holds the largest."""

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        share = f" ({self.cpu_seconds_used / self.cpu_seconds_held:.0%})" if self.cpu_seconds_held else ""
        reused = f", reused: {self.reused}" if self.reused else ""
        peaks = [f"{printable(name)} {format_bytes_briefly(size)}" for name, size in self.peak_bytes.items()]
        memory = f"; peak memory: {', '.join(peaks[:FUNCTIONS_SHOWN])}" if peaks else ""
        advice = f"; next time ask for --mem={self.suggested_memory}" if self.suggested_memory else ""
        return (
            f"tasks: {self.tasks}{reused}, failed: {self.failed}, retries: {self.retries}; "
            f"CPU time: {self.cpu_seconds_held:.1f} s held, {self.cpu_seconds_used:.1f} s used{share}{memory}{advice}"
        )
