"""Pickling a task, with its large parts cut out as blocks."""

from __future__ import annotations

import pickle
import zlib
from collections.abc import Container, Iterator, Sequence
from typing import Any

from slurmkit.pool.driver.contents import Block, Content, Contents, Looks, Submissions
from slurmkit.pool.wire import payload
from slurmkit.pool.wire.blocks import BLOCK_BYTES, Split, TaskPickle
from slurmkit.pool.wire.script_globals import TaskPickler


class _Recorder:
    """A file for a pickler, which copies nothing."""

    def __init__(self) -> None:
        self.writes: list[Any] = []
        self.buffers: list[memoryview] = []
        self.size = 0

    def write(self, data: Any) -> None:
        self.writes.append(data.raw() if isinstance(data, pickle.PickleBuffer) else data)
        self.size = payload.checked_size(self.size + len(self.writes[-1]))

    def is_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if len(view) < BLOCK_BYTES:
            return True
        self.buffers.append(view)
        self.size = payload.checked_size(self.size + len(view))
        return False


def _segments(writes: Sequence[Any]) -> Iterator[list[Any]]:
    """A large string is written alone. So are the first and last frames, where tasks' small arguments differ."""
    run: list[Any] = []
    for index, data in enumerate(writes):
        if len(data) >= BLOCK_BYTES or index in (0, len(writes) - 1):
            if run:
                yield run
            yield [data]
            run = []
        else:
            run.append(data)


class Packer:
    """Set `submissions.current` before each `dump`."""

    def __init__(self) -> None:
        self.submissions = Submissions()
        self.contents = Contents(self.submissions)
        self._checksums: Looks[int] = Looks(self.submissions)

    def _checksum(self, view: memoryview) -> int:
        found = self._checksums.get(view)
        return self._checksums.add(view, zlib.crc32(view)) if found is None else found

    def dump(self, value: object, blocks: list[Block], held: Container[Content] = ()) -> TaskPickle:
        """Adds to `blocks` those that the pickle names. `held` is what the node that will get it has."""
        recorder = _Recorder()
        TaskPickler(recorder, recorder.is_in_band, self._checksum).dump(value)
        if recorder.size < BLOCK_BYTES:
            return b"".join(recorder.writes)

        def number_of(parts: Sequence[Any]) -> int:
            blocks.append(self.contents.block_of([memoryview(part) for part in parts], held))
            return blocks[-1].content.number

        stream: list[bytes | int] = [
            number_of(segment) if sum(map(len, segment)) >= BLOCK_BYTES else b"".join(segment)
            for segment in _segments(recorder.writes)
        ]
        return Split(stream, [number_of([view]) for view in recorder.buffers], sum(map(len, recorder.writes)))
