"""A task computes with the settings that the process and its libraries had when it was submitted."""

import calendar
import csv
import decimal
import locale
import os
import string
import sys
import time
import warnings
from pathlib import Path

import numpy as np
from checking import held_up, pool_in_a_folder, results, same


def depth(levels):
    return levels and depth(levels - 1) + 1


def observe(_=None):
    name = os.urandom(8).hex()
    Path(name).touch()
    try:
        with_numpy = float(np.float64(1e-300) ** 2)
    except FloatingPointError:
        with_numpy = "underflow"
    hour, numeric = time.localtime(0).tm_hour, locale.setlocale(locale.LC_NUMERIC)
    with_decimal = str(decimal.Decimal(2) / 3), decimal.getcontext().traps[decimal.DivisionByZero]
    limits, text = (sys.getrecursionlimit(), csv.field_size_limit()), str(np.array([1 / 3]))
    return with_decimal, os.stat(name).st_mode, with_numpy, hour, numeric, limits, text, is_an_error(), *of_libraries()


class OwnWarning(DeprecationWarning):
    pass


def is_an_error():
    try:
        warnings.warn("careful", OwnWarning, stacklevel=1)
    except OwnWarning:
        return True
    return False


def of_libraries():
    return calendar.RATE, calendar.monthrange(2000, 1)[1], calendar.HTMLCalendar().cssclass_month, calendar.isleap(3)


def patch_libraries():
    calendar.mdays, calendar.HTMLCalendar.cssclass_month = [5] * 13, "own"
    calendar.isleap = lambda year: year == 3


def patch_in_other_ways():
    import string as inner

    inner.octdigits = "o"
    calendar.RATE *= 3
    for name, value in {"hexdigits": "h"}.items():
        setattr(string, name, value)


def set_precision(digits):
    decimal.getcontext().prec = digits


CHANGES = [
    "set_precision(50)",
    "os.umask(0o077)",
    "np.seterr(under='raise')",
    "os.environ['TZ'] = 'EAST-9'; time.tzset()",
    "locale.setlocale(locale.LC_NUMERIC, 'C.UTF-8')",
    "sys.setrecursionlimit(5000)",
    "csv.field_size_limit(1 << 20)",
    "np.set_printoptions(precision=2)",
    "warnings.simplefilter('error', OwnWarning)",
    "warnings.filterwarnings('ignore', 'care'); calendar.RATE = 2",
    "decimal.getcontext().rounding = decimal.ROUND_DOWN",
    "decimal.getcontext().traps[decimal.DivisionByZero] = False",
    "decimal.setcontext(decimal.Context()); os.umask(0o022); np.seterr(under='ignore')",
]

warnings.simplefilter("ignore")
calendar.RATE = 1
with pool_in_a_folder() as pool:
    os.umask(0o022)
    same(set(pool.map(observe, range(9))), {observe()})
    with held_up(pool):
        futures, maps, plain = [], [], []
        for change in CHANGES:
            exec(change)
            futures.append(pool.submit(observe))
            maps.append(pool.map(observe, range(3)))
            plain.append(observe())
    same(len(set(plain)), len(CHANGES))
    same((results(futures), [set(each) for each in maps]), (plain, [{each} for each in plain]))
    patch_libraries()
    same(pool.submit(of_libraries).result(), (2, 5, "own", True))
    Path("configuration.py").write_text("import string\nstring.digits = 'own'")
    sys.path.insert(0, os.getcwd())
    import configuration  # noqa: F401

    patch_in_other_ways()
    same(
        pool.submit(lambda: (string.digits, string.octdigits, string.hexdigits, calendar.RATE)).result(),
        ("own", "o", "h", 6),
    )
    same(pool.submit(depth, 2000).result(), 2000)

    Path("precise.py").write_text(
        "import decimal\ndecimal.getcontext().prec = 5\nthird = lambda: decimal.Decimal(1) / 3"
    )
    sys.path.insert(0, os.getcwd())
    import precise

    with decimal.localcontext(decimal.Context(prec=9)):
        same(pool.submit(lambda: precise.third()).result(), precise.third())
    same(pool.submit(lambda: precise.third()).result(), precise.third())

with pool_in_a_folder(initializer=set_precision, initargs=(3,)) as pool:
    same(pool.submit(observe).result()[0][0], "0.667")
    set_precision(4)
    same(pool.submit(observe).result()[0][0], "0.6667")
print("passed")
