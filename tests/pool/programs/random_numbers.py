"""Two tasks never silently draw the same numbers from a generator that their function carries."""

import functools
import random
import time
from random import random as from_the_module

import numpy as np
from checking import pool_in_a_folder, refused, results, same


def draw(_=None):
    time.sleep(0.05)  # so that both workers get some
    return rng.random()


def draw_seeded(seed):
    rng.seed(seed)
    return rng.random()


class Simulation:
    def __init__(self, rng):
        self.rng = rng

    def draw(self, _=None):
        return self.rng.random()

    def name(self, item):
        return item


with pool_in_a_folder() as pool:
    for make in (np.random.default_rng, np.random.RandomState, random.Random):
        for _ in range(2):
            rng = make(0)
            same(pool.submit(draw).result(), make(0).random())
        rng, simulation = make(1), Simulation(make(2))
        same(list(pool.map(simulation.name, range(500))), list(range(500)))
        carriers = [simulation.draw, functools.partial(lambda own, _: own.random(), make(3)), draw]
        for function in carriers:
            refused(lambda: list(pool.map(function, range(40))), "same random numbers", "spawn")
        rng = make(5)
        futures = [pool.submit(draw) for _ in range(12)]
        drawn = [future.result() for future in futures if not future.exception()]
        assert len(set(drawn)) == len(drawn) < 12  # and not only the first that repeats
        simulation = Simulation(make(4))
        first = pool.submit(simulation.draw).result()
        simulation.rng.random()  # the next task's numbers would be the first one's, shifted
        refused(pool.submit(simulation.draw).result, "same random numbers")

        expected = [make(seed).random() for seed in range(20)]
        own = [make(seed) for seed in range(20)]
        same(list(pool.map(lambda seed: own[seed].random(), range(20))), expected)
        same(list(pool.map(lambda each: each.random(), [make(seed) for seed in range(20)])), expected)
        if hasattr(rng, "seed"):
            same(list(pool.map(draw_seeded, range(20))), expected)
            for seed in range(3):
                rng.seed(seed)
                same(pool.submit(draw).result(), expected[seed])
    rng, rounds = random.Random(), 1
    while rounds:  # nothing shows whether such a loop has begun again
        rounds -= 1
        rng.seed(7)
        futures = [pool.submit(draw) for _ in range(12)]
        drawn = [future.result() for future in futures if not future.exception()]
        assert len(set(drawn)) == len(drawn) < 12
    for make in (np.random.default_rng, np.random.RandomState, random.Random):  # also in a single batch
        refused(lambda: list(pool.map(Simulation(make(6)).draw, range(40), chunksize=40)), "same random numbers")
    same(
        len(
            {
                *results([pool.submit(from_the_module) for _ in range(20)]),
                *pool.map(lambda _: from_the_module(), range(20)),
            }
        ),
        40,
    )
print("passed")
