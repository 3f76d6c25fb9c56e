"""The script's classes and functions reach tasks whole, and no result changes them."""

import abc
import dataclasses
import enum
import functools
import os.path
import pickle
import typing
import xml.dom.minidom

from checking import held_up, pool_in_a_folder, results, same

CUTOFF, T = 0.05, typing.TypeVar("T")


@dataclasses.dataclass
class Hit:
    p: float
    tags: list = dataclasses.field(default_factory=list)
    calls = 0

    def significant(self):
        return self.p < CUTOFF

    @functools.cached_property
    def doubled(self):
        return self.p * 2


class Point(typing.NamedTuple):
    x: int
    y: int = 0


class Corner(enum.Enum):
    NEAR, FAR = Point(0), Point(9, 9)

    def width(self):
        return self.value.x


class Planet(enum.Enum):
    EARTH = HOME = (5.97, 6371)

    def __init__(self, mass, radius):
        self.mass = mass


@functools.singledispatch
def describe(value):
    return "anything"


@describe.register
def _(value: list):
    return [describe(each) for each in value]


class Plugin(abc.ABC, typing.Generic[T]):
    registry: typing.ClassVar = []

    def __init_subclass__(cls):
        super().__init_subclass__()
        cls.registry.append(cls)

    @abc.abstractmethod
    def name(self): ...

    @classmethod
    def names(cls):
        return [each().name() for each in cls.registry]


class Reader(Plugin[int]):
    def name(self):
        return super().__repr__()[0] + os.path.basename("a/b")


class Slotted:
    __slots__ = ("__hidden", "x")

    def __init__(self, x):
        self.x = self.__hidden = x

    def __eq__(self, other):
        return (self.x, self.__hidden) == (other.x, other.__hidden)

    def __hash__(self):
        return self.x


Slotted.KNOWN = {Slotted(1): "one"}


class MyError(Exception):
    def is_significant(self):
        return self.args[0] < CUTOFF


def fail():
    raise MyError(0.03)


def tamper():
    Hit.calls, Hit.significant = 99, lambda self: "tampered"
    return Hit(0.5)


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return "logged", function(*args, **kwargs)

    return wrapper


@logged
def decorated(x: int, y=2, *, z=3):
    """Its text."""
    return x * y * z, xml.dom.minidom.__name__


@functools.cache
def fib(n):
    return n if n < 2 else fib(n - 1) + fib(n - 2)


def make_down():
    def down(n):
        return down(n - 1) + 1 if n else 0

    return down


def make_local_class():
    class Made(Hit):
        def twice(self):
            return self.p * 2

    return Made(2)


with pool_in_a_folder() as pool:
    hits, error = list(pool.map(Hit, [0.001, 0.02, 0.04])), pool.submit(fail).exception()
    CUTOFF = 0.01
    same([hit.significant() for hit in hits], [True, False, False])
    assert Hit.significant.__globals__ is globals() and type(error) is MyError and not error.is_significant()

    values = [Hit(1, [2]), Point(1), Corner.FAR, Slotted(4), Hit, fail, decorated, Reader, {Corner.NEAR: Point}]
    same(list(pool.map(lambda value: value, values)), values)
    same(
        results([pool.submit(lambda value: pickle.loads(pickle.dumps(value)), each) for each in values[:4]]), values[:4]
    )
    same(
        pool.submit(lambda: (Corner.FAR.width(), Hit(2).doubled, dataclasses.asdict(Hit(1)))).result(),
        (9, 4, vars(Hit(1))),
    )
    same(pool.submit(lambda: (Plugin.names(), Slotted.KNOWN[Slotted(1)])).result(), (["<b"], "one"))
    same((pool.submit(Reader).result().name(), Plugin.registry), ("<b", [Reader]))
    assert isinstance(pool.submit(Plugin).exception(), TypeError)
    same(
        pool.submit(lambda given: (given is decorated, given(1), given.__doc__), decorated).result(),
        (True, decorated(1), "Its text."),
    )
    same((pool.submit(fib, 80).result(), pool.submit(make_down(), 5).result()), (23416728348467685, 5))
    same(pool.submit(lambda: (Planet.HOME.mass, list(Planet.__members__))).result(), (5.97, ["EARTH", "HOME"]))
    same(pool.submit(describe, [1]).result(), ["anything"])
    describe.register(int, lambda _: "a number")
    same(list(pool.map(lambda value: describe(value), [[1], "a"])), [["a number"], "anything"])

    class Shape:
        pass

    kinds = []
    for name in ("Circle", "Square"):
        kinds.append(type(name, (Shape,), {}))
        same(pool.submit(lambda: Shape.__subclasses__()).result(), kinds)
    made = pool.submit(make_local_class).result()
    assert isinstance(made, Hit) and made.twice() == pool.submit(made.twice).result() == 4

    with held_up(pool):
        futures = []
        for Hit.limit in (1, 2):
            futures.append(pool.submit(lambda hit: hit.limit, hits[0]))
        del Hit.limit
        futures.append(pool.submit(hasattr, hits[0], "limit"))
        for version in (1, 2):

            class Model:
                def predict(self, version=version):
                    return version

            futures.append(pool.submit(lambda: (Model().predict(), Model())))
    same(results(futures[:3]), [1, 2, False])
    same([(number, model.predict()) for number, model in results(futures[3:])], [(1, 1), (2, 2)])

    class Doubling(functools.partial):
        def __call__(self, number):
            return 2 * super().__call__(number)

    same(pool.submit(Doubling(abs), -2).result(), 4)
    same((pool.submit(tamper).result().significant(), Hit.calls), (False, 0))
print("passed")
