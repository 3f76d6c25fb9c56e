"""Why workers were lost: a kind for the pool to act on, and a text for the user."""

from __future__ import annotations

import enum
from typing import NamedTuple


class Kind(enum.Enum):
    EXITED = enum.auto()
    KILLED = enum.auto()  # by a signal, and nobody has said why
    UNRESPONSIVE = enum.auto()
    RELEASED = enum.auto()  # by the pool itself
    # Only Slurm, a cgroup or the pool's own kill gives one of the rest, and never an exit status.
    OUT_OF_MEMORY = enum.auto()
    TIME_LIMIT = enum.auto()
    TOO_LONG = enum.auto()  # a time limit, when a fresh job would give the running batches no more time
    PREEMPTED = enum.auto()
    CANCELLED = enum.auto()
    NODE_FAILED = enum.auto()


class Cause(NamedTuple):
    kind: Kind
    text: str  # to follow the name of what was lost, as in "was preempted"


RELEASED = Cause(Kind.RELEASED, "was released")
OUT_OF_MEMORY = Cause(Kind.OUT_OF_MEMORY, "ran out of memory")
UNRESPONSIVE = Cause(Kind.UNRESPONSIVE, "stopped answering")
