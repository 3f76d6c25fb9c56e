"""Whether the files that a stored result's task used are still as it found or left them."""

from __future__ import annotations

import functools
import json
import os
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress

from slurmkit.pool.driver.code import joined
from slurmkit.pool.driver.unimported import imported_by, names_in_file, with_their_imports
from slurmkit.pool.journal.installed import digest_of_source, digests_of_sources
from slurmkit.pool.journal.store import Store
from slurmkit.pool.journal.versions import Version, digest_of_variables
from slurmkit.pool.wire.file_states import (
    ELSEWHERE,
    IMPORTED,
    IN_THE_CODE,
    LISTED,
    MISSING,
    MOST_FILES,
    RACED,
    READ,
    WHOLE,
    WROTE,
    FileState,
    FileUse,
    FolderState,
    digest_of_folder,
    is_unchanged,
    may_be_an_input,
    split_paths,
    state_of,
    states_within,
)


def decode(data: bytes) -> list[FileUse]:
    return [FileUse(*use) for use in json.loads(data)] if data else []


def doubts_about(uses: Iterable[FileUse]) -> Iterator[tuple[str, str]]:
    """Yield the kind and the text of each warning that a task's uses call for."""
    for use in uses:
        if use.how == WHOLE and use.state.digest is None:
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
        self._modules: dict[tuple[str, str], int] = {}
        self.consumed: list[tuple[str, int]] = []  # outputs that a later task deleted, each with the place of that task

    def _state_of_module(self, path: str, name: str) -> list[object]:
        """Digest a module or script, what it imports, and the variables that those name."""
        if (path, name) not in self._modules:
            folder = "" if name else os.path.dirname(os.path.abspath(path))  # a script has no name
            start = [name] if name else list(imported_by(names_in_file(path), "", folder))
            names = joined([names_in_file(path), *(each for _, _, each in with_their_imports(start, folder))])
            digest = digest_of_source(path) + sum(digests_of_sources(start, folder).values())
            self._modules[path, name] = digest + digest_of_variables(names)
        return [name, self._modules[path, name]]

    def encode(self, uses: Iterable[FileUse], version: Version, was_alone: bool) -> bytes:
        """Encode a task's uses. `was_alone` says that no other task was unfinished during it."""
        rows = []
        for given, path, how, state, is_exclusive, _ in uses:
            if how != IMPORTED:
                rows.append((given, path, how, state, is_exclusive and was_alone))
            elif state in sys.modules or state not in version.parts:  # or else the version has its source
                rows.append((given, path, how, self._state_of_module(path, state), False))
        return json.dumps(rows, separators=(",", ":")).encode() if rows else b""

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

    def first_change(self, version: int, place: int, files: bytes, given: Collection[str]) -> str | None:
        """Return a path that has changed, or None. `given` has the task's paths, as `given_to` lists them."""
        for use in decode(files):
            if use.given in given and not self._holds(use, version):
                if not self._is_consumed(use, place):
                    return use.path
                if use.how == WROTE:
                    self.consumed.append((use.path, self._deleters[use.path]))
        for path in given:
            earlier = self._unchecked.get((self._store.run_of(place), path))
            while earlier and earlier[0][1] <= place:
                of_version, at, use = earlier[0]
                if at < place and not self._holds(use, of_version) and not self._is_consumed(use, at):
                    return use.path
                earlier.popleft()  # the driver may now change it for the next task, as it did in that run
        return None

    def _is_consumed(self, use: FileUse, place: int) -> bool:
        """Whether it is a file that a later task has deleted, as a pipeline's stage does with its input."""
        return use.how in (READ, WROTE) and self._deleters.get(use.path, 0) > place and not os.path.lexists(use.path)

    def _holds(self, use: FileUse, version: int) -> bool:
        if self._is_unchanged(use, version):
            return True
        full = os.path.abspath(use.path)
        is_ignored = any(os.path.commonpath((full, path)) == path for path in self._ignored)
        self._ignored_changes += [use.path] if is_ignored else []
        return is_ignored

    @functools.cached_property
    def _deleters(self) -> dict[str, int]:
        """The place of the last task that deleted each file."""
        return {use.path: place for _, place, use in self._stored() if use.how == WROTE and use.state[0] == MISSING}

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

    def _is_unchanged(self, use: FileUse, version: int) -> bool:
        if use.how == IMPORTED:
            return bool(use.state == self._state_of_module(use.path, use.state[0]))
        if use.how == WHOLE:
            return self._is_folder_unchanged(use.path, FolderState(*use.state))
        if use.how == LISTED:
            try:
                others = filter(may_be_an_input, set(os.listdir(use.path)).symmetric_difference(use.state))
            except OSError:
                return False
            return all((version, os.path.normpath(os.path.join(use.path, name))) in self._written for name in others)
        if use.how != RACED and is_unchanged(use.path, FileState(*use.state)):
            return True
        is_shared = use.how == WROTE and not use.is_exclusive
        return is_shared and state_of(use.path)[:2] in self._written.get((version, use.path), ())


def given_to(own: str, in_the_code: str) -> dict[str, None]:
    return dict.fromkeys([*split_paths(own), ELSEWHERE, *([IN_THE_CODE] if in_the_code else [])])
