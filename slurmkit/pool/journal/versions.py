"""The version of a task: a digest of each function, class, global and setting that it reaches."""

from __future__ import annotations

import functools
import os
import re
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Set
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import xxhash

from slurmkit.context import here
from slurmkit.context.clean_env import job_variables
from slurmkit.pool.agent.share import SHARE_VARIABLES
from slurmkit.pool.driver import code
from slurmkit.pool.driver.entries import Entry
from slurmkit.pool.driver.pickler import Namespace, Pickling, Uses, uses_name
from slurmkit.pool.driver.reach import Reach
from slurmkit.pool.driver.script import Snapshot
from slurmkit.pool.driver.submission import Submitter
from slurmkit.pool.driver.unimported import imported_by
from slurmkit.pool.journal import installed
from slurmkit.pool.journal.contents import Digester, Found, UnknowableError, label, variables_of
from slurmkit.pool.wire.file_states import state_of, with_digest
from slurmkit.pool.wire.functions import ABSENT
from slurmkit.pool.wire.messages import SCOPE
from slurmkit.pool.wire.pickler import has_its_name, is_installed_file, is_sent_by_value
from slurmkit.pool.wire.settings import SETTINGS

MOST_VERSIONS = 64
_SETTINGS_OF_PRECISION = ("decimal", "mpmath", "torch's type", "jax")  # which count for every task
_READ_VARIABLES = ("environ", "getenv")
_READ_DESCRIPTIONS = ("__doc__", "getdoc", "__annotations__", "get_type_hints", "get_annotations", "signature")
_START_PROGRAMS = ("subprocess", "system", "popen", "check_output", "check_call", "Popen")
_LOAD_CODE = ("spec_from_file_location", "SourceFileLoader", "run_path", "CDLL", "LoadLibrary", "load_library")
_RANDOM = re.compile("^u?rand|_rng$|^rvs$|^sample$|^uuid")
_OF_THE_MACHINE = frozenset({"HOST", "HOSTNAME", "PWD", "TMPDIR", "TMP", "TEMP", *SHARE_VARIABLES})

Parts = dict[str, int]  # digests, by the names that the user knows


class Version(NamedTuple):
    number: int  # a digest of the next two
    function: str
    parts: Parts
    turn: int = 0  # among the versions of its function that its pool met
    paths: str = ""  # that those parts have, joined
    may_draw: bool = False  # random numbers


def number_of(function: str, parts: Parts) -> int:
    return xxhash.xxh3_64_intdigest(ascii((function, sorted(parts.items()))).encode())


def joined(*several: Parts) -> Parts:
    """Put parts together. Two things may have one name, as two lambdas do."""
    parts: Parts = {}
    for each in several:
        for name, digest in each.items():
            parts[name] = parts.get(name, 0) + digest
    return parts


class Callee(NamedTuple):
    """A task's function, taken apart."""

    name: str
    function: Any
    held: list[tuple[str, Any]]  # what a partial, a bound method or a closure adds to each call

    def note_in(self, digester: Digester) -> None:
        if _is_unnamed(self.function):
            digester.note_code(self.function)
        elif not any(value is self.function for _, value in self.held):
            digester.digest(self.function)


def _is_unnamed(function: object) -> bool:
    return type(function) is FunctionType and not has_its_name(function)


def callee_of(function: Any) -> Callee:
    held: list[tuple[str, Any]] = []
    while type(function) in (functools.partial, MethodType):
        if type(function) is MethodType:
            held, function = [*held, ("self", function.__self__)], function.__func__
        else:
            held += [*([("partial", function.args)] if function.args else []), *function.keywords.items()]
            function = function.func
    if _is_unnamed(function):
        held += variables_of(function).items()
    elif not (has_its_name(function) and isinstance(function, (FunctionType, BuiltinFunctionType, type))):
        held.append(("self", function))
    named = function if isinstance(getattr(function, "__qualname__", None), str) else type(function)
    return Callee(label(getattr(named, "__module__", None) or "__main__", named.__qualname__), function, held)


def _namespace_of(variables: dict[str, Any], pickling: Pickling) -> Namespace | None:
    """Return where the pool looks for these globals. None if they are a library's."""
    module = sys.modules.get(str(variables.get("__name__")))
    if getattr(module, "__dict__", None) is not variables or is_sent_by_value(variables["__name__"]):
        return pickling.scope(variables)
    return pickling.imported(module) if code.is_own(module) else None


def _start_from(found: Found, pickling: Pickling) -> Iterator[Hashable]:
    """Yield what the pool would start from, to find all that this code reaches."""
    yield from found.modules
    for function in found.functions.values():
        if namespace := _namespace_of(function.__globals__, pickling):
            yield Uses(namespace, code.names_in(function.__code__))
    for named in found.named.values():
        if namespace := _namespace_of(vars(sys.modules[named.__module__]), pickling):
            yield uses_name(namespace, named.__qualname__.partition(".")[0])


