"""An argument that is part of a global, or of a map's function, is that part in a task, and is restored after it."""

import copy
import functools
import itertools
import logging
import os
import sys
from pathlib import Path

import numpy as np
from checking import pool_in_a_folder, refused, results, same

LIBRARY = """class Key:
    pass

KEYS = [Key(), object(), object()]
COSTS, ENDS = {key: cost for cost, key in enumerate(KEYS)}, set(KEYS[1:])
TABLE = {"costs": {object(): 7, Key(): 8}}

def cost(key):
    return COSTS.get(key), key in ENDS

def nested(key):
    return TABLE["costs"].get(key)
"""


class Node:
    visits = 0

    def visit(self, _=None):
        self.visits += 1
        return self.visits, ROOT.visits


class Priced:
    PRICES = {}  # noqa: RUF012

    def price(self):
        return self.PRICES.get(self)


def looking_up(table):
    return lambda key: table.get(key)


def check(function, items, expected):
    same(results([pool.submit(function, item) for item in items]), expected)
    same(list(pool.map(function, items)), expected)
    same(list(pool.map(function, items * 40, chunksize=7)), expected * 40)
    same(list(pool.map(function, (items[index] for index in range(len(items)) if abs(1)))), expected)


def write_argument(part):
    part += 1
    return int(np.asarray(GRID).sum())


def write_global(part):
    GRID[...] += 1
    return int(part.sum())


def write_own(whole, part):
    part += 1
    return int(whole.sum())


def mask_first(part):
    part[0] = np.ma.masked
    return GRID.count()


def take_over(node):
    global ROOT
    was, ROOT = node.visits, Node()
    ROOT.visits = 9
    return was


def changing(node):
    for node.visits in range(3):
        yield node


def prepare():
    ROOT.name = "prepared"


ROOT = Node()
for workers in (1, 2):
    with pool_in_a_folder(workers) as pool:
        keys = [object(), Node(), Priced()]
        PAIRS, NESTED = {(key, 1): cost for cost, key in enumerate(keys)}, {"in": [dict(zip(keys, range(3)))]}
        lookup, ORDER = looking_up(NESTED["in"][0]), np.array(keys)
        check(lambda key: PAIRS.get((key, 1)), keys, [0, 1, 2])
        check(lambda pair: PAIRS.get(pair), list(PAIRS), [0, 1, 2])
        check(lambda key: NESTED["in"][0].get(key), keys, [0, 1, 2])
        check(lambda key: (lookup(key), (key, 1) in PAIRS), keys, [(0, True), (1, True), (2, True)])
        check(lambda key: ORDER.tolist().index(key), keys, [0, 1, 2])
        check(looking_up(dict(zip(keys, range(3)))), keys, [0, 1, 2])
        for _ in range(2):  # the second time, the class pickles as it did before
            Priced.PRICES.clear()
            Priced.PRICES.update({Priced(): 5, Priced(): 6})
            check(lambda item: item.price(), list(Priced.PRICES), [5, 6])

        Path(f"costs{workers}.py").write_text(LIBRARY)
        sys.path.insert(0, os.getcwd())
        costs = __import__(f"costs{workers}")
        check(costs.cost, costs.KEYS, [(0, False), (1, True), (2, True)])
        check(costs.nested, list(costs.TABLE["costs"]), [7, 8])
        costs.TABLE["costs"][keys[0]] = 9
        check(costs.nested, list(costs.TABLE["costs"]), [7, 8, 9])

        check(lambda node: node.visit(), [ROOT] * 5, [(1, 1)] * 5)
        check(ROOT.visit, [ROOT, 1, 2], [(1, 1)] * 3)
        check(take_over, [ROOT] * 3, [0] * 3)
        own = [Node(), Node()]
        check(functools.partial(lambda every, node: (node.visit(), every[0].visits)[1], own), own, [1, 0])
        logging.disable(logging.WARNING)  # the pool warns of this change too
        refused(lambda: list(pool.map(lambda node: node.visit(), changing(ROOT))), "has changed", "use submit")
        logging.disable(logging.NOTSET)
        ROOT.visits = 0

with pool_in_a_folder(1) as pool:
    for size, make in itertools.product((6, 400), (np.array, np.asfortranarray, np.matrix, np.ma.array)):
        GRID = make(np.zeros((size, size)))
        parts = [GRID[1], GRID[::-2, 1:3], GRID, GRID.T[2:4]]
        same(results([pool.submit(write_argument, part) for part in parts]), sizes := [part.size for part in parts])
        same(list(pool.map(write_argument, parts * 3)), sizes * 3)
        same(list(pool.map(write_global, parts)), sizes)
        own = copy.deepcopy(GRID)
        same(list(pool.map(functools.partial(write_own, own), own[:5])), [size] * 5)
    GRID = np.zeros((3000, 4))
    same(set(pool.map(lambda row: (row.sum(), len(GRID)), GRID)), {(0, 3000)})
    same(set(pool.map(write_argument, (row for row in GRID[:50] if abs(1)))), {4})
    GRID = np.ma.array(np.zeros(5), mask=False)
    check(mask_first, [GRID[1:], GRID[3:]], [4, 4])

    # A part that reaches beyond the global, or into one with gaps, can only be read.
    table = np.zeros((4, 4))
    for GRID in (table[:2], table[:, 1]):
        same(pool.submit(lambda part: part.size + GRID.sum(), table[1:]).result(), 12)
        refused(pool.submit(write_argument, table[1:]).result, "overlaps a global", "pass a copy")
        refused(pool.submit(write_global, table[1:]).result, "overlaps a global", "pass a copy")
        same(pool.submit(write_global, np.ones(2)).result(), 2)

with pool_in_a_folder(1, initializer=prepare) as pool:
    same(pool.submit(lambda node: (node is ROOT, ROOT.name), ROOT).result(), (True, "prepared"))
    same(pool.submit(Node.visit, ROOT).result(), (1, 1))
    refused(pool.submit(Node.visit, ROOT).result, "ROOT", "initializer", "Pass a copy")
print("passed")
