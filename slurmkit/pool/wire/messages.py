"""What the driver, an agent and a worker say to each other."""

from __future__ import annotations

from typing import Any, NamedTuple, Union

from slurmkit.pool.causes import Cause
from slurmkit.pool.wire.blocks import Copy, TaskPickle
from slurmkit.pool.wire.payload import Pickled, Pieces

NO_POSITION = -1  # a worker is not inside any task
INITIALIZING = -2


class WorkerSettings(NamedTuple):
    """The first message to a worker."""

    ignores_warning_signals: bool


class LoggerSettings(NamedTuple):
    level: int
    propagate: bool
    has_handlers: bool


class ForwardedRecord(NamedTuple):
    fields: dict[str, Any]
    logger: str  # whose handlers it has reached
    served: list[tuple[str, str]]  # the handlers that this logger has in the worker too


class Surroundings(NamedTuple):
    """The driver's, when a task was submitted."""

    folder: str | None  # None if it has been deleted
    variables: dict[str, str | None]  # those that have changed since the pool was made; None if it is unset
    path: list[str]
    argv: list[str]
    reloads: dict[str, int]  # how often each module was reloaded, the latest last
    settings: dict[str, Any]  # by their names in `SETTINGS`


# Kinds of namespace. The first is a module of the user's, or a class or function of one, which a worker imports.
IMPORTED, SCOPE, CLASS, ENUM = range(4)


class Binding(NamedTuple):
    """A global, or the attributes of a class. Its times are on a clock that ticks at each change."""

    namespace: int
    name: str  # empty for all of a class's attributes
    changed: int  # when the driver last changed it
    version: int  # when the driver last changed anything that it is used with
    restored: int  # when the driver last did something to it that may have left it as it was


ClassName = tuple[str, str, bool]  # its module, its qualified name, and whether that module is the user's own
Registration = tuple[ClassName, ClassName]  # an abstract base class, and a class that is registered with it


class PackedScript(NamedTuple):
    """All that a task reaches by name, as it was when the task was submitted."""

    surroundings: Surroundings
    modules: list[str]  # to import
    namespaces: dict[int, tuple[int, bytes]]  # the kind of each, and a pickle of it with nothing in it yet
    bundles: list[tuple[list[Binding], TaskPickle]]  # bindings are pickled together if they share an object
    early: int  # how many of those can be loaded while the classes are still empty
    registrations: list[Registration]
    open_files: list[str]  # the real paths of those that the driver is writing to
    has_own_modules: bool  # that a worker may import


class PackedInitializer(NamedTuple):
    number: int
    script: PackedScript
    call: TaskPickle  # the function, and then its arguments


# How a function is called. Each page of a SUBMIT has one call's arguments, after its function if that can change.
ITEM, STAR, SUBMIT = range(3)
# How a page's items are pickled: one after another, or together if they are only numbers, text and containers.
EACH, LIST = range(2)
# Some arguments, the first and the end of those that are to be used, and how they are pickled.
Page = tuple[TaskPickle, int, int, int]


class Calls(NamedTuple):
    """The part of a batch that has one function and one script."""

    script_number: int
    script: PackedScript | bytes  # pickled, if it is small, since a worker mostly has it already
    initializer: PackedInitializer | None  # to run first, unless this process has done so
    function: TaskPickle
    function_number: int  # 0 if the function holds nothing that can change
    form: int
    pages: list[Page]


class Parent(NamedTuple):
    """What multiprocessing would give a child of the driver."""

    authkey: bytes
    resource_tracker: int | None
    descriptors: list[int]  # that one, and those of the queues and shared values in initargs


class Setup(NamedTuple):
    """For all of an agent's workers, before the first batch."""

    first_index: int  # among the workers on its node, which may have other agents
    initializer: PackedInitializer | None
    blocks: list[int]  # the initializer's
    max_tasks: int | None  # for each process
    parent: Parent | None  # None on another node


class Keep(NamedTuple):
    """A block, for the agent to keep until it is dropped."""

    number: int
    data: Copy | Pieces


class Drop(NamedTuple):
    numbers: list[int]


class Share(NamedTuple):
    """What a task has asked for, and its worker's process is told that it has."""

    cpus: int
    memory_bytes: int | None
    gpu_indexes: tuple[int, ...] | None  # among the node's; None for all of them


