"""Pickling the arrays that NumPy itself would copy for each task. Only a user who has one needs NumPy."""

from __future__ import annotations

import copyreg
import mmap
import os
import sys
import weakref
from contextlib import suppress
from typing import Any

ARRAY_BYTES = 32 << 10  # from this size, an array's memory is kept apart from the pickle that holds it
_written_files: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()  # in a worker
_inodes: weakref.WeakKeyDictionary[mmap.mmap, int | None] = weakref.WeakKeyDictionary()  # in the driver
read_only_copies: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # in a worker


def is_plain_array(kind: type) -> bool:
    return kind is getattr(sys.modules.get("numpy"), "ndarray", None)


def is_array(value: object) -> bool:
    return "numpy" in sys.modules and isinstance(value, getattr(sys.modules["numpy"], "ndarray", ()))


def with_attributes(array: Any, attributes: dict[str, Any] | None) -> Any:
    if attributes:
        vars(array).update(attributes)
    return array


def _view(array: Any, dtype: Any, kind: type, attributes: dict[str, Any] | None = None) -> Any:
    return with_attributes(array.view(dtype, kind), attributes)


def is_masked(array: Any) -> bool:
    return "numpy.ma" in sys.modules and type(array) is sys.modules["numpy.ma"].MaskedArray


def masked(data: Any, mask: Any, fill_value: Any, is_hard: bool) -> Any:
    import numpy.ma

    array: Any = numpy.ma.MaskedArray(data, mask, hard_mask=is_hard)
    array._fill_value = fill_value
    return array


def masking_of(array: Any) -> tuple[Any, ...]:
    """The arguments of `masked` after the data. The public `fill_value` would set a default that may not fit."""
    return sys.modules["numpy.ma"].getmask(array), array._fill_value, array.hardmask


def reduce_masked(array: Any) -> Any:
    """Reduce a masked array to its data and mask, which may then be views of others.

    Returns None for any other array.
    """
    return (masked, (array.data, *masking_of(array))) if is_masked(array) else None


def has_numpys_pickle(kind: type) -> bool:
    """Tell whether a class of arrays leaves its pickling to `ndarray`."""
    plain = sys.modules["numpy"].ndarray
    is_default = kind.__reduce__ is plain.__reduce__ and kind.__reduce_ex__ is plain.__reduce_ex__
    return is_default and kind not in copyreg.dispatch_table


def attributes_of(array: Any) -> dict[str, Any] | None:
    """Return what a subclass keeps beside its numbers, such as a unit. A memmap keeps only its mapping there."""
    is_carried = has_numpys_pickle(type(array)) and not isinstance(array, sys.modules["numpy"].memmap)
    return getattr(array, "__dict__", None) if is_carried else None


def reduce_exactly(array: Any) -> Any:
    """Keep what NumPy's pickle loses: a mask's memory, attributes or byte order. Returns None if it loses nothing."""
    if is_masked(array):
        return reduce_masked(array)
    is_swapped = array.dtype.names is None and not array.dtype.isnative and has_numpys_pickle(type(array))
    if not is_swapped and not attributes_of(array):
        return None
    numbers = sys.modules["numpy"].asarray(array).view(array.dtype.newbyteorder() if is_swapped else array.dtype)
    return _view, (numbers, array.dtype, type(array), attributes_of(array))


def reduce_small(array: Any) -> Any:
    """Reduce a small, plain `ndarray`. It is pickled and loaded in a third of the time that NumPy's own way takes."""
    if array.nbytes < ARRAY_BYTES and array.dtype.kind in "biufc" and array.flags.carray and array.size:
        return type(array), (array.shape, array.dtype, bytearray(array.data))
    return NotImplemented if array.dtype.isnative else reduce_exactly(array) or NotImplemented


def reduce_to_buffers(array: Any) -> Any:
    """Reduce to plain arrays of numbers, which alone give pickle their memory. Returns None to leave it to NumPy."""
    import numpy

    if array.nbytes < ARRAY_BYTES:
        return None
    kind = type(array)
    if kind is numpy.memmap:
        return _view, (numpy.asarray(array), array.dtype, kind)
    if kind is numpy.ndarray and array.dtype.kind in "mM":
        return _view, (array.view("i8"), array.dtype, kind)
    return None


