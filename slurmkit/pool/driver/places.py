"""Finding where an installed library keeps what some code names."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from slurmkit.pool.driver.code import is_users
from slurmkit.pool.driver.statements import GLOBALS, Steps, follow, statements_of
from slurmkit.pool.wire.pickler import is_importable
from slurmkit.pool.wire.values import ATOMIC


class Place(NamedTuple):
    """A value, and the attributes that lead to it from a library's module. `module` is empty if none is known to."""

    value: Any
    module: str = ""
    path: tuple[str, ...] = ()

    @property
    def is_a_namespace(self) -> bool:
        return isinstance(self.value, (ModuleType, type))

    def attribute(self, name: str) -> Place:
        bases = self.value.__mro__ if isinstance(self.value, type) else ()
        owner = next((place_of(base) for base in bases if name in vars(base)), self)
        return place_of(follow(owner.value, [name]), owner.module, (*owner.path, name))

    def follow(self, names: Iterable[str]) -> Place:
        return functools.reduce(Place.attribute, names, self)


def is_a_librarys(value: object) -> bool:
    """Whether it is a module or class that is neither the user's nor `sys`, whose attributes are a process's own."""
    module = sys.modules.get(value.__module__) if isinstance(value, type) else value
    return isinstance(module, ModuleType) and module is not sys and not is_users(vars(module))


def place_of(value: Any, module: str = "", path: tuple[str, ...] = ()) -> Place:
    """Return the place of a value that was found at `path`. A module or class is known by its own name."""
    if isinstance(value, ModuleType):
        return Place(value, value.__name__ if is_a_librarys(value) else "")
    if isinstance(value, type):
        is_named = is_a_librarys(value) and is_importable(value)
        return Place(value, value.__module__, tuple(value.__qualname__.split("."))) if is_named else Place(value)
    return Place(value, module, path)


def place_named(dotted: str) -> Place:
    """Return the place of a name such as "package.module.Class", without importing anything."""
    module, attributes = dotted, list[str]()
    while module and module not in sys.modules:
        module, _, last = module.rpartition(".")
        attributes.insert(0, last)
    return place_of(sys.modules.get(module)).follow(attributes)


def place_within(module: object, value: object) -> Place:
    """Return the place of a value among a module's globals."""
    names = (name for name, each in list(getattr(module, "__dict__", {}).items()) if each is value)
    name = next(names, "")
    return place_of(module).attribute(name) if name else place_of(value)


def _imported_by(code: CodeType) -> dict[str, Place]:
    """Return what the code's own `import` statements bind to each name."""
    found, module = dict[str, Place](), ""
    for steps in statements_of(code):
        for step in (step for step in steps if step.opname == "IMPORT_NAME"):
            module = step.argval
            found[steps[-1].argval] = place_named(module.partition(".")[0])
        if names := [step.argval for step in steps if step.opname == "IMPORT_FROM"]:
            is_renamed = module.endswith(f".{names[-1]}")  # as by `import package.module as name`
            found[steps[-1].argval] = place_named(module if is_renamed else f"{module}.{names[-1]}")
    return found


@functools.lru_cache(maxsize=4096)
def _modules_with(name: str, _modules: int) -> list[ModuleType]:
    return [each for each in list(sys.modules.values()) if type(each) is ModuleType and name in vars(each)]


class Scope:
    """The variables of some code. `given` has what some of them may be."""

    def __init__(self, code: CodeType, variables: dict[str, Any], given: Mapping[str, Place] | None = None) -> None:
        self.code, self.variables, self.given = code, variables, given or {}
        self.module = place_named(str(variables.get("__name__")))  # with no place if it is the user's

    @functools.cached_property
    def _imports(self) -> dict[str, Place]:
        return _imported_by(self.code)

    def with_alias(self, name: str, place: Place) -> Scope:
        other = Scope(self.code, self.variables, {name: place})
        other._imports = self._imports
        return other

    def _global(self, name: str) -> Place:
        if self.module.module:
            return self.module.attribute(name)
        value = self.variables.get(name)
        if type(value) in ATOMIC or isinstance(value, (ModuleType, type)):
            return place_of(value)
        # It may have come as by `from matplotlib import rcParams`.
        if name in self._imports and self._imports[name].value is value:
            return self._imports[name]
        modules = _modules_with(name, len(sys.modules))
        holder = next((each for each in modules if vars(each).get(name) is value and is_a_librarys(each)), None)
        return place_of(holder).attribute(name) if holder else Place(value)

    def place_at(self, path: Steps) -> Place:
        """Return the place of a variable's attributes. A local one is known only if it is given or imported."""
        if (name := path[0].argval) in self.given:
            start = self.given[name]
        else:
            start = self._global(name) if path[0].opname in GLOBALS else self._imports.get(name, Place(None))
        return start.follow(step.argval for step in path[1:])


def called_with(function: FunctionType, argument: Place) -> Scope:
    """Return the scope of a function that has `argument` for any of its parameters."""
    code = function.__code__
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return Scope(code, function.__globals__, dict.fromkeys(parameters, argument))
