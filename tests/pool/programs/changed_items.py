"""A task's change to an item that it has borrowed is undone, without loading the whole lender for each item."""

import dataclasses
import functools
import types

import numpy as np
from checking import pool_in_a_folder, results, same

COUNT = 3000


def count_load():
    types.loads = getattr(types, "loads", 0) + 1
    return Counted.__new__(Counted)


class Counted:
    """Each worker counts how often it has loaded one."""

    def __reduce__(self):
        return count_load, ()


@dataclasses.dataclass
class Agent:
    x: float
    path: list
    seen: set
    speed: np.ndarray

    @functools.cached_property
    def area(self):
        return self.x**2


class Slotted:
    __slots__ = ("x", "y")


class World:
    def __init__(self, count):
        self.counted, self.is_ready = Counted(), False
        self.agents = [Agent(number, [], {1}, np.zeros(2)) for number in range(count)]

    def step(self, agent, start=0):
        before = self.agents[agent.x - 1]
        if agent.x >= start:
            agent.path.append(agent.area)
            agent.seen.add(2)
            agent.speed += 1
        own = self.agents[agent.x]
        return len(own.path), len(before.path), len(before.seen), before.speed[0], "area" in vars(before), types.loads

    def prepared(self, agent):
        if not self.is_ready:
            self.is_ready = True
            for each in self.agents:
                each.path.append(1)
        return sum(len(each.path) for each in self.agents)

    def hidden(self, agent):
        agent.path[0][0] += 1
        return sum(each.path[0][0] for each in self.agents)


def check_steps(function, agents, start=0):
    got = list(pool.map(function, agents))
    same([each[:-1] for each in got], [(number >= start, 0, 1, 0, False) for number in range(len(agents))])
    loads = len({each[-1] for each in got})
    assert loads < COUNT / 10, loads


def set_slot(item):
    item.y = item.x = 2
    return sum(each.x + hasattr(each, "y") for each in SLOTTED)


def grow(agent):
    agent.speed += 1
    return agent.speed, len(WORLD.agents)


@dataclasses.dataclass(frozen=True)
class Point:
    x: int


with pool_in_a_folder(2) as pool:
    world = WORLD = World(COUNT)
    check_steps(world.step, world.agents)
    check_steps(lambda agent: WORLD.step(agent), WORLD.agents)
    check_steps(functools.partial(world.step, start=100), world.agents, 100)
    check_steps(lambda agent: WORLD.step(agent, 100), WORLD.agents, 100)

    SLOTTED = [Slotted() for _ in range(50)]
    for item in SLOTTED:
        item.x = 0
    same(list(pool.map(set_slot, SLOTTED * 3, chunksize=75)), [3] * 150)

    # These changes cannot be undone in the item alone.
    world = WORLD = World(40)
    same(list(pool.map(world.prepared, world.agents, chunksize=20)), [40] * 40)
    same(list(pool.map(lambda agent: WORLD.prepared(agent), WORLD.agents, chunksize=20)), [40] * 40)
    for agent in world.agents:
        agent.path.append(bytearray(1))
    same(list(pool.map(lambda agent: WORLD.hidden(agent), WORLD.agents, chunksize=20)), [1] * 40)

    for agent in world.agents:
        agent.speed = np.zeros(40_000)
    same({speed.sum() for speed, _ in pool.map(grow, WORLD.agents, chunksize=20)}, {40_000})

    for make in (Point, lambda x: types.SimpleNamespace(x=x), lambda x: Agent(x, [], set(), None)):
        POINTS = [make(number) for number in range(4)]
        others = lambda point: sum(each.x for each in POINTS if each is not point)  # noqa: E731
        same(list(pool.map(others, POINTS)), [6, 5, 4, 3])
        same(results([pool.submit(others, point) for point in POINTS]), [6, 5, 4, 3])
print("passed")
