"""What the driver, an agent and a worker say to each other."""

from __future__ import annotations

from typing import NamedTuple, Union

from slurmkit.pool.wire.blocks import Copy, TaskPickle
from slurmkit.pool.wire.log_records import LoggerSettings, Record
from slurmkit.pool.wire.payload import Pickled, Pieces

NO_POSITION = -1  # a worker is not inside any task
INITIALIZING = -2


class WorkerSettings(NamedTuple):
    """The first message to a worker."""

    argv: list[str]
    ignores_warning_signals: bool


class Calls(NamedTuple):
    """Submitted tasks. Each is pickled apart, so that none sees what another does to its arguments."""

    calls: list[tuple[TaskPickle, TaskPickle | None]]  # a function and its arguments, unless it holds those itself


class Items(NamedTuple):
    """Part of a `map`: one function, to be called on each of some items."""

    function: TaskPickle
    items: TaskPickle
    star: bool  # each item is a tuple of arguments
    is_chunk: bool  # the user chose its size, and it counts as one task in the life of a process


class Setup(NamedTuple):
    """For all of an agent's workers, before the first batch."""

    first_index: int  # among the workers on its node, which may have other agents
    initializer: TaskPickle | None
    blocks: list[int]  # the initializer's
    max_tasks: int | None  # for each process
    timeout_seconds: float | None


class Keep(NamedTuple):
    """A block, for the agent to keep until it is dropped."""

    number: int
    data: Copy | Pieces


class Drop(NamedTuple):
    numbers: list[int]


class Run(NamedTuple):
    """Start a batch."""

    worker: int
    tasks: Calls | Items
    patience_seconds: float | None  # after this long, tasks that have not begun are handed back
    loggers: dict[str, LoggerSettings]
    blocks: list[int]


class Work(NamedTuple):
    """A batch, as an agent gives it to a worker."""

    run: Run
    blocks: dict[int, Pieces | None]  # a descriptor follows the message for each None
    most_tasks: int | None  # the rest are handed back
    setup: Setup | None  # with a process's first batch


class Continue(NamedTuple):
    """The driver has dealt with a reply that was not final. A task that prints faster than that has to wait."""

    worker: int


class Stop(NamedTuple):
    """Kill the worker's task, and the programs that it started."""

    worker: int


WorkerOrder = Union[Run, Continue, Stop]
Order = Union[WorkerOrder, Setup, Keep, Drop]


class Failure(NamedTuple):
    exception: Pickled
    traceback: str


class Results(NamedTuple):
    """The outcomes of a batch's next tasks."""

    values: list[Pickled] | Pickled  # one for each of some Calls, or all of some Items as far as the first failure
    length: int
    failures: dict[int, Failure]  # by position among these
    kept: int  # how many of the batch's tasks, from its first, this worker answers for
    final: bool
    seconds: float
    cpu_seconds: float

    @property
    def size_bytes(self) -> int:
        return sum(map(len, self.values)) if isinstance(self.values, list) else len(self.values)


class Unreadable(NamedTuple):
    """The worker could not unpickle some Items, so none of them ran."""

    failure: Failure
    function_is_at_fault: bool


class Death(NamedTuple):
    cause: str
    position: int  # in the batch, of the task that was running


class FailedStart(NamedTuple):
    """The worker's process ended before it could take a batch."""

    cause: str


class TimedOut(NamedTuple):
    """The task at this position was killed with its process. Those before it have been reported."""

    position: int


class FailedInitializer(NamedTuple):
    traceback: str


Outcome = Union[Results, Unreadable, Death, FailedStart, TimedOut, FailedInitializer]


def is_final(outcome: Outcome) -> bool:
    return outcome.final if isinstance(outcome, Results) else True


class Reply(NamedTuple):
    """Each `Run` and `Continue` gets one reply. The output in it came before the outcomes."""

    worker: int
    stdout: bytes
    stderr: bytes
    records: list[Record]
    outcomes: list[Outcome]

    @property
    def final(self) -> bool:
        return bool(self.outcomes) and is_final(self.outcomes[-1])


class Close(NamedTuple):
    """Let the workers end as programs do, with their files flushed. The agent answers with a `Closed`."""


class Closed(NamedTuple):
    last_output: list[Reply]


class Greeting(NamedTuple):
    """An agent's first message."""

    node: str
    workers: int
    cpus: int
    age_seconds: float  # not a time, since clocks differ between nodes
    seconds_left: float | None  # to its job
    shortage: str  # why it has fewer workers than its CPUs allow, if the user should know
    memory_bytes: int
