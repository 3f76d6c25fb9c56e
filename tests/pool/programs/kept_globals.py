"""What a task keeps in a global lasts, until the driver changes that global or one that it is used with."""

import functools
import os
import threading
import time

import numpy as np
from checking import held_up, pool_in_a_folder, results, same

model, CACHE, SETTINGS, OTHER = None, {}, {"path": "a"}, 0


def source():
    return f"{PATH} {SETTINGS['path']} {os.environ.get('MODEL')}", os.urandom(8)


@functools.cache
def cached():
    return source()


@functools.cache
def options():
    return {"rate": 1}


@functools.cache
def connection():
    return threading.Lock()


class Holder:
    model = None


def predict(_=None):
    global model
    model = model or source()
    if "model" not in CACHE:
        CACHE["model"] = source()
    Holder.model = Holder.model or source()
    if not hasattr(predict, "model"):
        predict.model = source()
    return model, CACHE["model"], cached(), Holder.model, predict.model


def loads(pool):
    """From what the models were made, and how often each was."""
    seen = {*pool.map(predict, range(50)), *results([pool.submit(lambda: predict()) for _ in range(20)])}
    return {made_from for row in seen for made_from, _ in row}, seen


def load_once(path):
    global model
    model = model or CACHE.setdefault("model", (path, os.urandom(8)))
    return model


def unload():
    global model
    model = None


def after_unloading(path):
    global model
    model = None
    return {made_from for made_from, _ in pool.map(load_once, [path] * 9)}


def double():
    X[:] *= 2
    return X[0]


MISSING = object()
SHARED = []
ALIAS = {"it": SHARED}


class Node:
    pass


ROOT = Node()


def visit(node, _=None):
    node.visits = getattr(node, "visits", 0) + 1
    return COSTS.get(node), sum(getattr(each, "visits", 0) for each in COSTS)


def identities(given, node, default=MISSING, start=ROOT):
    SHARED.append(1)
    return given is MISSING, default is MISSING, node is ROOT, start is ROOT, ALIAS["it"] is SHARED


with pool_in_a_folder() as pool:
    PATH = "a"
    made_from, first = loads(pool)
    for OTHER in range(3):  # another function's global
        same(pool.submit(lambda: OTHER).result(), OTHER)
    assert made_from == {"a a None"} and len(first | loads(pool)[1]) <= 2
    same((model, CACHE, Holder.model), (None, {}, None))
    PATH = "b"
    same(loads(pool)[0], {"b a None"})
    SETTINGS["path"] = "c"
    same(loads(pool)[0], {"b c None"})
    os.environ["MODEL"] = "d"
    made_from, before = loads(pool)
    same(made_from, {"b c d"})
    for change in ("cached.cache_clear()", "CACHE = {}", "model = ()", "Holder.model = ()", "del model; model = None"):
        exec(change)
        after = loads(pool)[1]
        assert len(after) <= 2 and {part for row in before for part in row}.isdisjoint(set().union(*after)), change
        before = after

    # These leave the driver's own globals as they were.
    for path in "pq":
        model = None
        seen = set(results([pool.submit(load_once, path) for _ in range(20)]))
        assert len(seen) <= 2 and {made_from for made_from, _ in seen} == {path}
    CACHE.clear()
    same({made_from for made_from, _ in pool.map(load_once, "rrrr")}, {"r"})
    with held_up(pool):
        futures = []
        for path in "stu":
            unload()
            for _ in range(10):
                futures.append(pool.submit(load_once, path))
    same([made_from for made_from, _ in results(futures)], sorted("stu" * 10))
    assert len(set(results(futures))) <= 6
    same((after_unloading("v"), after_unloading("w")), ({"v"}, {"w"}))
    paths = ["x", "y"]
    while paths:
        Holder.model = model = None
        same(pool.submit(load_once, paths[-1]).result()[0], paths.pop())

    with held_up(pool):  # tasks of two versions take turns
        futures = []
        for PATH in "xyxy":  # noqa: B007
            futures += [pool.submit(predict) for _ in range(3)]
    same([row[0][0][0] for row in results(futures)], list("xxxyyyxxxyyy"))

    for size in (4, 1 << 18):
        for _ in range(3):
            X = np.ones(size)
            same(pool.submit(double).result(), 2)
        for factor in (1, 2, 3):
            pipeline = {"weights": np.ones(size), "step": lambda x, factor=factor: x * factor}
            same(pool.submit(lambda x: pipeline["step"](x), 10).result(), 10 * factor)

    results(
        [pool.submit(lambda: len(SHARED)) for _ in range(10)] + [pool.submit(lambda: len(ALIAS)) for _ in range(10)]
    )
    same(set(results([pool.submit(identities, MISSING, ROOT) for _ in range(10)])), {(True,) * 5})
    same(set(pool.map(identities, [MISSING] * 10, [ROOT] * 10)), {(True,) * 5})
    for size in (4, 1 << 18):
        state = np.zeros(size)
        tail = state[-1::-2]
        same(pool.submit(lambda: (state.fill(3), tail.sum())[1]).result(), 3 * size / 2)
    WORDS = set("the order of a set is the same in every worker".split())
    same(len(set(pool.map(lambda _: (time.sleep(0.02), tuple(WORDS))[1], range(10)))), 1)
    assert pool.submit(lambda: MISSING).result() is MISSING
    nodes = [Node() for _ in range(4)]
    COSTS, ENDS = dict(zip(nodes, range(4))), set(nodes[2:])
    same(list(pool.map(lambda node: (COSTS.get(node), node in ENDS), nodes)), [(0, 0), (1, 0), (2, 1), (3, 1)])
    same(set(results([pool.submit(visit, nodes[3]) for _ in range(20)])), {(3, 1)})
    same(set(pool.map(visit, nodes * 20)), {(cost, 1) for cost in range(4)})
    same(set(pool.map(functools.partial(visit, nodes[1]), range(20))), {(1, 1)})

    for rate in (2, 3):
        options()["rate"] = rate
        same(set(pool.map(lambda _: options()["rate"], range(9))), {rate})
    connection()
    same(pool.submit(lambda: connection().locked()).result(), False)

rows = None


def prepare(name):
    global rows
    rows, Holder.name = [name], name
    os.environ["PREPARED"] = name


with pool_in_a_folder(initializer=prepare, initargs=("ready",)) as pool:
    for OTHER in range(3):
        os.environ["MODEL"] = str(OTHER)
        seen = pool.map(lambda _: (rows[0], Holder.name, os.environ["PREPARED"], OTHER), range(9))
        same(set(seen), {("ready", "ready", "ready", OTHER)})
    rows = ["the driver's"]
    same(set(pool.map(lambda _: rows[0], range(9))), {"the driver's"})
print("passed")
