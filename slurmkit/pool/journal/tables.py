"""The contents of arrays, tensors and pandas' objects, however they were built and are laid out in memory."""

from __future__ import annotations

import sys
from typing import Any

from slurmkit.pool.wire.arrays import is_plain_array


def _of_array(array: Any) -> list[Any]:
    if array.dtype.hasobject:
        return [repr(array.dtype), array.shape, array.ravel().tolist()]
    if array.dtype.char in "gG":  # a long double has bytes that it does not use
        return [array.dtype.str, array.astype(str)]
    if array.dtype.names:  # the bytes between its fields may be anything
        return [repr(array.dtype), array.shape, *(array[name] for name in array.dtype.names)]
    return [array.dtype.str, array.shape, memoryview(array.ravel().view("u1")) if array.nbytes else b""]


def _values_of(column: Any) -> list[Any]:
    """Take apart a Series or an Index, leaving out its labels."""
    pandas, dtype = sys.modules["pandas"], column.dtype
    if isinstance(dtype, pandas.CategoricalDtype):
        return [dtype.categories, dtype.ordered, column.array.codes]
    if isinstance(dtype, pandas.DatetimeTZDtype):
        return [str(dtype), column.array.tz_convert(None).to_numpy()]
    return [
        repr(dtype),
        column.to_numpy(dtype=object if isinstance(dtype, pandas.api.extensions.ExtensionDtype) else None),
    ]


def _of_pandas(value: Any) -> list[Any] | None:
    pandas = sys.modules["pandas"]
    if isinstance(value, pandas.MultiIndex):
        return [*map(value.get_level_values, range(value.nlevels))]
    if isinstance(value, pandas.Index):
        return [value.name, getattr(value, "freqstr", None), *_values_of(value)]
    if not isinstance(value, (pandas.Series, pandas.DataFrame)):
        return None
    labels = [type(value), value.attrs or None, *value.axes, *(getattr(value, name, None) for name in value._metadata)]
    columns = [value] if isinstance(value, pandas.Series) else [column for _, column in value.items()]
    return labels + [part for column in columns for part in _values_of(column)]


def _of_tensor(tensor: Any) -> list[Any]:
    """Take apart a tensor, whose pickle has the address of its memory."""
    dense = tensor.detach().cpu().to_dense().resolve_conj().resolve_neg().contiguous()
    data = dense.reshape(-1).view(sys.modules["torch"].uint8).numpy()
    return [type(tensor), str(tensor.dtype), str(tensor.layout), tuple(tensor.shape), tensor.requires_grad, data]


def parts_of_table(value: Any) -> list[Any] | None:
    """Return values that are equal for two such objects only if those are. None for any other kind of object."""
    if is_plain_array(type(value)):
        return _of_array(value)
    if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        return _of_tensor(value)
    return _of_pandas(value) if "pandas" in sys.modules else None
