"""A task runs the user's modules as the driver has them, after a patch in the driver or an edit of their files."""

import functools
import os
import sys
from pathlib import Path
from unittest import mock

from checking import pool_in_a_folder, refused, same

sys.dont_write_bytecode = os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
LIBRARY = """import contextvars, enum, functools, threading
MISSING, RATE, LOCAL = object(), contextvars.ContextVar("rate", default=0), threading.local()

def logged(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args) + {number}
    return wrapper

@logged
def decorated(): return {number}

@functools.lru_cache
def cached(_): return {number}

@functools.cache
def options(): return dict(rate={number})

class Plugin:
    known = {{}}
    def __init_subclass__(cls): Plugin.known[cls.__name__] = cls

def other(self): return "other"

class Color(enum.Enum):
    RED = {number}

class Model:
    def __init__(self): self.size = {number}
    def __call__(self): return {number}
    def predict(self): return {number}
    @property
    def depth(self): return {number}
    @functools.cached_property
    def width(self): return {number}

def everything(_=None):
    model = Model()
    of_model = model.size, model(), model.predict(), model.depth, model.width, hasattr(model, "extra")
    return decorated(), cached(0), options()["rate"], RATE.get(), getattr(LOCAL, "rate", 0), *of_model
"""


def check(pool):
    same(set(pool.map(library.everything, range(6))), {library.everything()})


with pool_in_a_folder() as pool:
    sys.path.insert(0, os.getcwd())
    Path("library.py").write_text(LIBRARY.format(number=1))
    import library

    Path("library.py").write_text(LIBRARY.format(number=22))
    check(pool)
    refused(pool.submit(lambda: library.Color.RED.value).result, "the enum Color", "reload")

    patches = {
        "__init__": lambda self: setattr(self, "size", 3),
        "__call__": lambda self: 4,
        "predict": library.other,
        "depth": property(lambda self: 5),
        "extra": 6,
    }
    for name, patch in patches.items():
        with mock.patch.object(library.Model, name, patch, create=True):
            check(pool)
        check(pool)
    original = library.decorated
    with mock.patch.object(library, "decorated", functools.wraps(original)(lambda: original() + 100)):
        check(pool)
    same(pool.submit(library.decorated).result(), 2)
    with mock.patch.object(library, "decorated", autospec=True, return_value=7):
        refused(pool.submit(library.everything).result, "the global 'decorated'")
    for rate in (7, 8):
        library.RATE.set(rate)
        library.options()["rate"] = library.LOCAL.rate = rate
        check(pool)

    class Mine(library.Plugin):
        size = 3

    same(pool.submit(lambda: library.Plugin.known["Mine"].size).result(), 3)
    assert pool.submit(lambda: library.MISSING).result() is library.MISSING
print("passed")
