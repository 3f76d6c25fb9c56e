"""What a library's function changes reaches the tasks or is warned of, whatever the function is called."""

import linecache
import logging
import os
import re
import shutil
import sys
from pathlib import Path

from checking import held_up, pool_in_a_folder, results, same

LIBRARY = """import contextlib, contextvars, functools, os, types
UNIT, _digits, _sea, _options, _hooks, _text, _ready, _memo = "ft", 1, 0, {"a": 0}, [], None, False, {}
_tone, _watched, _callbacks = contextvars.ContextVar("tone", default="dry"), [], []
settings, WIDTH = types.SimpleNamespace(depth=1), 1

class Club:
    def __init__(self): self.members = []
    def enrol(self, name): self.members.append(name)

class Loud:
    volume = 0
    def __enter__(self): Loud.volume += 1
    def __exit__(self, *_): Loud.volume -= 1

club = Club()

def metric():
    global UNIT
    UNIT = "m"

def precision(digits):
    global _digits
    old, _digits = _digits, int(digits)
    return old

def sea_level(height):
    global _sea
    if height < 0:
        raise ValueError("too low")
    _sea = height

def _store(values):
    table = _options
    for key, value in values.items():
        table[key] = value

def prefer(**values): _store(values)
def tweak(name, value): setattr(settings, name, value)
def define(name, value): globals()[name] = value
def speak(tone): _tone.set(tone)

def hook(function):
    _hooks.append(function)
    return function

@contextlib.contextmanager
def at_sea(height):
    global _sea
    old, _sea = _sea, height
    yield
    _sea = old

def state():
    hooked = [hook() for hook in _hooks]
    return repr((UNIT, _digits, _sea, _options, hooked, club, Loud.volume, settings, WIDTH, _tone.get()))

Club.__repr__ = lambda self: repr(self.members)

def text():
    global _text
    if _text is None:
        with open("text") as file:
            _text = file.read()
    return _text

def forget():
    global _text
    _text = None

def wipe(table):
    count = len(table)
    table.clear()
    return count

def on_change(callback): _callbacks.append(callback)
def changed(): [callback() for callback in _callbacks]

def square(number):
    if number not in _memo:
        _memo[number] = os.getpid() and number * number
    return _memo[number]

class Proxy:
    __class__ = property(lambda self: 1 / 0)

request = Proxy()
def serve(is_busy): is_busy and request.close()

def boot():
    global _ready
    os.getpid()
    _ready = True

@functools.cache
def table(name): return name
def refresh(): table.cache_clear()
def hushed(): return contextlib.nullcontext()
"""


def observe(_=None):
    return gauge.state()


def change_in_many_ways():
    yield
    gauge.metric()
    yield
    old = gauge.precision(2)
    yield
    same(gauge.precision(3), old + 1)
    yield
    gauge.sea_level(2)
    yield
    gauge.prefer(a=1)
    yield
    gauge.tweak("depth", 2)
    yield
    gauge.define("WIDTH", 2)
    yield
    gauge.speak("warm")
    yield
    gauge.club.enrol("own")
    yield

    @gauge.hook
    def own():
        return "own"

    yield
    with gauge.at_sea(9):
        yield
    with gauge.Loud():
        yield


def kept_in(cache):
    if not cache:
        cache["text"] = Path("text").read_text()
    return cache["text"]


class Warnings(logging.Handler, list):
    __hash__ = object.__hash__

    def emit(self, record):
        self.append(record.getMessage())


WIPED, HOOKED = {}, {}
logging.getLogger("slurmkit").addHandler(warned := Warnings())
with pool_in_a_folder(1) as pool:
    (folder := Path("site-packages")).mkdir()
    (folder / "gauge.py").write_text(LIBRARY)
    sys.path.insert(0, os.path.abspath(folder))
    import gauge

    futures, maps, plain = [], [], []
    with held_up(pool):
        for _ in change_in_many_ways():
            futures.append(pool.submit(observe))
            maps.append(pool.map(observe, range(3)))
            plain.append(observe())
    same(len(set(plain)), len(plain))
    for got, mapped, expected in zip(results(futures), maps, plain):
        same((got, set(mapped)), (expected, {expected}))

    # These resets change nothing in the driver, which has filled none of the caches.
    for word in ("a", "b"):
        Path("text").write_text(word)
        gauge.forget()
        same(pool.submit(lambda: gauge.text()).result(), word)
    for word in ("c", "d"):
        Path("text").write_text(word)
        linecache.clearcache()
        same(pool.submit(lambda: linecache.getline("text", 1).strip()).result(), word)
    for word in ("e", "f"):
        Path("text").write_text(word)
        count = gauge.wipe(WIPED)
        same(pool.submit(lambda: kept_in(WIPED)).result(), word)
    gauge.on_change(HOOKED.clear)
    for word in ("g", "h"):
        Path("text").write_text(word)
        gauge.changed()
        same(pool.submit(lambda: kept_in(HOOKED)).result(), word)

    gauge.square(2)
    gauge.serve(False)
    re.compile("a")
    shutil.copy("text", "copy")
    same(pool.submit(lambda: (gauge.UNIT, re.escape("a"), shutil.__name__)).result(), ("m", "a", "shutil"))
    same(list(warned), [])

    def change_out_of_sight():
        with gauge.hushed():
            gauge.boot()
        gauge.refresh()
        gauge.table.cache_clear()

    same(eval(compile("change_out_of_sight() or pool.submit(lambda: gauge._ready).result()", "", "eval")), False)
    same(
        sorted(text.partition(" does not reach")[0][21:] for text in warned),
        ["gauge.boot()", "gauge.hushed()", "gauge.refresh()", "gauge.table.cache_clear()"],
    )
print("passed")
