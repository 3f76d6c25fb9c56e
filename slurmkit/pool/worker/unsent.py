"""A global that has no pickle, and that a task could reach only by a name which it computes."""

from __future__ import annotations

from typing import NoReturn

from slurmkit.pool.errors import TransferError

_USES = """getattr setattr call bool len iter next contains getitem setitem delitem enter exit str format index float
    add radd sub rsub mul rmul truediv rtruediv lt le gt ge fspath""".split()


class Unsent:
    """Any use of it raises TransferError."""

    def __init__(self, message: str) -> None:
        vars(self)["_message"] = message

    def _refuse(self, *_args: object, **_kwargs: object) -> NoReturn:
        raise TransferError(f"{vars(self)['_message']}. Make any open file, lock or connection inside the task")

    def __reduce__(self) -> NoReturn:
        self._refuse()


for _use in _USES:
    setattr(Unsent, f"__{_use}__", Unsent._refuse)
