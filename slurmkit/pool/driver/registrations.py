"""The classes that have been registered with an abstract base class, as by `Sequence.register(Rows)`."""

from __future__ import annotations

import abc
import functools
import inspect
import sys
from collections.abc import Mapping, Set
from typing import Any

from slurmkit.pool.driver import code
from slurmkit.pool.driver.code import Probe
from slurmkit.pool.wire.messages import ClassName, Registration
from slurmkit.pool.wire.pickler import is_sent_by_value


def _is_current(token: object, _absent: object) -> bool:
    return abc.get_cache_token() == token


def probe() -> Probe:
    """Return a probe that holds until the next registration."""
    return _is_current, abc.get_cache_token(), True


@functools.lru_cache(maxsize=1)
def _pairs(_token: object) -> list[tuple[type, Any]]:
    """List each base, with a weak reference to a class that is registered with it."""
    classes, level = dict[int, type](), [object]
    while level:
        new = {id(each): each for kind in level for each in type.__subclasses__(kind) if id(each) not in classes}
        classes |= new
        level = list(new.values())
    bases = [kind for kind in classes.values() if isinstance(kind, abc.ABCMeta) and "_abc_impl" in vars(kind)]
    return [(base, registered) for base in bases for registered in abc._get_dump(base)[0]]  # type: ignore[attr-defined]


def _has_its_name(kind: type | None) -> bool:
    """Tell what `is_importable` does, without making a library warn of its deprecated classes."""
    if kind is None or not isinstance(kind.__module__, str) or is_sent_by_value(kind.__module__):
        return False
    found: object = sys.modules.get(kind.__module__)
    for name in kind.__qualname__.split("."):
        found = inspect.getattr_static(found, name, None)
    return found is kind


def bases_of(kind: type) -> list[tuple[str, str, int]]:
    """The names of those that a worker imports, and ids that change at a reload. The script's own bring their lists."""
    bases = (base for base, registered in _pairs(abc.get_cache_token()) if registered() is kind)
    return sorted((base.__module__, base.__qualname__, id(base)) for base in bases if _has_its_name(base))


def _name_of(kind: type) -> ClassName:
    return kind.__module__, kind.__qualname__, code.is_own(sys.modules[kind.__module__])


@functools.lru_cache(maxsize=1)
def _by_name(token: object, _reloads: int) -> list[Registration]:
    pairs = [(base, registered()) for base, registered in _pairs(token)]
    return sorted(
        (_name_of(base), _name_of(kind)) for base, kind in pairs if _has_its_name(base) and _has_its_name(kind)
    )


def between_imported(reloads: Mapping[str, int]) -> list[Registration]:
    """List the registrations between imported classes.

    There is no telling those that the script has made from those that a worker's imports will make again.
    """
    return _by_name(abc.get_cache_token(), sum(reloads.values()))


def modules_among(imports: Set[str], registrations: list[Registration]) -> set[str]:
    """Name the modules that a task imports itself, and that a worker must have beforehand to register their classes.

    An installed library is left out, since a task may set variables before it imports one.
    """
    modules = {module for pair in registrations for module, _, _ in pair} & imports if imports else ()
    return {name for name in modules if "-packages" not in str(getattr(sys.modules.get(name), "__file__", ""))}
