"""A task sees what there was when it was submitted, and its result is what it returned."""

import dataclasses
import functools
import itertools
import os
import sys
import threading
from pathlib import Path

import numpy as np
from checking import held_up, pool_in_a_folder, refused, results, same

buffer, history = np.zeros(3), []


@dataclasses.dataclass
class Box:
    value: object = 0

    def bump(self, _=None):
        self.value += 1
        return self.value


box = Box()


def refill(kind, item):
    buffer[:], history[:], box.value = item, [item], item
    held = [buffer, buffer[1:], history, box, {"in": history}, (history,), Box(history)]
    return [*held, [[history]], {"own": [item], "in": box}, [buffer], [Box(history)]][kind]


def make_counter(only=None):
    count = 0

    def counter(item):
        nonlocal count
        count += only in (None, item)
        return count

    return counter


def append_to(seen, item):
    seen.append(item)
    return len(seen)


def with_default(item, seen=[]):  # noqa: B006
    return append_to(seen, item)


def store(array, index):
    array[index] = 1


def surroundings(_=None):
    return os.path.basename(os.getcwd()), os.environ.get("SAMPLE"), "/extra" in sys.path


def wander(item):
    seen = surroundings()
    if item % 1000 == 700:
        os.chdir("/")
        os.environ["SAMPLE"] = "a task's"
        sys.path.append("/extra")
    return seen


def settings_in_turn(settings):
    for settings["rate"] in (1, 2, 3):
        yield from ((settings, seed) for seed in range(2))


with pool_in_a_folder() as pool:
    with held_up(pool):
        settings, futures, maps, arrays = {}, [], [], []
        large = np.zeros(1 << 18)
        for RATE in (1, 2, 3):
            settings["rate"], large[-1] = RATE, RATE
            futures += [pool.submit(lambda given: given["rate"], settings), pool.submit(lambda: settings["rate"])]
            maps += [pool.map(lambda _: RATE, range(2)), pool.map(lambda each: each["rate"], [settings] * 2)]
            maps.append(pool.map(lambda _: RATE, range(2), buffersize=1))
            arrays += [pool.submit(np.sum, large), pool.submit(lambda: large.sum()), pool.submit(np.sum, large[1::2])]
            large[-1] = 0  # as it was for the task before
    same(results(futures), [1, 1, 2, 2, 3, 3])
    same([list(each) for each in maps], [[rate] * 2 for rate in (1, 2, 3) for _ in range(3)])
    same(results(arrays), [1, 1, 1, 2, 2, 2, 3, 3, 3])
    for shared in ({}, {"table": np.zeros(1 << 17)}):
        same(list(pool.map(lambda pair: pair[0]["rate"], settings_in_turn(shared))), [1, 1, 2, 2, 3, 3])

    for kind in range(11):
        plain = [repr(refill(kind, item)) for item in range(600)]
        same(list(map(repr, pool.map(functools.partial(refill, kind), range(600)))), plain)
        same(list(map(repr, results([pool.submit(refill, kind, item) for item in range(100)]))), plain[:100])

    # No item sees what another did to their function, or to an argument that they share.
    for chunksize in (None, 1, 50):
        items = range(3000 if chunksize is None else 200)
        for function in (make_counter(), Box().bump, with_default, functools.partial(append_to, [])):
            same(set(pool.map(function, items, chunksize=chunksize)), {1})
        same(set(pool.map(append_to, itertools.repeat([]), items, chunksize=chunksize)), {1})
        same(
            set(pool.map(lambda each: each.value.bump(), [Box(box) for _ in items], chunksize=chunksize)),
            {box.value + 1},
        )
        same(list(pool.map(make_counter(only=170), items, chunksize=chunksize)), [int(item == 170) for item in items])
    same(pool.submit(lambda whole, part: (whole.fill(2), part.sum())[1], buffer, buffer[1:]).result(), 4)
    returned = pool.submit(np.zeros, 3).result()
    same(pool.submit(lambda whole, part: (whole.fill(2), part.sum())[1], returned, returned[1:]).result(), 4)
    for kind in ("?", "u1", ">i4", "f2", "c16", "M8[s]", "U3", "O", "i4,f8"):
        grid = np.ones((2, 3), kind)
        for array in (grid, grid.T, grid[:, 1], grid[:0], grid[0, 0, ...], np.broadcast_to(grid[0], (1, 3))):
            back = pool.submit(lambda given: given, array).result()
            same((back.tolist(), back.shape, back.dtype.name), (array.tolist(), array.shape, array.dtype.name))
    own = Box()
    same(results([pool.submit(own.bump) for _ in range(300)]), [1] * 300)
    same(pool.submit(lambda self, other: self is other, own, own).result(), True)

    mapped = np.memmap("out.dat", dtype="f8", mode="w+", shape=300_000)
    results(
        [
            pool.submit(store, mapped, 5),
            pool.submit(store, mapped[150_000::2], 1),
            pool.submit(lambda: store(mapped, -1)),
        ]
    )
    same(np.fromfile("out.dat").nonzero()[0].tolist(), [5, 150_002, 299_999])
    os.unlink("out.dat")
    refused(pool.submit(store, mapped, 6).result, "read-only", "lost its name")

    top = os.getcwd()
    with held_up(pool):
        futures = []
        for sample in ("s1", "s2"):
            os.makedirs(f"{top}/{sample}")
            os.chdir(f"{top}/{sample}")
            os.environ["SAMPLE"] = sample
            futures.append(pool.submit(surroundings))
            sys.path.append("/extra")
        del os.environ["SAMPLE"], sys.path[-2:]
        futures.append(pool.submit(surroundings))
    same(results(futures), [("s1", "s1", False), ("s2", "s2", True), ("s2", None, False)])
    same(set(pool.map(wander, range(5000))), {("s2", None, False)})
    same({*results([pool.submit(wander, 700) for _ in range(20)])}, {("s2", None, False)})
    os.chdir(top)
    with held_up(pool):
        os.chdir("s1")
        homeless = pool.submit(int)
        os.chdir(top)
        os.rmdir("s1")
    refused(homeless.result, "s1")

    for case in "ab":
        os.mkdir("run")
        os.chdir("run")
        Path("input").write_text(case)
        same(set(pool.map(lambda _: Path("input").read_text(), range(50))), {case})
        os.chdir(top)
        os.rename("run", f"archive-{case}")

    lock = threading.Lock()
    refused(pool.submit(lambda: lock.locked()).result, "the global 'lock'", "inside the task")
    refused(pool.submit(abs, pool.submit(int)).result, "Future", "dask_client()")
    CUTOFF = 3
    same(pool.submit(lambda: eval("CUTOFF + 1")).result(), 4)
    for DEPTH in (1, 2):
        same(pool.submit(lambda name: globals().get(name), "DEPTH").result(), DEPTH)
print("passed")