def _reached(submitter: Submitter, start: frozenset[Hashable]) -> tuple[Snapshot, Reach]:
    return submitter.watcher.reached(start, submitter.surroundings.read())


def _label_of(entry: Entry) -> str:
    owner = entry.namespace.value
    if entry.namespace.kind == SCOPE:
        return label(owner.get("__name__"), entry.name)
    return label(getattr(owner, "__name__", None) or type(owner).__qualname__, entry.name)


def _is_used_by_tasks(entry: Entry, reach: Reach) -> bool:
    """Whether state that the driver has changed in a library is that of one which the tasks use."""
    owner = entry.namespace.value
    module = owner.__name__ if isinstance(owner, ModuleType) else str(getattr(owner, "__module__", ""))
    is_installed = is_installed_file(str(getattr(sys.modules.get(module), "__file__", "")))
    return module.partition(".")[0] in reach.packages() and (is_installed or entry.name in reach.sure_names.every)


def _digest_of_origins(module: ModuleType) -> int:
    """Digest what a module's globals were made from, for one such as a connection that cannot be read."""
    paths = (str(value) for value in vars(module).values() if isinstance(value, Path))
    states = (with_digest(path, state_of(path)) for path in paths)
    return installed.digest_of_top_level(module) + sum(state.digest or state.modified_ns for state in states)


def _variables(reach: Reach) -> set[str]:
    """Name those that the code names, and those that the driver has set if the code may read any."""
    names, used = reach.names.every | reach.packages(), set[str]()
    if not names.isdisjoint(_READ_VARIABLES):
        used |= names | {it for entry in reach.entries for it in entry.named_values().values() if type(it) is str}
    if not names.isdisjoint((*_READ_VARIABLES, *_START_PROGRAMS, "time", "datetime")):
        at_launch = here().host.environment(os.getpid())
        changed = {name for name, _ in os.environ.items() - at_launch.items()} if at_launch else set()
        used |= changed & {"TZ"} if names.isdisjoint((*_READ_VARIABLES, *_START_PROGRAMS)) else changed
    return _that_count(used)


def _that_count(variables: Set[str]) -> set[str]:
    return set(variables & os.environ.keys()) - _OF_THE_MACHINE - set(job_variables(here())) if variables else set()


def digest_of_variables(names: code.Names) -> int:
    """Digest the environment variables that some code names, or return 0."""
    used = sorted(_that_count(names.every)) if not names.every.isdisjoint(_READ_VARIABLES) else []
    return xxhash.xxh3_128_intdigest(ascii([(name, os.environ[name]) for name in used]).encode()) if used else 0


def _changes_its_folder() -> bool:
    """Whether the user's code that is running has a `chdir`, so that a file's name may mean another file."""
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)  # joblib submits from another thread
    frames = (frame for frame, _ in traceback.walk_stack(innermost) if code.is_users(frame.f_globals))
    return any("chdir" in code.names_in(frame.f_code).every for frame in frames)


def _surroundings(reach: Reach, packages: set[str], settings: dict[str, Any]) -> dict[str, object]:
    """Return the variables, arguments and settings that the code may read, less those of a job or a machine."""
    values: dict[str, object] = {f"${name}": os.environ[name] for name in _variables(reach)}
    values["Python"] = tuple(sys.version_info[:2])
    if not reach.names.every.isdisjoint(("argv", "parse_args", "parse_known_args")):
        values["sys.argv"] = sys.argv[1:]
    if _changes_its_folder():
        values["os.getcwd()"] = os.path.relpath(os.curdir, sys.path[0] or os.sep)
    if errors := [each for each in settings.get("warnings") or () if each[0] == "error"]:
        values["warnings.filters"] = repr(errors)
    for name, value in settings.items():
        module, default, *_ = SETTINGS[name]
        is_used = module in packages and installed.release_of(module)
        if value != default and (name in _SETTINGS_OF_PRECISION or is_used):
            values[f"the settings of {name}"] = repr(sorted(value.items()) if isinstance(value, dict) else value)
    return values


def _unimported(reach: Reach) -> list[str]:
    """Name the modules that the code may import and the driver has not."""
    packages = ((uses.names, uses.namespace.variables.get("__package__")) for uses in reach.uses)
    names = [name for each in packages for name in imported_by(*each)]
    if reach.imports_by_name():
        names += installed.every_own_module(map(os.path.abspath, sys.path))
    return [name for name in names if name not in sys.modules]


