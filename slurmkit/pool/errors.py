"""What the pool itself can do to a task. A task's own exception comes back as it is."""

import pickle
from concurrent.futures.process import BrokenProcessPool

from slurmkit.errors import SlurmkitError


class WorkerLostError(SlurmkitError, BrokenProcessPool):
    """A task lost its worker on every attempt, or fits in no node's memory. The pool itself goes on."""


class TaskTimeoutError(SlurmkitError, TimeoutError):
    """A task ran for longer than its timeout. It was ended with the programs that it started."""

    host, seconds = "", 0.0  # for the journal of `slurmkit run`


class WorkerStartError(SlurmkitError, BrokenProcessPool):
    """The pool cannot get workers. Every unfinished task fails with this, and so does every later `submit`."""


class TransferError(SlurmkitError, pickle.PicklingError):
    """A task could not be given to a worker as it was submitted, or its outcome could not be brought back."""


class JournalError(SlurmkitError):
    """The pool's journal cannot be opened, read or written. What it had stored is not harmed."""


class RemoteTraceback(Exception):
    """The `__cause__` of a task's exception: its traceback in the worker, as text."""
