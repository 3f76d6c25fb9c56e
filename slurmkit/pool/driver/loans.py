"""Arguments that are part of a global, or of a map's function. A task borrows them from its worker's copy of that.

A copy of its own would not do for anything that can change or is equal only to itself. A global always offers its
arrays and instances. It may have millions of lists and dictionaries, and offers those once an argument is among them.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from slurmkit.pool.wire.arrays import is_array, reduce_to_read_only, shared_mapping_of, whole_of
from slurmkit.pool.wire.pickler import Call
from slurmkit.pool.wire.values import ATOMIC, containers_among, shared_objects
from slurmkit.pool.wire.views import (
    Links,
    arrays_within,
    bounds,
    by_owner,
    bytes_of,
    can_be_a_view,
    overlap,
    reduce_to_view,
)
from slurmkit.pool.worker import loans
from slurmkit.pool.worker.loans import Key, Place


def lendable_within(value: object, met: list[Any]) -> list[Any]:
    """Return those of `met` that `value` holds. The others were made only to be pickled."""
    seen: dict[int, object] = {}
    if met:
        list(arrays_within(value, seen))
    held = (each for each in met if id(each) in seen)
    return [each for each in held if not is_array(each) or shared_mapping_of(each) is None]


def containers_within(*values: object) -> set[int]:
    """Return the ids of the containers that some values are or hold."""
    seen: dict[int, object] = {}
    list(arrays_within(values, seen))
    seen.pop(id(values), None)
    return set(map(id, containers_among(seen.values())))


class Given:
    """The arguments of some tasks, or None for those that are not known yet. They are searched only if need be."""

    def __init__(self, arguments: Sequence[Any] | None) -> None:
        self.known = arguments

    @functools.cached_property
    def _held_elsewhere(self) -> dict[int, Any]:
        seen: dict[int, Any] = {}
        shared_objects(items := self.known or (), seen)
        if not ATOMIC.issuperset(map(type, items)):  # their one owner may be a global
            seen.update(zip(map(id, items), items))
        return seen

    @functools.cached_property
    def containers(self) -> set[int]:
        """The ids of those that something else may hold too."""
        return set(map(id, containers_among(self._held_elsewhere.values())))

    def has_any(self, ids: Collection[int]) -> bool:
        return bool(ids) and (self.known is None or any(map(ids.__contains__, self._held_elsewhere)))

    def has_containers(self) -> bool:
        return self.known is None or bool(self.containers)


class _Host:
    """A lender's array with no gaps, of which arguments can be views."""

    def __init__(self, array: Any, place: Place) -> None:
        self._key, self._address, self._memory = place[0], array.ctypes.data, Call(bytes_of, Call(loans.find, place))

    def reduce(self, view: Any) -> Any:
        return loans.note, (self._key, _as_call(reduce_to_view(view, self._memory, self._address)))


class Lenders:
    """What some globals have to lend. `by_name` has those with no whole pickle, of which a worker has its own."""

    def __init__(self, lendable: Mapping[Key, list[Any]], by_name: Mapping[Key, object]) -> None:
        self.lendable, self.by_name, self.has_lent = lendable, by_name, False
        self.places: dict[int, Place] = {id(value): (key, None) for key, value in by_name.items()}
        self._array_places: dict[int, Place] = {}  # apart, since an array inside pandas must not be lent
        self.containers: dict[int, Place] = {}  # apart, since it takes a slower pickler to notice them
        arrays = []
        for key, objects in lendable.items():
            containers = set(map(id, containers_among(objects)))
            for index, each in enumerate(objects):
                places = self.containers if id(each) in containers else self.places
                if is_array(each):
                    arrays.append(each)
                    places = self._array_places
                places.setdefault(id(each), (key, index))
        self._arrays = by_owner(arrays)
        self._bounds: dict[int, Any] = {}
        self._wholes: dict[int, _Host | None] = {}  # the lender's array that has all of an owner's memory

    def reduce(self, value: object) -> Any:
        """Reduce a value that is in `places` to its place."""
        self.has_lent = True
        return loans.borrow, (self.places[id(value)],)

    def stand_in_for(self, container: object) -> Call:
        self.has_lent = True
        return Call(loans.borrow, self.containers[id(container)])

    def may_overlap(self, arrays: list[Any]) -> bool:
        return bool(self._arrays) and any(id(whole_of(array)) in self._arrays for array in arrays)

    def links(self, arrays: Iterable[Any]) -> Links:
        """Link the arrays of one task that share memory with a lender's."""
        links = Links()
        for owner, views in by_owner(arrays).items() if self._arrays else ():
            if owner in self._arrays:
                links |= self._links_of(owner, views)
        self.has_lent |= bool(links)
        return links

    def _overlapping(self, owner: int, view: Any) -> list[Any]:
        if owner not in self._bounds:  # a global may be a long list of one table's rows
            self._bounds[owner] = sys.modules["numpy"].array(list(map(bounds, self._arrays[owner]))).T
        (starts, stops), (start, stop) = self._bounds[owner], bounds(view)
        near = [self._arrays[owner][at] for at in ((starts < stop) & (start < stops)).nonzero()[0]]
        return [each for each in near if (each.flags.writeable or view.flags.writeable) and overlap(each, view)]

    def _links_of(self, owner: int, views: list[Any]) -> Links:
        """Link the views of one array.

        If any of them cannot be borrowed, all are read-only copies, and what they overlap is read-only too.
        """
        if owner not in self._wholes:
            whole = whole_of(views[0])
            self._wholes[owner] = self._host_among([whole]) if owner in self._array_places else None
        if (host := self._wholes[owner]) and all(map(can_be_a_view, views)):  # the usual case, with no search
            return {id(view): self._link(view, host) for view in views}
        found = {id(view): others for view in views if (others := self._overlapping(owner, view))}
        links = {
            id(view): self._link(view, self._host_of(view, found[id(view)])) for view in views if id(view) in found
        }
        if all(links.values()):
            return links
        places = [self._array_places[id(each)] for others in found.values() for each in others]
        return {id(view): (loans.keep_apart, (_as_call(reduce_to_read_only(view)), places)) for view in views}

    def _host_among(self, arrays: Iterable[Any]) -> _Host | None:
        fit = (each for each in arrays if each.flags.forc and each.dtype.isnative and can_be_a_view(each))
        return next((_Host(each, self._array_places[id(each)]) for each in fit), None)

    def _host_of(self, view: Any, others: list[Any]) -> _Host | None:
        start, stop = bounds(view)
        around = (each for each in others if bounds(each)[0] <= start and stop <= bounds(each)[1])
        return self._host_among(around) if can_be_a_view(view) else None

    def _link(self, view: Any, host: _Host | None) -> Any:
        if place := self._array_places.get(id(view)):
            return loans.borrow, (place,)
        return host and host.reduce(view)


def _as_call(reduced: tuple[Any, tuple[Any, ...]]) -> Call:
    return Call(reduced[0], *reduced[1])


NO_LENDERS = Lenders({}, {})
NO_ARGUMENTS, ANY_ARGUMENTS = Given(()), Given(None)
