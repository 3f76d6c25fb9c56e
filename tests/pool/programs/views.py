"""Arrays that overlap in the driver overlap in a task, and in its result. No write to shared memory is lost."""

import itertools
import multiprocessing
import os

import numpy as np
from checking import pool_in_a_folder, refused, results, same
from numpy.lib.stride_tricks import as_strided


class Heat:
    def __init__(self, size, order="C"):
        grid = np.zeros((size, size), order=order)
        self.inner, self.grid = grid[1:-1, 1:-1], grid

    def warm(self):
        self.inner += 1
        return self.grid.sum()


def write_and_read(written, read):
    written += 1
    return read.sum()


def first_of(array):
    return (array.f0 if array.dtype.names else array).flat[0]


def store(array):
    array[1] = 1


def pairs(size):
    """Each has an array to write, and one to read."""
    line, table = np.zeros(size), np.zeros((size, 4))
    frozen = line[2:]
    frozen.flags.writeable = False
    return [
        (line[:3], line),
        (line, line[::-2]),
        (line[1:5], line[3:8]),
        (line[:4], frozen),
        (line[:2], line.view("u1")),
        (line[:3], line[3:]),
        (table[:, 1], table[2]),
        (table[:, 0], table[:, 1]),
        (table.T, table[3:]),
    ]


with pool_in_a_folder() as pool:
    for size, order in itertools.product((5, 400), "CF"):
        plain = Heat(size, order).warm()
        same(pool.submit(Heat(size, order).warm).result(), plain)
        same(list(pool.map(Heat.warm, [Heat(size, order) for _ in range(3)])), [plain] * 3)
        same(list(pool.map(Heat.warm, (Heat(size, order) for _ in range(3)))), [plain] * 3)
        same(pool.submit(Heat, size, order).result().warm(), plain)
        heat = Heat(size, order)
        same(pool.submit(lambda: heat.warm()).result(), plain)
    for size in (10, 1 << 18):
        plain = [write_and_read(*pairs(size)[index]) for index in range(9)]
        same(results([pool.submit(write_and_read, *pair) for pair in pairs(size)]), plain)
        same([next(pool.map(write_and_read, *zip(pair))) for pair in pairs(size)], plain)

    for size in (6, 1 << 16):
        masked, matrix = np.ma.array(np.zeros(size), mask=False), np.matrix(np.zeros((size, 1)))
        records = np.zeros(size, "f8,i4").view(np.recarray)
        for pair in ((masked[:3], masked), (masked.data[:3], masked), (matrix[:3], matrix), (records.f0[:3], records)):
            same(pool.submit(lambda part, whole: (part.fill(1), first_of(whole))[1], *pair).result(), 1)
            part, whole = pool.submit(lambda given: given, pair).result()
            part.fill(1)
            same((type(part), type(whole), first_of(whole)), (*map(type, pair), 1))
        same(
            pool.submit(
                lambda part, whole: (part.__setitem__(0, np.ma.masked), whole.count())[1], masked[1:], masked
            ).result(),
            size - 1,
        )
    small = np.ma.array([1, 2], mask=[0, 1], dtype="i1", hard_mask=True)
    back = pool.submit(lambda given: given, small).result()
    same((back.tolist(), back.hardmask, back.fill_value), ([1, None], True, small.fill_value))
    objects = np.zeros(5, object)
    same(pool.submit(lambda part, whole: len(part) + whole.sum(), objects[:2], objects).result(), 2)
    refused(pool.submit(write_and_read, objects[:2], objects).result, "overlaps", "pass a copy")

    # The items of a map still see nothing of each other's.
    table = np.zeros((600, 4))
    same(set(pool.map(write_and_read, table, itertools.repeat(table))), {4})
    line = np.zeros(600)
    windows = [(line[at : at + 3], line[at + 1 : at + 4]) for at in range(590)]
    same(set(pool.map(write_and_read, *zip(*windows))), {2})
    rows = [(table[0], table), *itertools.combinations(table[:30], 2)]
    same(sum(pool.map(write_and_read, *zip(*rows))), 4)

    shared = np.frombuffer(multiprocessing.RawArray("d", 4))
    same(pool.submit(np.sum, shared).result(), 0)
    refused(pool.submit(store, shared).result, "shared memory", "numpy.memmap")
    mapped = np.memmap("a.dat", "f8", "w+", shape=4)
    pool.submit(store, as_strided(mapped, (2,), (16,))).result()
    same(np.fromfile("a.dat").tolist(), [0, 0, 1, 0])
    unused = np.memmap("b.dat", "f8", "w+", shape=4)
    for name, array, total in (("a.dat", mapped, 1), ("b.dat", unused, 0)):
        np.full(4, 5.0).tofile("new.dat")
        os.replace("new.dat", name)
        same(pool.submit(np.sum, array).result(), total)
        refused(pool.submit(store, array).result, "lost its name")
print("passed")
