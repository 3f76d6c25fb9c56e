"""A message as a series of frames, so that a large one can be passed on a piece at a time."""

from __future__ import annotations

import itertools
import mmap
import pickle
from typing import Any

# A large message is its SIZE, the PIECEs of its pickles, and then itself. RECEIPT is for a link's own use.
SIZE, PIECE, MESSAGE, RECEIPT = range(4)
SPARE_BYTES = 32 << 20

Frame = tuple[int, Any]  # its kind, and its bytes


def number_frame(kind: int, number: int) -> Frame:
    return kind, b"%d" % number


def to_frames(message: object) -> list[Frame]:
    buffers: list[pickle.PickleBuffer] = []
    rest = pickle.dumps(message, 5, buffer_callback=buffers.append)
    if not buffers:
        return [(MESSAGE, rest)]
    pieces = [(PIECE, buffer.raw()) for buffer in buffers]
    return [number_frame(SIZE, sum(len(piece) for _, piece in pieces)), *pieces, (MESSAGE, rest)]


def _has_room(size: int) -> bool:
    """Tell whether there is memory for a message. Running out in the middle would hit whichever thread came next."""
    try:
        mmap.mmap(-1, size + SPARE_BYTES).close()
    except (OSError, MemoryError):
        return False
    return True


class Assembler:
    """A message for which there is no room arrives with its pieces empty, so that only its own task fails."""

    def __init__(self) -> None:
        self._pieces: list[Any] = []
        self._has_room = True

    def add(self, kind: int, data: Any) -> list[Any]:
        """Returns the message that this frame completes, if any."""
        if kind == SIZE:
            self._has_room = _has_room(int(data))
        elif kind == PIECE and self._has_room:
            self._pieces.append(data)
        elif kind == MESSAGE:
            pieces, self._pieces = self._pieces, []
            return [pickle.loads(data, buffers=itertools.chain(pieces, itertools.repeat(b"")))]
        return []
