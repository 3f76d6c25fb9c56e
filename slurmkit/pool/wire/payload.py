"""Users' objects as pickles. Only the driver and a worker load them, and a large one is never copied whole."""

from __future__ import annotations

import io
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NoReturn, Union

import cloudpickle

LIMIT_BYTES = 8 << 30
PIECE_BYTES = 1 << 20
SMALL_BYTES = 1 << 18  # up to here, a pickle is plain bytes


def no_room(size: int) -> MemoryError:
    return MemoryError(f"there was no room for its {size >> 20} MiB")


def checked_size(size: int) -> int:
    if size > LIMIT_BYTES:
        raise OverflowError(f"it takes more than the limit of {LIMIT_BYTES / 2**30:g} GiB")
    return size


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


class _Writer:
    def __init__(self, is_sent_at_once: bool) -> None:
        self._is_sent_at_once = is_sent_at_once  # if not, an array may change meanwhile, and must be copied
        self.size = 0
        self.pieces: list[Any] = []

    def write(self, data: Any) -> None:
        view = data.raw() if isinstance(data, pickle.PickleBuffer) else data
        self.size = checked_size(self.size + len(view))
        if type(data) is bytes and len(data) <= PIECE_BYTES:
            self.pieces.append(data)
            return
        view = memoryview(view)
        for start in range(0, len(view), PIECE_BYTES):
            piece = view[start : start + PIECE_BYTES]
            self.pieces.append(piece if type(data) is bytes or self._is_sent_at_once else bytes(piece))

    def pickled(self) -> Pickled:
        size = sum(map(len, self.pieces))
        return b"".join(self.pieces) if size <= SMALL_BYTES else Pieces(size, self.pieces)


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


def _open(pickled: Pickled) -> io.BufferedIOBase:
    if isinstance(pickled, bytes):
        return io.BytesIO(pickled)
    pickled.check_whole()
    return io.BufferedReader(_Reader(pickled.take()))


def dump(value: object, pickler: Callable[[Any], Any] = cloudpickle.Pickler, is_sent_at_once: bool = False) -> Pickled:
    writer = _Writer(is_sent_at_once)
    pickler(writer).dump(value)
    return writer.pickled()


def load(pickled: Pickled) -> Any:
    """This empties `Pieces`."""
    return pickle.loads(pickled) if isinstance(pickled, bytes) else pickle.load(_open(pickled))


def load_parts(parts: Iterable[Any], buffers: Iterable[Any]) -> Any:
    return pickle.load(io.BufferedReader(_Reader(parts)), buffers=buffers)


class _PlainPickler(pickle.Pickler):
    """For numbers, text and containers of them, which load anywhere."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)

    def reducer_override(self, value: Any) -> NoReturn:
        raise TypeError


def dump_values(values: Sequence[Any]) -> tuple[Pickled, int, Exception | None]:
    """Returns a pickle of the values before the first that has none, how many those are, and what stopped it."""
    with suppress(Exception):
        return dump(values, _PlainPickler, is_sent_at_once=True), len(values), None
    # One after another, so that a value that cannot be loaded does not take the earlier ones with it.
    writer = _Writer(is_sent_at_once=True)
    pickler = cloudpickle.Pickler(writer)
    for count, value in enumerate(values):
        whole = len(writer.pieces)
        try:
            pickler.dump([value])
        except Exception as why:
            del writer.pieces[whole:]
            return writer.pickled(), count, why
    return writer.pickled(), len(values), None


def load_values(pickled: Pickled, count: int) -> tuple[list[Any], Exception | None]:
    """Returns at least `count` values, or those before the first that cannot be loaded, and what stopped it."""
    values: list[Any] = []
    try:
        unpickler = pickle.Unpickler(_open(pickled))
        if count:
            values = unpickler.load()
        while len(values) < count:
            values += unpickler.load()
    except Exception as why:
        return values, why
    return values, None
