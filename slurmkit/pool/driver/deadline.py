"""What a pool knows of the end of a job that is to be requeued, and how long its tasks take."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Hashable

from slurmkit.errors import UNFINISHED
from slurmkit.pool.driver.delivery import last_line
from slurmkit.pool.driver.task import MOST_KINDS, Task
from slurmkit.pool.wire.messages import Results

TIMINGS = 15  # of each kind of task


class Deadline:
    """Whoever watches the job sets `at` and `withholds_errors`, and the pool keeps the rest.

    The dispatcher calls `on_failure` when it has lost workers, before their tasks are charged.
    """

    def __init__(self, on_failure: Callable[[], object]) -> None:
        self.on_failure = on_failure
        self.at = math.inf  # by `time.monotonic`, when tasks should have ended
        self.withholds_errors = False  # a task that the job's end has upset must not end the script
        self.withheld: list[BaseException] = []
        self.stuck_since: float | None = None  # nothing runs, and what is left cannot start
        self._seconds: dict[Hashable, deque[float]] = {}

    def withholds(self, outcome: Results | BaseException) -> bool:
        """Tell whether the outcome has errors that the script is not to see. Their calls run again in the next run."""
        if not isinstance(outcome, Results) or outcome.failures:
            self.on_failure()
        if not isinstance(outcome, Results):
            return self.withholds_errors
        endings = [last_line(failure.traceback) for failure in outcome.failures.values()]
        return bool(endings) and (self.withholds_errors or f"SystemExit: {UNFINISHED}" in endings)

    @property
    def unfinished(self) -> int:
        """How many tasks have exited with 75."""
        return sum(isinstance(error, SystemExit) and error.code == UNFINISHED for error in self.withheld)

    def learn(self, kind: Hashable, seconds: float) -> None:
        """Note how long one call of that kind took."""
        if len(self._seconds) > MOST_KINDS:
            self._seconds.clear()
        self._seconds.setdefault(kind, deque(maxlen=TIMINGS)).append(seconds)

    def admits(self, task: Task) -> bool:
        """Tell whether a task is likely to end in time. One of a kind that has not been timed is tried."""
        timings = self._seconds.get(task.kind)
        seconds = sorted(timings)[len(timings) // 2] * (task.chunksize or 1) if timings else 0.0
        return time.monotonic() + seconds < self.at
