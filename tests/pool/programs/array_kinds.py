"""An array keeps what NumPy's own pickle loses: a subclass's attributes, and the order of its bytes."""

import numpy as np
from checking import pool_in_a_folder, same


class Length(np.ndarray):
    def __array_finalize__(self, source):
        self.unit = getattr(source, "unit", "m")


def lengths(count, unit):
    array = np.arange(float(count)).view(Length)
    array.unit = unit
    return array


def facts(array):
    return type(array).__name__, getattr(array, "unit", None), array.dtype.str, array.tobytes()


def relabel(array):
    seen, array.unit = array.unit, "ft"
    return seen


def arrays(count):
    route, swapped = lengths(count, "km"), np.arange(count, dtype=">i4")
    dates, masked = swapped.astype(">M8[s]"), np.ma.masked_less(swapped, 0)
    return [route, route[:2], route[::2], swapped, swapped[::2], dates[::2], masked[::2], route.astype(">f8")[::2]]


with pool_in_a_folder(1) as pool:
    for count in (4, 100_000):
        each = arrays(count)
        expected = list(map(facts, each))
        same(list(pool.map(facts, each)), expected)
        same([pool.submit(facts, array).result() for array in each], expected)
        same(pool.submit(lambda: list(map(facts, each))).result(), expected)
        same([facts(pool.submit(lambda n, at: arrays(n)[at], count, at).result()) for at in range(8)], expected)
        same(list(map(facts, pool.submit(arrays, count).result())), expected)

        ROUTE = lengths(count, "km")
        same(list(pool.map(lambda part: (part.unit, ROUTE.unit), [ROUTE[:2], ROUTE[2:]])), [("km", "km")] * 2)
        ROUTE.unit = "mi"
        same(pool.submit(lambda: ROUTE.unit).result(), "mi")
        same(list(pool.map(relabel, [ROUTE] * 50, chunksize=10)), ["mi"] * 50)
print("passed")