class Run(NamedTuple):
    """Start a batch."""

    worker: int
    calls: list[Calls]
    is_chunk: bool  # the user chose its size, and it counts as one task in the life of a process
    patience_seconds: float | None  # after this long, tasks that have not begun are handed back
    loggers: dict[str, LoggerSettings]
    blocks: list[int]
    timeout_seconds: float | None = None  # for each task
    share: Share | None = None  # None for the worker's own
    expected_bytes: int = 0  # of memory
    may_rerun: bool = True


class WorkerBatch(NamedTuple):
    """A batch, as an agent gives it to a worker.

    It travels as plain tuples, as its `Results` do, since pickling their classes takes longer than a short task does.
    """

    calls: list[Calls]
    worker: int
    patience_seconds: float | None
    loggers: dict[str, LoggerSettings]
    blocks: dict[int, Pieces | None]  # a descriptor follows the message for each None
    most_tasks: int | None  # the rest are handed back
    is_timed: bool
    setup: Setup | None  # with a process's first batch

    def to_tuple(self) -> tuple[Any, ...]:
        return list(map(tuple, self.calls)), *self[1:]

    @classmethod
    def from_tuple(cls, fields: tuple[Any, ...]) -> WorkerBatch:
        return cls(list(map(Calls._make, fields[0])), *fields[1:])


class Continue(NamedTuple):
    """The driver has dealt with a reply that was not final. A task that prints faster than that has to wait."""

    worker: int


class Stop(NamedTuple):
    """Kill the worker's task, and the programs that it started."""

    worker: int


class Warn(NamedTuple):
    """Send the pool's own warning to the running tasks."""

    signal: int


WorkerOrder = Union[Run, Continue, Stop]
Order = Union[WorkerOrder, Setup, Keep, Drop, Warn]


def class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


class TaskFailure(NamedTuple):
    exception: Pickled | str  # text is the message of a TransferError
    traceback: str
    classes: tuple[str, ...] = ()  # of what the task raised, by `class_name`


class Draw(NamedTuple):
    """Some of these tasks drew from a copy of one of the driver's random generators."""

    positions: range
    generator: int
    copy: bytes


class Results(NamedTuple):
    """The outcomes of a batch's next tasks. Positions count from the first of these."""

    length: int
    groups: list[tuple[list[int] | None, Pickled]]  # lists of values, with their positions unless they have them all
    singles: dict[int, Pickled]  # values that were pickled as they were returned
    failures: dict[int, TaskFailure]
    draws: list[Draw]
    kept: int  # how many of the batch's tasks, from its first, this worker answers for
    final: bool
    seconds: float
    cpu_seconds: float
    is_plain: bool  # there are only numbers and text among its values

    @property
    def size_bytes(self) -> int:
        return sum([len(pickled) for _, pickled in self.groups]) + sum(map(len, self.singles.values()))


class Death(NamedTuple):
    cause: Cause
    position: int  # in the batch, of the task that was running


class FailedStart(NamedTuple):
    """The worker's process ended before it could take a batch."""

    cause: str


class TimedOut(NamedTuple):
    """The task at this position was killed with its process. Those before it have been reported."""

    position: int


class KilledAtExit(NamedTuple):
    """The worker's process was told to end, and had not done so after this long."""

    pid: int
    seconds: float


class FailedInitializer(NamedTuple):
    traceback: str


Outcome = Union[Results, Death, FailedStart, TimedOut, FailedInitializer]


def is_final(outcome: Outcome) -> bool:
    return outcome.final if isinstance(outcome, Results) else True


class Reply(NamedTuple):
    """Each `Run` and `Continue` gets one reply. The output in it came before the outcomes."""

    worker: int
    stdout: bytes
    stderr: bytes
    records: list[ForwardedRecord]
    outcomes: list[Outcome]
    killed: KilledAtExit | None = None
    peak_bytes: int = 0  # of a batch that has ended, if it was measured

    @property
    def final(self) -> bool:
        return bool(self.outcomes) and is_final(self.outcomes[-1])


class MemoryUsage(NamedTuple):
    """An agent says this unasked, whenever it has changed much."""

    room_bytes: int  # what all of its workers together may hold
    held_bytes: dict[int, int]  # by each that is busy
    others_bytes: int = 0  # what the job holds on that node besides, such as the driver; 0 outside a job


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
    gpus: int = 0
    job_set: int = 0  # the number of the set of worker jobs that its own is of
