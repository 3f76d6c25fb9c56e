"""Arrays that overlap in memory, as a grid and its interior do. pickle would give each a copy of its own."""

from __future__ import annotations

import gc
import itertools
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

from slurmkit.pool.wire.arrays import is_array, is_plain_array, shared_mapping_of, whole_of
from slurmkit.pool.wire.values import ATOMIC, is_pickled_by_name

MOST_WORK = 1000  # to tell whether two arrays with gaps overlap, after which they are taken to


class Extent(NamedTuple):
    """The bytes in which some arrays lie. It is pickled once, and they as views of it."""

    memory: Any
    is_whole: bool  # it is all of the array that owns them


Links = dict[int, Extent]  # by the ids of the arrays


def may_overlap(arrays: list[Any]) -> bool:
    return len(arrays) > 1 and len(set(map(id, map(whole_of, arrays)))) < len(arrays)


def arrays_within(value: object, seen: dict[int, object]) -> Iterator[Any]:
    """It adds to `seen`, and passes over what is there. pandas copies before it writes, so its arrays are left out."""
    level = [value]
    while level:
        kinds = {kind for kind in set(map(type, level)) - ATOMIC if not is_pickled_by_name(kind)}
        kinds = {kind for kind in kinds if not str(kind.__module__).startswith("pandas")}
        new = {id(each): each for each in itertools.compress(level, map(kinds.__contains__, map(type, level)))}
        yield from (each for each in new.values() if is_plain_array(type(each)))
        level = [each for key, each in new.items() if key not in seen]
        seen.update(new)
        level = gc.get_referents(
            *((each.__closure__, each.__defaults__) if type(each) is FunctionType else each for each in level)
        )


def _bounds(array: Any) -> tuple[int, int]:
    """The addresses of its first byte, and of the one after its last."""
    start, reaches = array.ctypes.data, [(size - 1) * step for size, step in zip(array.shape, array.strides)]
    return start + sum(min(each, 0) for each in reaches), start + sum(max(each, 0) for each in reaches) + array.itemsize


def _neighbours(arrays: list[Any]) -> Iterator[tuple[list[Any], int, int]]:
    """The groups whose bounds run into each other, each with its own bounds."""
    group, start, stop = list[Any](), 0, 0
    for (first, last), array in sorted(zip(map(_bounds, arrays), arrays), key=lambda pair: pair[0]):
        if first >= stop:
            yield from [(group, start, stop)] if len(group) > 1 else []
            group, start = [], first
        group.append(array)
        stop = max(stop, last)
    yield from [(group, start, stop)] if len(group) > 1 else []


def _do_overlap(group: list[Any]) -> bool:
    """Two columns of a table do not, and need not bring the rest of it."""
    near = itertools.combinations(group, 2) if len(group) < 8 else zip(group, group[1:])
    largest, numpy = max(group, key=lambda array: array.nbytes), sys.modules["numpy"]
    pairs = itertools.chain(near, ((largest, other) for other in group if other is not largest))
    return any(numpy.may_share_memory(one, other, MOST_WORK) for one, other in pairs)


def links_among(arrays: Iterable[Any], wholes: dict[int, Extent] | None = None) -> Links:
    """For those that overlap. `wholes` keeps the extents that cover their owner, by its id, for later calls."""
    wholes, by_owner, links = {} if wholes is None else wholes, dict[int, list[Any]](), Links()
    for array in {id(array): array for array in arrays if array.size}.values():
        by_owner.setdefault(id(whole_of(array)), []).append(array)
    for key, views in by_owner.items():
        whole = whole_of(views[0])
        if key in wholes:
            links.update(dict.fromkeys(map(id, views), wholes[key]))
        elif len(views) > 1 and _is_plain_memory(whole):
            for group, start, stop in _neighbours(views):
                if any(array.flags.writeable for array in group) and _do_overlap(group):
                    memory = whole.ravel("K").view("u1")[start - whole.ctypes.data : stop - whole.ctypes.data]
                    extent = Extent(memory, memory.nbytes == whole.nbytes)
                    links.update(dict.fromkeys(map(id, group), extent))
                    wholes.update({key: extent} if extent.is_whole else {})
    return links


def _is_plain_memory(whole: Any) -> bool:
    return is_array(whole) and whole.flags.forc and not whole.dtype.hasobject and not shared_mapping_of(whole)


def _view(memory: Any, layout: tuple[Any, ...], is_writable: bool) -> Any:
    shape, dtype, offset, strides = layout
    array = type(memory)(shape, dtype, memory, offset, strides)
    array.flags.writeable &= is_writable
    return array


def reduce_to_view(array: Any, extent: Extent) -> Any:
    layout = array.shape, array.dtype, array.ctypes.data - extent.memory.ctypes.data, array.strides
    return _view, (extent.memory, layout, array.flags.writeable)
