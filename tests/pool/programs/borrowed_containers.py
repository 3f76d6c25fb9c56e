"""A list, dictionary, set or closure that is an argument and part of a global is one object in a task too."""

import collections
import functools
import os
import sys
from pathlib import Path

from checking import pool_in_a_folder, results, same

LIBRARY = """TABLE = {"rows": [[1], [2]], "tags": {"a", "b"}}
ALIAS = TABLE["rows"]

def grow(row):
    row.append(0)
    return sum(map(len, TABLE["rows"]))
"""


class Holder:
    def __init__(self, part):
        self.part = part


def check(function, items, expected):
    same(results([pool.submit(function, item) for item in items]), expected)
    same(results([pool.submit(functools.partial(function, item)) for item in items]), expected)
    same(list(pool.map(function, items)), expected)
    same(list(pool.map(function, items * 40, chunksize=7)), expected * 40)
    same(list(pool.map(function, (items[index] for index in range(len(items)) if abs(1)))), expected)


def halve(settings):
    settings["rate"] /= 2
    return CONFIG["rate"], CONFIG["inner"]["rate"]


def grow(holder):
    holder.part.append(0)
    return [len(row) for row in ROWS]


def tag(tags):
    tags.add("new")
    return len(CONFIG["tags"])


def counter():
    count = 0

    def step():
        nonlocal count
        count += 1
        return count

    return step


def load_once(_):
    return KEPT.setdefault("model", os.urandom(8)), len(ROWS)


def prepare():
    CONFIG["ready"] = True


@functools.cache
def square(number):
    return number * number


def make_index():
    global INDEX
    INDEX = INDEX or {holder: position for position, holder in enumerate(HOLDERS)}
    return INDEX


Point = collections.namedtuple("Point", "x y")
HOLDERS, POINTS, INDEX = [Holder(number) for number in range(4)], [Point(0, 0), Point(1, 0), (3, 0)], None
KEPT, STEP = {}, counter()
CONFIG = {"rate": 8, "inner": {"rate": 4}, "tags": {"a", "b", "c"}}
ROWS = [[1], [2, 3]]
COSTS = {counter(): 1, functools.partial(pow, 2): 2}
for workers in (1, 2):
    with pool_in_a_folder(workers) as pool:
        check(halve, [CONFIG, dict(CONFIG)], [(4, 4), (8, 4)])
        check(halve, [CONFIG["inner"], {"rate": 1}], [(8, 2), (8, 4)])
        CONFIG["inner"] = dict(CONFIG["inner"])
        check(halve, [CONFIG["inner"]], [(8, 2)])
        check(tag, [CONFIG["tags"], {"x", "y"}], [4, 3])
        check(grow, [Holder(row) for row in ROWS], [[2, 2], [1, 3]])
        check(lambda row: [row is other for other in ROWS], ROWS, [[True, False], [False, True]])
        check(lambda step: (step(), STEP()), [STEP], [(1, 2)])
        check(lambda key: COSTS.get(key), list(COSTS), [1, 2])
        own = [[1], [1]]
        position = functools.partial(lambda rows, row: [row is other for other in rows].index(True), own)
        check(position, own, [0, 1])

        Path(f"tables{workers}.py").write_text(LIBRARY)
        sys.path.insert(0, os.getcwd())
        tables = __import__(f"tables{workers}")
        check(tables.grow, tables.TABLE["rows"], [3, 3])

with pool_in_a_folder(1) as pool:  # the first use of each global, with no submit before it
    same(list(pool.map(lambda row: [row is other for other in ROWS], ROWS)), [[True, False], [False, True]])
    same(list(pool.map(lambda one: min(abs(one[0] - it[0]) for it in POINTS if it is not one), POINTS)), [1, 1, 2])
    same(list(pool.map(lambda holder: make_index().get(holder), HOLDERS)), [0, 1, 2, 3])
    check(lambda holder: make_index().get(holder), HOLDERS, [0, 1, 2, 3])
    check(lambda holder: (holder.__init__(9), make_index().get(holder))[1], HOLDERS, [0, 1, 2, 3])

with pool_in_a_folder(1) as pool:
    check(lambda holder: square(holder.part) + len(HOLDERS), HOLDERS, [4, 5, 8, 13])

with pool_in_a_folder(1, initializer=make_index) as pool:
    check(lambda holder: INDEX.get(holder), HOLDERS, [0, 1, 2, 3])

with pool_in_a_folder(1) as pool:
    first = pool.submit(load_once, [0]).result()
    same({*pool.map(load_once, ROWS), *pool.map(load_once, (row for row in ROWS if abs(1)))}, {first})

with pool_in_a_folder(1, initializer=prepare) as pool:
    same(pool.submit(lambda inner: (inner is CONFIG["inner"], CONFIG["ready"]), CONFIG["inner"]).result(), (True, True))
print("passed")
