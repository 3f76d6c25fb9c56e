"""Pickling the arrays that NumPy itself would copy for each task. Only a user who has one needs NumPy."""

from __future__ import annotations

import mmap
import sys
from collections.abc import Callable
from typing import Any

from slurmkit.pool.wire.blocks import BLOCK_BYTES


class OpensMappedFiles:
    """A task whose memory-mapped arrays travel as their files' names, so that what it writes reaches those files."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function

    def __call__(self) -> Any:
        return self._function()


def is_array(value: object) -> bool:
    return "numpy" in sys.modules and isinstance(value, getattr(sys.modules["numpy"], "ndarray", ()))


def _view(array: Any, dtype: Any, kind: type) -> Any:
    return array.view(dtype, kind)


def _masked(data: Any, mask: Any, fill_value: Any) -> Any:
    import numpy.ma

    return numpy.ma.MaskedArray(data, mask, fill_value=fill_value)


def reduce_to_buffers(array: Any) -> Any:
    """As plain arrays of numbers, which alone give pickle their memory. None to leave it to NumPy."""
    import numpy

    if array.nbytes < BLOCK_BYTES:
        return None
    kind = type(array)
    if kind is numpy.memmap:
        return _view, (numpy.asarray(array), array.dtype, kind)
    if kind is numpy.ndarray and array.dtype.kind in "mM":
        return _view, (array.view("i8"), array.dtype, kind)
    if "numpy.ma" in sys.modules and kind is numpy.ma.MaskedArray:
        return _masked, (array.data, numpy.ma.getmask(array), array.fill_value)
    return None


def _reopen(file: tuple[str, str, int, int], kind: type, layout: tuple[Any, ...]) -> Any:
    import numpy

    name, mode, start, size = file
    whole = numpy.memmap(name, "u1", mode, start, size)  # type: ignore[call-overload]
    shape, dtype, offset, strides = layout
    array: Any = numpy.ndarray.__new__(kind, shape, dtype, whole, offset, strides)
    if kind is numpy.memmap:
        array.filename, array.mode, array.offset = name, mode, start
    return array


def reduce_to_file(array: Any) -> Any:
    """None unless it is all or part of a `numpy.memmap` that stands for its file."""
    import numpy

    whole = array
    while isinstance(whole.base, numpy.ndarray):
        whole = whole.base
    is_mapped = isinstance(whole, numpy.memmap) and isinstance(whole.base, mmap.mmap) and whole.filename
    if not is_mapped or whole.mode == "c" or type(array) not in (numpy.ndarray, numpy.memmap) or not array.size:
        return None
    file = str(whole.filename), "r" if whole.mode == "r" else "r+", whole.offset, whole.nbytes
    return _reopen, (
        file,
        type(array),
        (array.shape, array.dtype, array.ctypes.data - whole.ctypes.data, array.strides),
    )