def is_scattered(array: Any) -> bool:
    """Whether it is an array of numbers whose memory has gaps, as a column's has."""
    return is_plain_array(type(array)) and array.dtype.kind in "biufc" and not array.flags.forc


def whole_of(array: Any) -> Any:
    """The array of which it is a view, or itself."""
    # `as_strided` puts an object of its own between the two.
    while (base := array.base) is not None and (
        is_array(base) or (type(base).__name__ == "DummyArray" and is_array(base := base.base))
    ):
        array = base
    return array


def shared_mapping_of(array: Any) -> Any:
    """The memory that it shares with other processes, as that of a `SharedMemory` or a file. None if it is private."""
    whole = whole_of(array)
    memory = whole.base.obj if isinstance(whole.base, memoryview) else whole.base
    if hasattr(memory, "_wrapper"):  # multiprocessing's RawArray
        return memory
    is_private = getattr(whole, "mode", "") == "c" or type(memory) is not mmap.mmap
    return None if is_private else memory


def mapping_of(array: Any) -> Any:
    """The whole `numpy.memmap` of which it is a part, or None. A copy-on-write mapping counts as plain memory."""
    whole = whole_of(array)
    is_mapped = isinstance(whole, sys.modules["numpy"].memmap) and isinstance(whole.base, mmap.mmap)
    return whole if is_mapped and whole.mode != "c" and array.size else None


def _reopen(file: tuple[str, str, int, int], kind: type, layout: tuple[Any, ...], is_writable: bool) -> Any:
    import numpy

    name, mode, start, size = file
    if os.path.getsize(name) < start + size:  # NumPy would extend it
        raise OSError(f"{name} is shorter than the array that is mapped from it")
    whole = numpy.memmap(name, "u1", mode, start, size)  # type: ignore[call-overload]
    shape, dtype, offset, strides = layout
    array: Any = numpy.ndarray.__new__(kind, shape, dtype, whole, offset, strides)
    array.flags.writeable = is_writable
    if kind is numpy.memmap:
        array.filename, array.mode, array.offset = name, mode, start
    if is_writable:
        _written_files.add(whole.base)
    return array


def _read_only(array: Any) -> Any:
    array.flags.writeable = False
    read_only_copies[id(array)] = array
    return array


def reduce_to_read_only(array: Any) -> Any:
    """Reduce to a read-only copy, where a pickle cannot keep memory shared. A write to a plain copy would be lost."""
    return _read_only, (array.copy(),)


def _is_deleted(address: int) -> bool:
    """Whether the file that is mapped there has lost its name."""
    with suppress(OSError), open("/proc/self/maps", errors="replace") as lines:
        for line in lines:
            start, stop = (int(each, 16) for each in line.partition(" ")[0].split("-"))
            if start <= address < stop:
                return line.endswith(" (deleted)\n")
    return False


def _has_its_name(whole: Any) -> bool:
    """Whether a `numpy.memmap`'s name still leads to its file, and not to another or to none."""
    try:
        inode = os.stat(whole.filename or "").st_ino
    except OSError:
        return False
    if whole.base not in _inodes:
        _inodes[whole.base] = None if _is_deleted(whole.ctypes.data) else inode
    return _inodes[whole.base] == inode


def reduce_to_file(array: Any, whole: Any) -> Any:
    """Reduce a part of the mapping `whole` to its file. If the file has no name, a task gets a read-only copy."""
    import numpy

    if is_masked(array):
        return reduce_masked(array)
    is_plain = type(array) in (numpy.ndarray, numpy.memmap, numpy.recarray, numpy.matrix)
    if not (is_plain and _has_its_name(whole)):
        return reduce_to_read_only(array)
    file = str(whole.filename), "r" if whole.mode == "r" else "r+", whole.offset, whole.nbytes
    layout = array.shape, array.dtype, array.ctypes.data - whole.ctypes.data, array.strides
    return _reopen, (file, type(array), layout, array.flags.writeable)


def flush_written_files() -> None:
    """Flush the mapped files. On a network file system, other nodes see no write before this."""
    for mapping in list(_written_files):
        if not mapping.closed:
            mapping.flush()
