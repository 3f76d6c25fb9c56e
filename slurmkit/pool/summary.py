"""What a pool did, and what that cost."""

from __future__ import annotations

import dataclasses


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

    def to_dict(self) -> dict[str, float]:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        share = f" ({self.cpu_seconds_used / self.cpu_seconds_held:.0%})" if self.cpu_seconds_held else ""
        reused = f", reused: {self.reused}" if self.reused else ""
        return (
            f"tasks: {self.tasks}{reused}, failed: {self.failed}, retries: {self.retries}; "
            f"CPU time: {self.cpu_seconds_held:.1f} s held, {self.cpu_seconds_used:.1f} s used{share}"
        )
