"""Whether the files that a stored result's task used are still as it found or left them."""

from __future__ import annotations

import functools
import json
import os
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress

from slurmkit.pool.journal.store import Store
from slurmkit.pool.wire.file_states import (
    IN_THE_CODE,
    LISTED,
    MOST_FILES,
    NAMED,
    RACED,
    READ,
    WROTE,
    FileState,
    FileUse,
    FolderState,
    digest_of_folder,
    is_unchanged,
    may_be_an_input,
    state_of,
    states_within,
)


def encode(uses: Iterable[FileUse]) -> bytes:
    return json.dumps([use[:4] for use in uses], separators=(",", ":")).encode() if uses else b""


def decode(data: bytes) -> list[FileUse]:
    return [FileUse(*use) for use in json.loads(data)] if data else []


def doubts_about(uses: Iterable[FileUse]) -> Iterator[tuple[str, str]]:
    """Yield the kind and the text of each warning that a task's uses call for."""
    for use in uses:
        if use.how == NAMED and use.state.digest is None:
            fix = "Give each task the files that it reads"
            yield (
                "large",
                f"the journal will not notice a change in {use.path}, which has over {MOST_FILES} files. {fix}",
            )
        elif use.is_a_guess:
            fix = "If it is an input that you edited meanwhile, edit it again to have the task run again"
            yield (
                "guess",
                f"{use.path} changed while its task ran, and the journal takes it for the task's output. {fix}",
            )


class FileChecker:
    """Paths among `ignored`, and those inside them, count as unchanged.

    A task may have got a file's contents from a cache that an earlier task filled. So it also depends on all that
    earlier tasks of its run read through a path that it has too.
    """

    def __init__(self, store: Store, ignored: Collection[str], warn_once: Callable[[str, str], None]) -> None:
        self._warn_once = warn_once
        self._store, self._ignored = store, [os.path.abspath(path) for path in ignored]
        self._ignored_changes: list[str] = []

    def take_ignored(self) -> list[str]:
        """Return the ignored paths that were found changed since the last call."""
        taken, self._ignored_changes = self._ignored_changes, []
        return taken

    def _stored(self) -> Iterator[tuple[int, int, FileUse]]:
        for version, place in self._store.with_files:
            with suppress(ValueError, TypeError):  # it is damaged
                files, _ = self._store.read(place, with_pickle=False) or (b"", b"")
                yield from ((version, place, use) for use in decode(files))

    @functools.cached_property
    def _unchecked(self) -> dict[tuple[int, str], deque[tuple[int, int, FileUse]]]:
        """What each run read through each given path, in order. A given file is in each of its tasks' own records."""
        reads: dict[tuple[int, str], deque[tuple[int, int, FileUse]]] = defaultdict(deque)
        last: dict[tuple[int, str], FileUse] = {}
        for version, place, use in self._stored():
            run = self._store.run_of(place)
            if use.how != WROTE and (use.path != use.given or use.how != READ) and last.get((run, use.path)) != use:
                last[run, use.path] = use
                reads[run, use.given].append((version, place, use))
        return dict(reads)

    @functools.cached_property
    def _written(self) -> dict[tuple[int, str], set[tuple[int, ...]]]:
        """The sizes and times with which each version's tasks have left each file."""
        written = defaultdict(set)
        for version, _, use in self._stored():
            if use.how == WROTE:
                written[version, use.path].add(tuple(use.state[:2]))
        return dict(written)

    def first_change(
        self, version: int, place: int, files: bytes, given: Collection[str], is_mapped: bool
    ) -> str | None:
        """Return a path that has changed, or None. `given` has the task's paths, with IN_THE_CODE if that has any."""
        for use in decode(files):
            if use.given in given and not self._holds(use, version, is_mapped):
                return use.path
        for path in given:
            earlier = self._unchecked.get((self._store.run_of(place), path))
            while earlier and earlier[0][1] <= place:
                if earlier[0][1] < place and not self._holds(earlier[0][2], earlier[0][0], is_mapped):
                    return earlier[0][2].path
                earlier.popleft()  # the driver may now change it for the next task, as it did in that run
        return None

    def _holds(self, use: FileUse, version: int, is_mapped: bool) -> bool:
        if self._is_unchanged(use, version, is_mapped):
            return True
        full = os.path.abspath(use.path)
        is_ignored = any(os.path.commonpath((full, path)) == path for path in self._ignored)
        self._ignored_changes += [use.path] if is_ignored else []
        return is_ignored

    @functools.cached_property
    def _outputs(self) -> set[str]:
        return {path for _, path in self._written}

    def _is_folder_unchanged(self, path: str, then: FolderState) -> bool:
        if then.digest is None:
            return True  # the user was warned
        if (states := states_within(path)) is None:
            return then.before_ns is not None  # tasks have filled it since
        if digest_of_folder(path, states, then.before_ns) != then.digest:
            return False
        newer = (name for name, state in states.items() if then.before_ns and state.modified_ns >= then.before_ns)
        for new in {os.path.normpath(os.path.join(path, name)) for name in newer} - self._outputs:
            self._warn_once(
                "new",
                f"{new} is new, and the journal takes it for an output, as tasks write in that folder. If it is an "
                "input, give it to the tasks that read it as an argument",
            )
        return True

    def _is_unchanged(self, use: FileUse, version: int, is_mapped: bool) -> bool:
        if use.how == NAMED:
            return self._is_folder_unchanged(use.path, FolderState(*use.state))
        if use.how == LISTED:
            try:
                others = filter(may_be_an_input, set(os.listdir(use.path)).symmetric_difference(use.state))
            except OSError:
                return False
            return all((version, os.path.normpath(os.path.join(use.path, name))) in self._written for name in others)
        if use.how != RACED and is_unchanged(use.path, FileState(*use.state)):
            return True
        # A map's tasks may share a file. After a `submit`, the driver may read what that very task left there.
        return use.how == WROTE and is_mapped and state_of(use.path)[:2] in self._written.get((version, use.path), ())


def given_to(own: tuple[str, ...], in_the_code: tuple[str, ...]) -> dict[str, None]:
    return dict.fromkeys((*own, IN_THE_CODE) if in_the_code else own)
