"""Arrays that overlap in memory, as a grid and its interior do. pickle would give each a copy of its own."""

from __future__ import annotations

import gc
import itertools
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

from slurmkit.pool.wire.arrays import (
    attributes_of,
    has_numpys_pickle,
    is_array,
    is_masked,
    masked,
    masking_of,
    reduce_to_read_only,
    shared_mapping_of,
    whole_of,
    with_attributes,
)
from slurmkit.pool.wire.values import ATOMIC, is_pickled_by_name

MOST_WORK = 1000  # to tell whether two arrays with gaps overlap, after which they are taken to

Links = dict[int, Any]  # how to pickle some arrays, as `__reduce__` would say, by their ids


def may_overlap(arrays: list[Any]) -> bool:
    return len(arrays) > 1 and len(set(map(id, map(whole_of, arrays)))) < len(arrays)


def _holder(value: Any) -> Any:
    """What to ask the garbage collector about. It would follow a function's globals, and not an array's items."""
    if type(value) is FunctionType:
        return value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
    if is_array(value) and value.dtype.hasobject:
        return sys.modules["numpy"].asarray(value).tolist(), getattr(value, "__dict__", None)
    return value


def arrays_within(value: object, seen: dict[int, object]) -> Iterator[Any]:
    """Yield the arrays that a value holds.

    It adds to `seen`, and passes over what is there. pandas copies before it writes, so its arrays are left out.
    """
    level, array_type = [value], getattr(sys.modules.get("numpy"), "ndarray", ())
    while level:
        kinds = {kind for kind in set(map(type, level)) - ATOMIC if not is_pickled_by_name(kind)}
        if of_pandas := {kind for kind in kinds if str(kind.__module__).startswith("pandas")}:
            kinds -= of_pandas
            seen.update((id(each), each) for each in level if type(each) in of_pandas and hasattr(type(each), "iloc"))
        new = {id(each): each for each in itertools.compress(level, map(kinds.__contains__, map(type, level)))}
        array_kinds = {kind for kind in kinds if issubclass(kind, array_type)}
        yield from (each for each in new.values() if type(each) in array_kinds) if array_kinds else ()
        level = [each for key, each in new.items() if key not in seen]
        seen.update(new)
        level = gc.get_referents(*(map(_holder, level) if array_kinds or FunctionType in kinds else level))


def bounds(array: Any) -> tuple[int, int]:
    """The addresses of its first byte, and of the one after its last."""
    start, reaches = array.ctypes.data, [(size - 1) * step for size, step in zip(array.shape, array.strides)]
    return start + sum(min(each, 0) for each in reaches), start + sum(max(each, 0) for each in reaches) + array.itemsize


def _neighbours(arrays: list[Any]) -> Iterator[tuple[list[Any], int, int]]:
    """The groups whose bounds run into each other, each with its own bounds."""
    group, start, stop = list[Any](), 0, 0
    for (first, last), array in sorted(zip(map(bounds, arrays), arrays), key=lambda pair: pair[0]):
        if first >= stop:
            yield from [(group, start, stop)] if len(group) > 1 else []
            group, start = [], first
        group.append(array)
        stop = max(stop, last)
    yield from [(group, start, stop)] if len(group) > 1 else []


def overlap(one: Any, other: Any) -> bool:
    return bool(sys.modules["numpy"].may_share_memory(one, other, MOST_WORK))


def _do_overlap(group: list[Any]) -> bool:
    """Tell whether any of the arrays overlap. Two columns of a table do not, and need not bring the rest of it."""
    near = itertools.combinations(group, 2) if len(group) < 8 else zip(group, group[1:])
    largest = max(group, key=lambda array: array.nbytes)
    pairs = itertools.chain(near, ((largest, other) for other in group if other is not largest))
    return any(itertools.starmap(overlap, pairs))


def by_owner(arrays: Iterable[Any]) -> dict[int, list[Any]]:
    """Group the arrays that are not empty by the id of the array that has their memory."""
    found = dict[int, list[Any]]()
    for array in {id(array): array for array in arrays if array.size}.values():
        found.setdefault(id(whole_of(array)), []).append(array)
    return found


def can_be_a_view(array: Any) -> bool:
    """Whether its type, layout, bytes and attributes are all that it has."""
    return has_numpys_pickle(type(array.data if is_masked(array) else array)) and not array.dtype.hasobject


def links_among(arrays: Iterable[Any], wholes: dict[int, Any] | None = None) -> Links:
    """Link the arrays that overlap. They travel as views of the bytes that they cover, or else as read-only copies.

    `wholes` keeps the bytes that cover their owner, by its id, for later calls.
    """
    wholes, links = {} if wholes is None else wholes, Links()
    for key, views in by_owner(arrays).items():
        whole = whole_of(views[0])
        if key in wholes and all(map(can_be_a_view, views)):
            links |= _links_to(wholes[key], views)
        elif len(views) > 1 and shared_mapping_of(whole) is None:
            for group, start, stop in _neighbours(views):
                if not any(array.flags.writeable for array in group) or not _do_overlap(group):
                    continue
                if whole.flags.forc and not whole.dtype.hasobject and all(map(can_be_a_view, group)):
                    memory = bytes_of(whole)[start - whole.ctypes.data : stop - whole.ctypes.data]
                    links |= _links_to(memory, group)
                    wholes.update({key: memory} if memory.nbytes == whole.nbytes else {})
                else:
                    links |= {id(array): reduce_to_read_only(array) for array in group}
    return links


def _links_to(memory: Any, arrays: list[Any]) -> Links:
    return {id(array): reduce_to_view(array, memory, memory.ctypes.data) for array in arrays}


def bytes_of(array: Any) -> Any:
    return sys.modules["numpy"].asarray(array).ravel("K").view("u1")


def _view(
    memory: Any, kind: type, layout: tuple[Any, ...], is_writable: bool, masking: tuple[Any, ...], attributes: Any
) -> Any:
    shape, dtype, offset, strides = layout
    array = sys.modules["numpy"].ndarray.__new__(kind, shape, dtype, memory, offset, strides)
    array.flags.writeable &= is_writable
    array = with_attributes(array, attributes)
    return masked(array, *masking) if masking else array


def reduce_to_view(array: Any, memory: object, address: int) -> Any:
    """Reduce an array to a view. `memory` is loaded as an array of bytes, whose original is at `address`."""
    data, masking = (array.data, masking_of(array)) if is_masked(array) else (array, ())
    layout = array.shape, array.dtype, array.ctypes.data - address, array.strides
    return _view, (memory, type(data), layout, array.flags.writeable, masking, attributes_of(data))
