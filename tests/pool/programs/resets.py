"""What a task did to a global is undone by any statement that resets it, though the driver's own stays as it was."""

import concurrent.futures
import os
import random
import sys
import threading
from pathlib import Path

import numpy as np
from checking import pool_in_a_folder, results, same

LIBRARY = """model = None

class Registry:
    items = []

def reset():
    global model
    model = None

def use():
    global model
    model = (model or 0) + 1
    Registry.items.append(1)
    return model, len(Registry.items)
"""
grid, table, items, count, weights = np.zeros(3), {"uses": 0}, [], 0, None
DATA = [[number] for number in range(30)]
generator = random.Random()


class Store:
    shared = 0

    def __init__(self):
        self.uses = 0

    def reset(self):
        self.uses = 0

    @classmethod
    def reset_shared(cls):
        cls.shared = 0


store, record, EVERY = Store(), Store(), [items]


class Sweep:
    def forget(self):
        global count
        count = 0

    def run(self, _=None):
        self.forget()
        return pool.submit(use).result()["count"]


def use():
    global count
    grid[0] += 1
    table["uses"] += 1
    items.append(1)
    store.uses += 1
    Store.shared += 1
    count += 1
    uses = grid[0], table["uses"], len(items), store.uses, Store.shared, count
    return dict(zip(("grid", "table", "items", "store", "Store", "count"), uses))


def zero(array):
    array *= 0
    return array


def wipe_all(lists):
    for each in lists:
        del each[:]


def clear():
    items.clear()


class Clearer(threading.Thread):
    def run(self):
        items.clear()


class Experiment:
    def __init__(self):
        items.clear()


class Scope:
    def __enter__(self):
        return self

    def __exit__(self, *_):
        items.clear()


def rounds_of(count):
    for number in range(count):
        items.clear()
        yield number


def finish(thread):
    thread.start()
    thread.join()


def deep():
    deeper()


def deeper():
    deepest()


def deepest():
    clear()


def predict(row):
    global weights
    weights = weights or os.urandom(8)
    return weights, DATA[row[0]]


RESETS = {
    "grid[:] = 0": "grid",
    "inner = grid[:1]; inner[0] = 0": "grid",
    "other = items; again = other; again.clear()": "items",
    "grid.fill(0)": "grid",
    "grid[...] = np.zeros(3)": "grid",
    "np.copyto(grid, 0)": "grid",
    "zero(grid)": "grid",
    "unused = zero(grid)": "grid",
    "table.update(uses=0)": "table",
    "del items[:]": "items",
    "for each in (items, []): each.clear()": "items",
    "wipe_all([items])": "items",
    "clear()": "items",
    "deep()": "items",
    "Experiment()": "items",
    "for each in EVERY: each.clear()": "items",
    "globals()['count'] = 0": "count",
    "globals().update(count=0)": "count",
    "record.uses += 1; clear()": "items",
    "with open(os.devnull) as file: clear()": "items",
    "store.reset()": "store",
    "Store.reset_shared()": "Store",
    "count = int(0)": "count",
}
# In a function, since a statement that `exec` runs at the top level resets everything.
ROUNDS = """def rounds():
    global count
    seen = []
    for _ in range(3):
        {statement}
        for _turn in range(2):
            seen.append(pool.submit({function}).result()[{key!r}])
    return seen
"""


def check(statement, function, key):
    exec(ROUNDS.format(statement=statement, function=function, key=key), globals())
    same((statement, globals()["rounds"]()), (statement, [1, 2] * 3))


with pool_in_a_folder(1) as pool:
    for statement, name in RESETS.items():
        check(statement, "use", name)

    Path("counting.py").write_text(LIBRARY)
    sys.path.insert(0, os.getcwd())
    import counting  # noqa: F401

    check("counting.reset()", "counting.use", 0)
    check("setattr(counting, 'model', None)", "counting.use", 0)
    check("counting.Registry.items.clear()", "counting.use", 1)

    same(list(map(Sweep().run, "abc")), [1, 1, 1])

    # A loop's variable does not show these turns.
    zeros, seen = [0, 0, 0], []
    for count in (0, 0, 0):  # noqa: B007
        seen.append(pool.submit(use).result()["count"])
    for count in map(int, "000"):  # noqa: B007
        seen.append(pool.submit(use).result()["count"])
    for _ in zeros:
        grid[:] = 0
        seen.append(pool.submit(use).result()["grid"])
    for _ in [None] * 3:
        items.clear()
        seen.append(pool.submit(use).result()["items"])
    for _ in ("same", "same", "same"):
        seen.append(Sweep().run())
    for _ in (0 for _ in range(3)):
        items.clear()
        for _turn in range(1):
            seen.append(pool.submit(use).result()["items"])
    for name in "abab":
        items.clear()
        seen += [pool.submit(use).result()["items"]] if name == "a" else []
    same(seen, [1] * 20)

    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        for _ in range(3):
            grid[:] = 0
            same(threads.submit(lambda: pool.submit(use).result()).result()["grid"], 1)

    draws = []
    for _ in range(3):
        generator.seed(0)
        draws.append(pool.submit(lambda: generator.random()).result())
    same(draws, [random.Random(0).random()] * 3)

    # Reading a global, or passing it on, costs no model.
    futures = []
    for index in range(len(DATA)):
        row = list(DATA[index])
        same(row, DATA[index])
        record.weights = None
        futures.append(pool.submit(predict, row))
    same(len({loaded for loaded, _ in results(futures)}), 1)

    # Nor does a loop that is known to give each value once.
    names, record.names = ["a", "b"], {"a": 1, "b": 2}
    for source in (
        "names",
        "sorted(names)",
        "record.names.items()",
        "(zero, finish)",
        "['x', 'yy']",
        "zip(names, 'ab')",
    ):
        rounds = ROUNDS.format(statement="items.clear()", function="use", key="items")
        exec(rounds.replace("range(3)", source), globals())
        same((source, globals()["rounds"]()), (source, [1, 2] * 2))

# Nothing shows when a thread or a library calls what it was given.
for statement in (
    "finish(threading.Thread(target=clear))",
    "finish(threading.Thread(target=lambda: items.clear()))",
    "finish(Clearer())",
    "with Scope(): pass",
    "next(rounds_of(1))",
    "hooks = [items.clear]; hooks[0]()",
    "globals()['cle' + 'ar']()",
    "_ = items.clear()",
    "print(end=clear() or '')",
):
    with pool_in_a_folder(1) as pool:
        exec(ROUNDS.format(statement=statement, function="use", key="items"), globals())
        same((statement, globals()["rounds"]()[::2]), (statement, [1] * 3))
print("passed")
