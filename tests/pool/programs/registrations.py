"""What the driver has registered with an abstract base class is registered in its tasks."""

import abc
import collections.abc
import decimal
import os
import sys
from pathlib import Path

from checking import pool_in_a_folder, same

LIBRARY = """import abc

class Shape(abc.ABC):
    pass

class Square:
    pass

def is_shape(value):
    return isinstance(value, Shape)
"""


class Marked(abc.ABC):  # noqa: B024
    pass


class Rows:
    pass


def is_real(value):
    import numbers

    return isinstance(value, numbers.Real)


def is_sequence(value):
    return isinstance(value, collections.abc.Sequence)


def is_marked(value):
    return isinstance(value, Marked)


with pool_in_a_folder() as pool:
    Path("shapes.py").write_text(LIBRARY)
    sys.path.insert(0, os.getcwd())
    import numbers

    import shapes

    tests = {shapes.Shape: shapes.is_shape, collections.abc.Sequence: is_sequence, Marked: is_marked}
    for base, test in {numbers.Real: is_real, **tests}.items():
        for value in (decimal.Decimal(1), shapes.Square(), Rows()):
            same(pool.submit(test, value).result(), False)
            base.register(type(value))
            same((base, value, pool.submit(test, value).result()), (base, value, True))
            same(set(pool.map(test, [value] * 9)), {True})

with pool_in_a_folder(1) as pool:
    same(pool.submit(is_real, decimal.Decimal(1)).result(), True)
    same(pool.submit(is_sequence, Rows()).result(), True)
print("passed")
