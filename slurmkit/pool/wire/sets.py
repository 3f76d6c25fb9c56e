"""Sets that iterate in a given order. Python's own follow their hashes and their history, which a pickle loses."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Iterator
from reprlib import recursive_repr
from typing import Any

from slurmkit.pool.wire.values import is_constant

MOST_REMOVED = 64  # up to so many members get their old places back if they are added again


class _LikeItsBase(type):
    """Makes `type(value) == set` hold, and a table of types find it."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__base__

    def __hash__(cls) -> int:
        return hash(cls.__base__)


def _noting_growth(method: Any) -> Any:
    def grow(self: OrderedSet, *arguments: Any) -> Any:
        self._has_grown = True
        return method(self, *arguments)

    return grow


class OrderedSet(set[Any], metaclass=_LikeItsBase):
    """Members that are added later come last. It is pickled as a plain set."""

    __slots__ = ("_backwards", "_has_grown")

    def __init__(self, members: Iterable[Any] = ()) -> None:
        listed = list(members)
        super().__init__(listed)
        self._backwards: list[Any] = (listed if len(listed) == len(self) else list(dict.fromkeys(listed)))[::-1]
        self._has_grown = False

    add, update, __ior__ = map(_noting_growth, (set.add, set.update, set.__ior__))
    symmetric_difference_update, __ixor__ = map(_noting_growth, (set.symmetric_difference_update, set.__ixor__))

    def __iter__(self) -> Iterator[Any]:
        backwards: list[object] = self._backwards
        if not self._has_grown and len(backwards) == len(self):
            return reversed(backwards)
        if len(backwards) > len(self) + MOST_REMOVED:  # or taking the first member again and again would be quadratic
            self._forget_removed()
        return itertools.chain(filter(self.__contains__, reversed(backwards)), self._added())

    def _added(self) -> Iterator[Any]:
        yield from self.difference(self._backwards) if self._backwards else super().__iter__()

    def _forget_removed(self) -> None:
        while self._backwards and self._backwards[-1] not in self:
            self._backwards.pop()

    def pop(self) -> Any:
        self._forget_removed()
        if not self._backwards:
            return super().pop()
        self.remove(first := self._backwards[-1])
        return first

    def copy(self) -> OrderedSet:
        return OrderedSet(self)

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> OrderedSet:
        made = memo[id(self)] = OrderedSet()
        fill_set(made, copy.deepcopy(list(self), memo))
        return made

    def __reduce_ex__(self, protocol: object) -> Any:
        members = list(self)
        return (set, (members,)) if all(map(is_constant, members)) else (set, (), members, None, None, set.update)

    @recursive_repr("set(...)")
    def __repr__(self) -> str:
        return f"{{{', '.join(map(repr, self))}}}" if self else "set()"


class OrderedFrozenset(frozenset[Any], metaclass=_LikeItsBase):
    """It is pickled as a plain frozenset."""

    __slots__ = ("_members",)

    def __init__(self, members: Iterable[Any] = ()) -> None:
        self._members = tuple(members)
        if len(self._members) != len(self):  # there were repeats, or it was an iterator that `__new__` has emptied
            self._members = tuple(super().__iter__())

    def __iter__(self) -> Iterator[Any]:
        return iter(self._members)

    def copy(self) -> OrderedFrozenset:
        return self

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> OrderedFrozenset:
        return OrderedFrozenset(copy.deepcopy(self._members, memo))

    def __reduce_ex__(self, protocol: object) -> Any:
        return frozenset, (self._members,)

    @recursive_repr("frozenset(...)")
    def __repr__(self) -> str:
        return f"frozenset({{{', '.join(map(repr, self))}}})" if self else "frozenset()"


OrderedSet.__name__, OrderedFrozenset.__name__ = "set", "frozenset"


def make_set(members: list[Any], is_frozen: bool) -> Any:
    """Make a set that iterates as `members` does: a plain one, if that happens to."""
    plain = frozenset(members) if is_frozen else set(members)
    if all(one is other for one, other in zip(plain, members)):
        return plain
    return OrderedFrozenset(members) if is_frozen else OrderedSet(members)


def fill_set(empty: OrderedSet, members: list[Any]) -> None:
    OrderedSet.__init__(empty, members)


def reduce_set(value: Any) -> Any:
    """Reduce a set or frozenset so that it keeps its order."""
    members, is_frozen = list(value), isinstance(value, frozenset)
    if is_frozen or all(map(is_constant, members)):
        return make_set, (members, is_frozen)
    return OrderedSet, (), members, None, None, fill_set  # first empty, since its members may refer to it
