"""A constant that a task compares with `is` is one object there, as it is in the driver."""

import dataclasses
import datetime
import functools
import math
import os
import sys
from pathlib import Path

from checking import pool_in_a_folder, same

MISSING, NOWHERE, NEVER, ORIGIN, LIMIT = "not given", Path("/none"), datetime.date(1, 1, 1), (0.5, 0.5), 1e9
DEFAULTS = {"size": MISSING}
POINTS, NAMES = ((1, 2), (3, 4), tuple([1, 2])), ["a b", "c d"]  # noqa: C409 (equal to the first, and another object)
LIBRARY = """AUTO, NONE = "auto", "none at all"
class Options:
    def __init__(self): self.mode = AUTO
OPTIONS = Options()
def check(given, default=NONE): return given is AUTO, given is NONE, default is NONE, OPTIONS.mode is AUTO
"""


class Fit:
    AUTO = "choose one"

    def __init__(self, mode=AUTO):
        self.mode = mode

    def is_automatic(self):
        return self.mode is self.AUTO


def which(value, default=MISSING):
    found = value is MISSING, value is NOWHERE, NEVER is value, value is ORIGIN, value is LIMIT
    return found, default is MISSING, DEFAULTS["size"] is MISSING


@dataclasses.dataclass
class Run:
    FAILED = object()
    steps: int
    limit: float = math.inf


def about(run):
    required = [field.name for field in dataclasses.fields(run) if field.default is dataclasses.MISSING]
    return required, run.limit is math.inf, run.FAILED


def keep(options):
    global OPTIONS
    OPTIONS = options


def others(point):
    return [other for other in POINTS if other is not point]


def place(name):
    return [index for index in range(len(NAMES)) if NAMES[index] is name]


def check(function, items):
    plain = list(map(function, items))
    for by_map in (True, False):
        with pool_in_a_folder(1) as pool:  # the first use is what finds the constants
            for _ in range(2):
                got = pool.map(function, items) if by_map else (pool.submit(function, it).result() for it in items)
                same(list(got), plain)


check(which, [MISSING, NOWHERE, NEVER, ORIGIN, LIMIT, Path("/none"), 7])
check(about, [Run(1), Run(1, 2.0)])
check(functools.partial(lambda call, item: call.is_automatic() and place(item), Fit()), NAMES)
with pool_in_a_folder() as pool:
    same(list(pool.map(lambda fit: fit.is_automatic(), [Fit(), Fit("other")])), [True, False])
    same(list(pool.map(others, POINTS)), list(map(others, POINTS)))
    for round_ in range(3):
        MISSING = f"not given {round_}"
        same(pool.submit(which, MISSING).result(), which(MISSING))
    Path("choices.py").write_text(LIBRARY)
    sys.path.insert(0, os.getcwd())
    import choices

    given = [choices.AUTO, choices.NONE]
    same(list(pool.map(choices.check, given)), list(map(choices.check, given)))
with pool_in_a_folder(initializer=lambda: DEFAULTS.update(own=MISSING)) as pool:
    same(pool.submit(lambda value: value is MISSING is DEFAULTS["own"], MISSING).result(), True)
with pool_in_a_folder(initializer=keep, initargs=({"size": Run.FAILED},)) as pool:
    same(pool.submit(lambda: OPTIONS["size"] is Run.FAILED).result(), True)
print("passed")
