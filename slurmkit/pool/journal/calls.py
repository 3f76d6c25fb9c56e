"""Knowing a call: by its version, and by a key that digests its arguments."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Hashable, Iterable
from types import FunctionType
from typing import Any, NamedTuple

from slurmkit.pool.driver.submission import Submitter, unpicklable
from slurmkit.pool.errors import TransferError
from slurmkit.pool.journal.contents import Digester, Found, UnknowableError, digest_of_plain
from slurmkit.pool.journal.results import note_classes
from slurmkit.pool.journal.versions import (
    Callee,
    Code,
    CodeReader,
    Parts,
    Version,
    callee_of,
    joined,
    number_of,
    signature_of,
)
from slurmkit.pool.wire.file_states import join_paths
from slurmkit.pool.wire.pickler import has_its_name
from slurmkit.pool.worker.file_watch import run_task

NO_INITIALIZER = Code({}, (), {})
_FOR_SKLEARNS_PROGRESS = ("callback_ctx", "caller", "candidate_progress", "split_progress", "verbose")


class Call(NamedTuple):
    version: Version
    digest: int  # of its arguments
    paths: str  # among them, joined


def _refusal(why: Exception, what: str = "") -> TransferError:
    if isinstance(why, UnknowableError):
        return TransferError(f"the journal knows a task by its contents, and cannot read those of {what}{why}")
    return unpicklable(why)


def _keywords(callee: Callee, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords that count. They are sorted, unless the function could see their order."""
    if callee.name.startswith("sklearn."):
        kwargs = {name: value for name, value in kwargs.items() if name not in _FOR_SKLEARNS_PROGRESS}
    function = callee.function
    is_plain = type(function) is FunctionType and not function.__code__.co_flags & inspect.CO_VARKEYWORDS
    return {name: kwargs[name] for name in sorted(kwargs)} if is_plain else kwargs


class Identifier:
    """One for each pool. Its methods raise TransferError."""

    def __init__(self, submitter: Submitter, ignored: Collection[str]) -> None:
        self._submitter, self._ignored, self._reader = submitter, ignored, CodeReader(submitter, ignored)
        self.lock = submitter.lock
        self._last: tuple[Any, ...] = ()
        self._last_single: Calls | None = None

    def calls_of(self, function: object, initializer: Code) -> Calls:
        """Read a function for single calls. A loop mostly gives the same one, and changes nothing that it reaches."""
        with self.lock:
            if not ((last := self._last_single) and last.is_current_for(function, initializer)):
                last = Calls(self, function, initializer, is_mapped=False)
                self._last_single = last if last.holds_nothing else None
            return last

    def code_of(self, found: Found, looks_for_resets: bool = True) -> Code:
        with self.lock:
            try:
                if looks_for_resets:
                    self._submitter.watcher.note_resets()
                code = self._reader.read(found)
            except Exception as why:
                raise _refusal(why) from why
        note_classes(code.classes)
        return code

    def digests_of(self, values: Iterable[tuple[str, Any]], digest: Callable[[object], int]) -> Parts:
        """Digest by their names the values that a function or an initializer holds."""
        parts: Parts = {}
        for position, (name, value) in enumerate(values):
            try:
                parts = joined(parts, {name: digest((position if name in parts else 0, value))})
            except UnknowableError as why:
                if name not in self._ignored:
                    raise _refusal(why.within(name)) from None
        return parts

    def initializer(self, function: object, args: tuple[Any, ...]) -> Code:
        callee, digester = callee_of(function), Digester()
        callee.note_in(digester)
        held = [("initializer", callee.name), *callee.held, ("initargs", args)]
        parts = self.digests_of(held, digester.digest_with_code)
        code = self.code_of(digester.found)
        return Code(joined(parts, code.parts), (*digester.found.paths, *code.paths), {})

    def version(self, name: str, code: Code, held: Parts, paths: tuple[str, ...], initializer: Code) -> Version:
        given = name, code, held, paths, initializer
        if self._last[:-1] != given:  # a tuple compares the same objects at once
            parts = joined(code.parts, held, initializer.parts)
            all_paths = join_paths((*code.paths, *paths, *initializer.paths))
            self._last = *given, Version(number_of(name, parts), name, parts, 0, all_paths, code.may_draw)
        return self._last[-1]  # type: ignore[no-any-return]


class Calls:
    """The calls of one function, which is read as this is made.

    What the function holds is a part of the version in a map, where a change can then be named. In single calls it
    counts as an argument, since a loop may make a new closure for each.
    """

    def __init__(self, identifier: Identifier, function: Any, initializer: Code, is_mapped: bool) -> None:
        self._identifier, self._initializer, self._digester = identifier, initializer, Digester()
        self._lock = identifier.lock
        self._callee = callee = callee_of(function)
        digester, self._found = self._digester, self._digester.found
        callee.note_in(digester)
        digest = digester.digest_with_code if is_mapped else digester.digest
        held, paths = identifier.digests_of(callee.held, digest), tuple(self._found.paths)
        self._held, self._paths_in_code = (held, paths) if is_mapped else ({}, ())
        self._own_paths = "" if is_mapped else join_paths(paths)
        self._shift = Digester().digest(held) if held and not is_mapped else 0
        self.holds_nothing = not callee.held and has_its_name(function)
        self._code = identifier.code_of(self._found)
        self._plain = self._version_of(self._code)
        self._versions: dict[Hashable, tuple[Version, tuple[str, ...], Found]] = {}
        self.paths_in_the_code = self._plain.paths
        self.task = functools.partial(run_task, function, self._plain.paths)  # the pool knows one that it has seen

    def is_current_for(self, function: object, initializer: Code) -> bool:
        """Whether it can stand for a new one. Only one that `holds_nothing` can tell."""
        is_same = function is self._callee.function and initializer is self._initializer and not self._versions
        return is_same and self._identifier.code_of(self._found) is self._code

    def _version_of(self, code: Code) -> Version:
        return self._identifier.version(self._callee.name, code, self._held, self._paths_in_code, self._initializer)

    def identify(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        if not kwargs and (digest := digest_of_plain(args)) is not None:
            return Call(self._plain, digest + self._shift, self._own_paths)
        with self._lock:  # threads that submit one function share this object
            return self._identify(args, kwargs)

    def _identify(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        found = self._digester.found = Found()
        try:
            digest = self._digester.digest((args, _keywords(self._callee, kwargs) or None))
            if found.opaque:
                raise UnknowableError(f"a {found.opaque[0].__name__}, which has no pickle. Make that in the task")
        except Exception as why:
            raise _refusal(why, "an argument that is or has ") from why
        version, paths, _ = self._versions.get(signature_of(found)) or self._add_version(found)
        return Call(version, digest + self._shift, self._own_paths + join_paths((*found.paths, *paths)))

    def _add_version(self, found: Found) -> tuple[Version, tuple[str, ...], Found]:
        """Add the code that the arguments lead to, with its paths. What the function reaches stays as it was read."""
        both = Found()
        both.add(self._found)
        both.add(found)
        code = self._identifier.code_of(both, looks_for_resets=False)
        kept = {name: digest for name, digest in self._code.parts.items() if name not in dict(found.unnamed)}
        version = self._version_of(code._replace(parts=code.parts | kept, paths=self._code.paths))
        paths = tuple(sorted(set(code.paths) - {"", *self._code.paths}))
        return self._versions.setdefault(signature_of(found), (version, paths, found))