class _Reader:
    """Reads all that some code reaches, once."""

    def __init__(self, submitter: Submitter, start: Found, ignored: Collection[str]) -> None:
        self._submitter, self._ignored, self._digester = submitter, ignored, Digester()
        self._digester.found.add(start)
        self.found = self._digester.found
        self.parts: Parts = {}
        self._definitions: set[str] = set()
        self._entries: set[Entry] = set()
        self.start: frozenset[Hashable] = frozenset()
        self._read_definitions()
        self._look()
        while self._read_globals():
            self._look()
        self._finish()

    def _look(self) -> None:
        self.start |= set(_start_from(self.found, self._submitter.pickling))
        self.snapshot, self._reach = _reached(self._submitter, self.start)

    def _add(self, name: str, digest: Callable[[Any], int], value: object, is_a_guess: bool = False) -> None:
        try:
            self.parts[name] = self.parts.get(name, 0) + digest(value)
        except UnknowableError as error:
            if not is_a_guess and name not in self._ignored:
                raise error.within(name) from None

    def _read_definitions(self) -> None:
        while new := sorted(self.found.named.keys() - self._definitions):
            self._definitions.update(new)
            for name in new:
                self._add(name, self._digester.digest_definition, self.found.named[name])

    def _read_globals(self) -> bool:
        """Returns whether they have code that the pool has not followed, as inside a library's wrapper."""
        for entry in self._reach.entries.keys() - self._entries:
            self._entries.add(entry)
            if not entry.name:
                self._digester.digest(entry.namespace.value)
            elif entry.reading and (value := entry.reading.values.get(entry.name, ABSENT)) is not ABSENT:
                self._read_global(entry, value)
        self._read_definitions()
        followed = {*self._reach.uses, *self.start}
        return any(type(it) is Uses and it not in followed for it in _start_from(self.found, self._submitter.pickling))

    def _read_global(self, entry: Entry, value: object) -> None:
        is_a_librarys, opaque = entry.namespace.is_a_librarys, len(self.found.opaque)
        if not is_a_librarys or _is_used_by_tasks(entry, self._reach):
            self._add(_label_of(entry), self._digester.digest_with_code, value, entry in self._reach.guesses)
        if len(self.found.opaque) > opaque and code.is_own(entry.namespace.value):
            self._add(_label_of(entry), _digest_of_origins, entry.namespace.value)

    def may_draw(self) -> bool:
        return any(map(_RANDOM.search, (*self._reach.names.every, *self._reach.packages())))

    def _finish(self) -> None:
        """Add the surroundings, the installed packages and the files of code."""
        reach, modules = self._reach, self._reach.modules | self.found.modules
        packages = reach.packages() | {module.__name__.partition(".")[0] for module in modules}
        values = _surroundings(reach, packages, self._submitter.surroundings.read().settings)
        if not reach.names.every.isdisjoint(_READ_DESCRIPTIONS):
            values["__doc__"] = self.found.docstrings
        digests = {name: self._digester.digest(value) for name, value in values.items()}
        releases = {name: it for name in packages if name in sys.modules and (it := installed.release_of(name))}
        as_files = [module.__name__ for module in modules if code.is_own(module) and "__file__" in reach.names.every]
        sources = installed.digests_of_sources((unimported := _unimported(reach)) + as_files)
        self.parts = joined(self.parts, digests, releases | installed.compiled_modules(modules) | sources)
        runs_files = not reach.names.every.isdisjoint((*_START_PROGRAMS, *_LOAD_CODE))
        if "pathlib" in packages or runs_files or any(map(installed.has_own_source, unimported)):
            self.found.paths[""] = None  # it may come by paths of its own, so it must be watched


class Code(NamedTuple):
    """All that some values lead to, apart from the values themselves."""

    parts: Parts
    paths: tuple[str, ...]
    classes: dict[int, type]
    may_draw: bool = False


class _Known(NamedTuple):
    start: frozenset[Hashable]
    snapshot: weakref.ref[Snapshot]
    code: Code
    keeps: list[object]  # whose ids are in its key


def signature_of(found: Found) -> Hashable:
    """It is the same for values that lead to the same code, for as long as `found` is kept."""
    return (*map(id, found.named.values()), *found.unnamed, *found.functions, frozenset(found.modules))


def _of_unnamed(unnamed: Iterable[tuple[str, int]]) -> Parts:
    return joined(*({name: xxhash.xxh3_128_intdigest(b"%d %d" % (at, it))} for at, (name, it) in enumerate(unnamed)))


class CodeReader:
    """It reads again only when the pool finds a change. Its user must hold the submitter's lock."""

    def __init__(self, submitter: Submitter, ignored: Collection[str]) -> None:
        self._submitter, self._ignored = submitter, ignored
        self._known: dict[Hashable, _Known] = {}

    def read(self, found: Found) -> Code:
        known = self._known.get(signature := signature_of(found))
        if not known or _reached(self._submitter, known.start)[0] is not known.snapshot():
            if len(self._known) >= MOST_VERSIONS:
                self._known.clear()
            own_paths, found.paths = found.paths, {}
            try:
                reader = _Reader(self._submitter, found, self._ignored)
            finally:
                found.paths = own_paths
            parts = joined(reader.parts, _of_unnamed(found.unnamed))
            read = Code(parts, tuple(sorted(reader.found.paths)), reader.found.classes, reader.may_draw())
            keeps = [*found.named.values(), *(function.__globals__ for function in found.functions.values())]
            known = self._known[signature] = _Known(reader.start, weakref.ref(reader.snapshot), read, keeps)
        return known.code
