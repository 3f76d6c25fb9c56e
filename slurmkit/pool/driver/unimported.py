"""The user's modules that a task may import and the driver has not, which are read from their source."""

from __future__ import annotations

import functools
import os
import pkgutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path

from slurmkit.pool.driver.code import NO_NAMES, Names, names_in
from slurmkit.pool.wire.pickler import is_installed_file, is_own_file


def spec_of(name: str, folder: str = "") -> ModuleSpec | None:
    """Find a module without importing it or its package. `folder` is searched first, as a script's own is."""
    with suppress(ImportError, ValueError, KeyError, AttributeError):
        if "." not in name or (name in sys.modules and not folder):
            return (PathFinder.find_spec(name, [folder]) if folder else None) or find_spec(name)
        package = spec_of(name.rpartition(".")[0], folder)
        if package and package.submodule_search_locations:
            return PathFinder.find_spec(name, list(package.submodule_search_locations))
    return None


def is_in_the_project(spec: ModuleSpec) -> bool:
    places = [spec.origin] if spec.has_location else spec.submodule_search_locations or ()
    is_own = any(is_own_file(f"{place}.py") and not is_installed_file(str(place)) for place in places)
    return is_own and spec.name.partition(".")[0] != "slurmkit"


@functools.lru_cache(maxsize=1024)
def _names_in_source(path: str, _modified_ns: int, _size: int) -> Names:
    return names_in(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True))


def names_in_file(path: str) -> Names:
    try:
        state = os.stat(path)
        return _names_in_source(path, state.st_mtime_ns, state.st_size)
    except (OSError, SyntaxError, ValueError):  # the worker's import will say why
        return NO_NAMES


def imported_by(names: Names, package: str | None, folder: str = "") -> Iterator[str]:
    """Name the modules that some code may import. Its bytecode does not say which imports are relative."""
    parents = (package or "").split(".")
    prefixes = {".".join(parents[:count]) for count in range(len(parents) + 1)}
    for name in names.imports:
        for full in filter(None, (".".join(filter(None, (prefix, name))) for prefix in prefixes)):
            parts = full.split(".")
            yield from (".".join(parts[:count]) for count in range(1, len(parts) + 1))
            if (spec := spec_of(full, folder)) and is_in_the_project(spec):
                inside = pkgutil.iter_modules(list(spec.submodule_search_locations or ()))
                yield from (f"{full}.{each.name}" for each in inside if each.name in names.every)


def with_their_imports(
    modules: Iterable[str], folder: str = "", stops_at_imported: bool = False
) -> Iterator[tuple[str, ModuleSpec, Names]]:
    """Yield those modules that exist, and all that the user's own among them import. Only those have names."""
    known = set(waiting := list(modules))
    while waiting:
        if spec := spec_of(name := waiting.pop(), folder):
            is_read = is_own_file(str(spec.origin)) and not (stops_at_imported and name in sys.modules)
            yield name, spec, (names := names_in_file(str(spec.origin)) if is_read else NO_NAMES)
            waiting += (further := set(imported_by(names, spec.parent, folder)) - known)
            known |= further
