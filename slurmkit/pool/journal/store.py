"""A journal's folder: what earlier runs have stored there, and this run's own file."""

from __future__ import annotations

import itertools
import json
import os
import re
import secrets
import stat
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from slurmkit.escaping import printable
from slurmkit.pool.errors import JournalError
from slurmkit.pool.journal.segments import NO_KEY, Head, Record, Segment, SegmentWriter, check_private
from slurmkit.pool.journal.versions import Version

_NAME = re.compile(r"(\d+)\.results")
_OFFSET_BITS = 48
_written_by_this_process: set[Path] = set()


def _make_private_folder(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        path.mkdir(stat.S_IRWXU)
    if not path.is_dir():
        raise JournalError(f"{printable(str(path))} is not a folder, as a pool's journal must be. Name another journal")
    check_private(path.stat(), path)
    if not os.access(path, os.W_OK):
        raise PermissionError(0, "Permission denied")


def _sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with suppress(OSError):  # some file systems cannot, and keep names safe by themselves
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Store:
    """It reads the earlier runs' files as it is made. A place is one number for a file and an offset in it."""

    def __init__(self, journal: Path, subfolder: str) -> None:
        self._name, self.folder = printable(str(journal)), journal.absolute() / subfolder
        self._lock = threading.RLock()  # of the writer
        self._writer: SegmentWriter | None = None
        self._described: set[int] = set()
        self.error: JournalError | None = None
        with self._errors("cannot keep a journal in {}: {}. Name another"):
            for folder in dict.fromkeys((journal.absolute(), self.folder)):
                _make_private_folder(folder)
            self._read()

    @contextmanager
    def _errors(self, message: str) -> Iterator[None]:
        try:
            yield
        except OSError as why:
            raise JournalError(message.format(self._name, why.strerror)) from why

    def _paths(self) -> dict[int, Path]:
        found = filter(None, map(_NAME.fullmatch, os.listdir(self.folder)))
        return dict(sorted((int(each[1]), self.folder / each[0]) for each in found))

    def _read(self) -> None:
        self.segments = [Segment(path) for path in self._paths().values()]
        self.versions: dict[int, Version] = {}  # the latest last
        self.places: defaultdict[int, dict[bytes, int]] = defaultdict(dict)  # by version and key; the latest counts
        self.with_files: list[tuple[int, int]] = []  # the version and place of each record that has any
        for index, segment in enumerate(self.segments):
            with suppress(FileNotFoundError):  # another run has pruned it
                self._index(segment, index << _OFFSET_BITS)

    def _index(self, segment: Segment, base: int) -> None:
        descriptions = []
        for offset, key, number, files_bytes in segment.heads():
            if files_bytes:
                self.with_files.append((number, base + offset))
            if key != NO_KEY:
                self.places[number][key] = base + offset
            elif not files_bytes:
                descriptions.append((number, offset))
        for number, offset in descriptions:
            if record := segment.read(offset):
                self.versions.pop(number, None)
                self.versions[number] = Version(number, *json.loads(record[1]))
        segment.close()

    @staticmethod
    def run_of(place: int) -> int:
        """Places of one run are in the order in which their results arrived."""
        return place >> _OFFSET_BITS

    def is_from_this_process(self, place: int) -> bool:
        return self.segments[self.run_of(place)].path in _written_by_this_process

    def read(self, place: int, with_pickle: bool = True) -> tuple[bytes, bytes] | None:
        try:
            return self.segments[self.run_of(place)].read(place & ((1 << _OFFSET_BITS) - 1), with_pickle)
        except FileNotFoundError:  # another run has pruned it
            return None
        except OSError as why:
            raise JournalError(f"cannot read the journal {self._name}: {why.strerror}") from why

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._lock:
            if self.error:
                raise self.error
            try:
                with self._errors(
                    "cannot write the journal {}: {}. The results that it has are safe. "
                    "Make room or move the folder, and run the script again"
                ):
                    yield
            except JournalError as error:
                self.error = error
                raise

    def _new_writer(self) -> SegmentWriter:
        for number in itertools.count(max(self._paths(), default=0) + 1):
            with suppress(FileExistsError):
                writer = SegmentWriter(path := self.folder / f"{number:04}.results")
                break
        _written_by_this_process.add(path)
        _sync_folder(self.folder)
        return writer

    def append(self, records: list[Record], versions: dict[int, Version]) -> None:
        """Store results, after each of their versions that is new to this run's file."""
        with self._writing():
            self._writer = self._writer or self._new_writer()
            new = [version for number, version in versions.items() if number not in self._described]
            self._described.update(versions)
            descriptions = [Record(NO_KEY, each.number, b"", [json.dumps(each[1:4]).encode()]) for each in new]
            self._writer.append(descriptions + records)

    def sync(self) -> None:
        """Wait until all that was appended is on disk. Results can be appended meanwhile."""
        if writer := self._writer:
            try:
                writer.sync()
            except ValueError:  # it was closed, and synced then
                pass
            except OSError:  # NFS tells of a full disk only now
                with self._writing():
                    raise

    def close(self) -> None:
        with self._lock:
            writer = self._writer
            try:
                self.sync()
            finally:
                self._writer = None
                self._described.clear()
                if writer:
                    with suppress(OSError):
                        writer.close()

    def prune(self, is_out_of_date: Callable[[int], bool]) -> int:
        """Drop the results of such versions, and those that have a later one. Returns how many were dropped."""
        self.close()
        with self._errors("cannot prune the journal {}: {}. It has lost no result that is up to date"):
            self._read()
            dropped = sum(self._prune(index, is_out_of_date) for index in range(len(self.segments)))
            self._read()
        return dropped

    def _prune(self, index: int, is_out_of_date: Callable[[int], bool]) -> int:
        segment, base = self.segments[index], index << _OFFSET_BITS
        try:
            if not segment.hold():
                return 0
        except FileNotFoundError:  # another run has pruned it
            return 0
        heads = list(segment.heads())
        results = [head for head in heads if head.key != NO_KEY]
        latest = (head for head in results if self.places[head.version].get(head.key) == base + head.offset)
        kept = {head.offset for head in latest if not is_out_of_date(head.version)}
        if not kept:
            segment.path.unlink(missing_ok=True)
        elif len(kept) < len(results):
            new = segment.path.with_suffix(f".{secrets.token_hex(4)}.new")
            with closing(SegmentWriter(new)) as writer:
                for record in _pruned(segment, heads, kept):
                    writer.append([record])
                writer.sync()
            new.replace(segment.path)
        return len(results) - len(kept)


def _pruned(segment: Segment, heads: list[Head], kept: set[int]) -> Iterator[Record]:
    """Yield what stays. The files of a dropped result do, since a later task may have found them in a cache."""
    versions = {head.version for head in heads if head.offset in kept}
    for offset, key, version, files_bytes in heads:
        stays = offset in kept or (key == NO_KEY and version in versions)
        if (stays or files_bytes) and (record := segment.read(offset)):
            yield Record(key, version, record[0], [record[1]]) if stays else Record(NO_KEY, version, record[0], [])
