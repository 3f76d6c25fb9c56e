"""The attributes of installed libraries that the user's code assigns to, which travel as its own globals do."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from slurmkit.pool.driver.code import is_users
from slurmkit.pool.driver.statements import (
    GLOBALS,
    follow,
    paths_in,
    statements_of,
)
from slurmkit.pool.wire.pickler import is_importable
from slurmkit.pool.wire.values import ATOMIC


class Assigned(NamedTuple):
    """An attribute of a library's module or class that the user's code assigns to."""

    owner: Any
    name: str


def is_a_librarys(value: object) -> bool:
    """Whether it is a module or class that is neither the user's nor `sys`, whose attributes are a process's own."""
    module = sys.modules.get(value.__module__) if isinstance(value, type) else value
    return isinstance(module, ModuleType) and module is not sys and not is_users(vars(module))


def _imported_by(code: CodeType) -> list[Any]:
    """List what the code's own `import` statements give."""
    found: list[Any] = []
    for step in (step for steps in statements_of(code) for step in steps if step.opname.startswith("IMPORT_")):
        if step.opname == "IMPORT_NAME":
            found += [sys.modules.get(step.argval.partition(".")[0]), module := sys.modules.get(step.argval)]
        elif step.opname == "IMPORT_FROM":
            found.append(follow(module, [step.argval]))
    return found


def assigned_in_libraries(code: CodeType, variables: dict[str, Any]) -> Iterator[Assigned]:
    """Yield what the code assigns to, as by `Image.MAX_IMAGE_PIXELS = None`, `constants.g *= 2` or `setattr`."""
    for steps in statements_of(code):
        paths, name = list(paths_in(steps)), steps[-1].argval
        if is_computed := steps[0].argval == "setattr":
            paths = paths[1:2]
        elif steps[-1].opname == "STORE_ATTR":
            paths = [path for path in paths if path[-1] is steps[-2]] or [path[:-1] for path in paths[:1] if path[1:]]
        else:
            continue
        for first, *rest in paths:
            is_global = first.opname in GLOBALS
            for start in [variables.get(first.argval)] if is_global else _imported_by(code):
                owner = follow(start, (step.argval for step in rest))
                if is_a_librarys(owner) and (isinstance(owner, ModuleType) or is_importable(owner)):
                    public = (key for key, value in vars(owner).items() if key[0] != "_" and type(value) in ATOMIC)
                    names = public if is_computed else [name] if is_global or name in vars(owner) else []
                    yield from (Assigned(owner, each) for each in names)
