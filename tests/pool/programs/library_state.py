"""A task sees what the driver has changed in an installed library, by an assignment, a setter or a mock."""

import calendar
import contextlib
import datetime
import logging
import mimetypes
import os
import sys
import time
from pathlib import Path
from unittest import mock

from checking import held_up, pool_in_a_folder, refused, results, same

LIBRARY = """import sys, threading
from shelf.tables import UNITS
PATH, LIMITS, RATE, _scale, _hooks = ["a"], {"size": {"most": 1}}, 1, 1, {}
WORDS, FONTS, MARKS, _colors = {"a", "b", "c"}, {"sans": []}, {"a": [1]}, {}
BOLD = GAIN = 1

AUTO = object()

class Checked(dict):
    def __init__(self): self.allowed = {'mode', 'size'}; self['mode'] = AUTO
    def __setitem__(self, key, value): self.allowed.remove(key); super().__setitem__(key, value)

class Options:
    __slots__ = ("_depth",)
    def __init__(self): self._depth = 1
    depth = property(lambda self: self._depth * 1.0, lambda self, value: setattr(self, "_depth", value))

class Registry:
    def __init__(self): self.names = []
    def register(self, name): self.names.append(name)

class Loader:
    readers = {}
    @classmethod
    def add_reader(cls, name, reader):
        if "readers" not in vars(cls):
            cls.readers = dict(cls.readers)
        cls.readers[name] = reader

class SafeLoader(Loader): pass
class FastLoader(Loader): pass

class Service:
    def __init__(self): self.lock, self.host = threading.Lock(), "a"
    def set_host(self, host): self.host = host

options, registry, service, checked = Options(), Registry(), Service(), Checked()
set_opaque = initialize = print

def set_scale(scale):
    global _scale
    _scale = scale

def use_style(unit): _apply({"length": unit})
def _apply(units): UNITS.update(units)
def register_hook(name, hook): _hooks[name] = hook
def add_reader(name, reader, kind=Loader): kind.add_reader(name, reader)
def colors(): return _colors
def fetch(): return "real"

def state():
    from shelf import tables
    called = [hook() for hook in (*_hooks.values(), *SafeLoader.readers.values(), *FastLoader.readers.values())]
    of_objects = options.depth, registry.names, Loader.readers, checked["mode"] is AUTO, checked.get("size")
    tables = tables.UNITS, sorted(WORDS), FONTS, MARKS, _colors, BOLD, hasattr(sys.modules["shelf"], "use_style")
    return repr((PATH, LIMITS, RATE, _scale, tables, of_objects, called, fetch()))
"""


def observe(_=None):
    return shelf.state(), calendar.firstweekday(), mimetypes.guess_type("a.own")[0]


def change_in_many_ways():
    yield
    shelf.set_scale(2)
    yield
    shelf.PATH.append("b")
    yield
    shelf.LIMITS["size"]["most"] = 2
    yield
    UNITS["time"] = "h"
    yield
    del UNITS["time"]
    shelf.use_style("km")
    yield
    shelf.options.depth = 2
    yield
    shelf.checked["size"] = 2
    yield
    shelf.registry.register("own")
    yield
    shelf.register_hook("own", lambda: WORD)
    yield
    shelf.SafeLoader.add_reader("own", lambda: WORD * 2)
    yield
    shelf.add_reader("own", int, kind=shelf.FastLoader)
    yield
    calendar.setfirstweekday(calendar.SUNDAY)
    yield
    mimetypes.add_type("text/own", ".own")
    yield
    with mock.patch("shelf.RATE", 2):
        yield
    with mock.patch.object(shelf, "fetch", lambda: "made up"):
        yield
    with mock.patch.dict(shelf.LIMITS, other=1):
        yield
    yield from change_by_other_names()
    shelf.set_scale(3)
    yield


def embolden(library):
    library.BOLD = 2


def change_by_other_names():
    words = shelf.WORDS
    words.discard("a")
    yield
    shelf.FONTS["sans"].insert(0, "own")
    yield
    for _, marks in sorted(shelf.MARKS.items()):
        marks.clear()
    yield
    shelf.colors()["red"] = "own"
    yield
    embolden(shelf)
    yield
    use_style = shelf.use_style
    del shelf.use_style
    yield
    shelf.use_style, shelf.BOLD = use_style, 3
    yield


def assign_in_vain():
    with contextlib.suppress(TypeError):
        datetime.date.min = None


def amplify():
    shelf.GAIN *= 10


def scale_for_workers():
    shelf.set_scale(9)


class Warnings(logging.Handler, list):
    __hash__ = object.__hash__

    def emit(self, record):
        self.append(record.getMessage())


WORD = "own"
logging.getLogger("slurmkit").addHandler(warned := Warnings())
with pool_in_a_folder() as pool:
    (folder := Path("site-packages/shelf")).mkdir(parents=True)
    (folder / "__init__.py").write_text(LIBRARY)
    (folder / "tables.py").write_text("UNITS = {'length': 'm'}")
    sys.path.insert(0, os.path.abspath("site-packages"))
    import shelf
    from shelf import UNITS

    futures, maps, plain = [], [], []
    with held_up(pool):
        for _ in change_in_many_ways():
            futures.append(pool.submit(observe))
            maps.append(pool.map(observe, range(3)))
            plain.append(observe())
    same(len(set(plain)), len(plain))
    for got, mapped, expected in zip(results(futures), maps, plain):
        same((got, set(mapped)), (expected, {expected}))
    assert pool.submit(lambda mode: mode is shelf.AUTO and mode, shelf.AUTO).result() is shelf.AUTO
    same(pool.submit(lambda: UNITS is shelf.tables.UNITS).result(), True)

    with mock.patch("shelf.fetch", return_value="made up"), mock.patch("time.sleep"):
        same(pool.submit(abs, -1).result(), 1)
        refused(pool.submit(observe).result, "the global 'fetch'")
        refused(pool.submit(lambda: time.sleep(0)).result, "the global 'sleep'")
    with open(os.devnull, "w") as LOG, mock.patch("shelf.fetch", lambda: LOG.write("a")):
        same(pool.submit(abs, -1).result(), 1)
        refused(pool.submit(observe).result, "the global 'LOG'")
    with mock.patch("time.ctime", lambda: "noon"):
        same(pool.submit(lambda: time.ctime()).result(), "noon")
    same(pool.submit(observe).result(), observe())
    same(warned, [])

    def change_out_of_sight():
        shelf.set_opaque(end="")
        shelf.initialize(end="")
        shelf.service.set_host("b")

    eval(compile("change_out_of_sight() or pool.submit(observe).result()", "", "eval"))
    same(
        sorted(text.partition(" does not reach")[0][13:] for text in warned),
        ["call of shelf.initialize()", "call of shelf.set_opaque()", "change to shelf.service"],
    )

    with pool_in_a_folder(1, initializer=scale_for_workers) as other:
        same(other.submit(lambda: shelf._scale).result(), 9)
    assign_in_vain()
    amplify()
    with pool_in_a_folder(1, initializer=amplify) as other:
        same(other.submit(lambda: shelf.GAIN).result(), 10)
        amplify()
        same(other.submit(lambda: shelf.GAIN).result(), 100)
print("passed")
