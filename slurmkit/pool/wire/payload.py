"""Users' objects as pickles. Only the driver and a worker load them, and a large one is never copied whole."""

from __future__ import annotations

import io
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn, Union

from slurmkit.pool.wire.stand_ins import Unpickler, loads

LIMIT_BYTES = 8 << 30
PIECE_BYTES = 1 << 20
SMALL_BYTES = 1 << 18  # up to here, a pickle is plain bytes


def no_room(size: int) -> MemoryError:
    return MemoryError(f"there was no room for its {size >> 20} MiB")


def too_large() -> OverflowError:
    return OverflowError(f"it takes more than the limit of {LIMIT_BYTES / 2**30:g} GiB")


class Pieces:
    """A large pickle. Its pieces travel beside the message that holds it, and are freed as they are loaded."""

    def __init__(self, size: int, pieces: Iterable[Any]) -> None:
        self.size, self.pieces = size, deque(pieces)

    def __len__(self) -> int:
        return self.size

    def take(self) -> Iterator[Any]:
        while self.pieces:
            yield self.pieces.popleft()

    def check_whole(self) -> None:
        if sum(map(len, self.pieces)) < self.size:
            raise no_room(self.size)

    def __reduce__(self) -> tuple[Any, ...]:
        return Pieces, (self.size, [pickle.PickleBuffer(piece) for piece in self.pieces])


Pickled = Union[bytes, Pieces]


def from_writes(writes: Sequence[Any]) -> Pickled:
    """Collect what a pickler has written. `Pieces` may be views of the arrays that it was given."""
    views = [each.raw() if isinstance(each, pickle.PickleBuffer) else memoryview(each) for each in writes]
    if (size := sum(map(len, views))) > LIMIT_BYTES:
        raise too_large()
    if size <= SMALL_BYTES:
        return b"".join(views)
    return Pieces(size, (view[at : at + PIECE_BYTES] for view in views for at in range(0, len(view), PIECE_BYTES)))


class _Reader(io.RawIOBase):
    def __init__(self, pieces: Iterable[Any]) -> None:
        self._pieces, self._rest = iter(pieces), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        piece = self._rest or memoryview(next(self._pieces, b""))
        size = min(len(piece), len(buffer))
        buffer[:size], self._rest = piece[:size], piece[size:]
        return size


def dump(value: object, pickler: Callable[[Any], Any]) -> Pickled:
    """A later change to an array in `value` does not reach the pickle."""
    pickler(file := io.BytesIO()).dump(value)
    return from_writes([file.getvalue()])


def load(pickled: Pickled) -> Any:
    """Load a pickle. This empties `Pieces`."""
    if isinstance(pickled, bytes):
        return loads(pickled)
    pickled.check_whole()
    return open_parts(pickled.take(), ()).load()


def open_parts(parts: Iterable[Any], buffers: Iterable[Any]) -> pickle.Unpickler:
    return Unpickler(io.BufferedReader(_Reader(parts)), buffers=buffers)


class PlainPickler(pickle.Pickler):
    """For numbers, text and containers of them, which load anywhere. Raises TypeError for anything else."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)

    def reducer_override(self, value: Any) -> NoReturn:
        raise TypeError
