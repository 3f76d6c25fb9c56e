"""The user's own modules are as the driver has them, and follow its reloads."""

import importlib
import os
import sys
from pathlib import Path

from checking import held_up, pool_in_a_folder, results, same

sys.dont_write_bytecode = os.environ["PYTHONDONTWRITEBYTECODE"] = "1"  # edits come faster than a cache can tell
LIBRARY = """import functools, os, threading
import settings
LOCK, MISSING, model = threading.Lock(), object(), None

class Trainer:
    epochs = 1
    def describe(self):
        return self.epochs, settings.RATE, settings.OPTIONS.get("depth")

class Connected:
    def __init__(self):
        self.lock, self.step = threading.Lock(), 1

connected = Connected()

@functools.singledispatch
def kind(value):
    return "anything"

def everything(options=settings.OPTIONS, missing=MISSING):
    with connected.lock:
        named = getattr(settings, "na" + "med", None), "{{0.RATE}}".format(settings)
        return options.get("depth"), missing is MISSING, connected.step, everything.factor, kind(1), *named

def version():
    return {version}

def is_missing(value=MISSING):
    with LOCK:
        return value is MISSING

@functools.cache
def cached():
    return settings.RATE

def predict(_=None):
    global model
    model = model or (settings.RATE, os.urandom(8))
    return model, cached(), os.getpid()
"""


def sets_rate(rate):
    settings.RATE = rate


def imports_params():
    import params

    return params.name() + params.NAME


def imports_late():
    import settings

    return settings.RATE


with pool_in_a_folder(max_tasks_per_child=40) as pool:
    same(set(pool.map(abs, [-1] * 4)), {1})
    os.mkdir("lib")
    Path("lib/settings.py").write_text("RATE, OPTIONS = 1, {}")
    Path("lib/library.py").write_text(LIBRARY.format(version=1))
    sys.path.insert(0, os.path.abspath("lib"))
    import library
    import settings

    with held_up(pool):
        futures = [pool.submit(library.Trainer().describe)]
        settings.RATE, settings.OPTIONS["depth"], library.Trainer.epochs = 2, 3, 4
        futures += [pool.submit(library.Trainer().describe), pool.submit(imports_late)]
    same(results(futures), [(1, 1, None), (4, 2, 3), 2])
    same(results([pool.submit(library.is_missing), pool.submit(library.is_missing, library.MISSING)]), [True, True])
    library.kind.register(int, lambda _: "a number")
    for number in (7, 8):
        settings.OPTIONS["depth"] = library.connected.step = library.everything.factor = settings.named = number
        same(pool.submit(library.everything).result(), (number, True, number, number, "a number", number, "2"))
    list(pool.map(sets_rate, range(10, 20)))
    settings.RATE = 2  # as it is already in the driver
    same(set(pool.map(lambda _: settings.RATE, range(20))), {2})
    for settings.RATE in (5, 6):
        seen = set(pool.map(library.predict, range(6)))
        same({(model[0], cached) for model, cached, _ in seen}, {(settings.RATE,) * 2})
        same(len(seen), len({pid for *_, pid in seen}))

    Path("lib/library.py").write_text(LIBRARY.format(version=2) + "\ndef added(_):\n    return 'new'")
    same(set(pool.map(lambda _: library.version(), range(200))), {1})  # new processes import the edited file
    with held_up(pool):
        before = pool.submit(library.version)
        importlib.reload(library)
        after = pool.submit(library.version)
    same((before.result(), after.result(), set(pool.map(library.added, range(9)))), (1, 2, {"new"}))
    Path("lib/library.py").write_text(LIBRARY.format(version=3))
    del sys.modules["library"]
    library = importlib.import_module("library")
    same(set(pool.map(lambda _: library.version(), range(9))), {3})

with pool_in_a_folder(1) as pool:
    os.mkdir("site-packages")
    sys.path.insert(0, os.path.abspath("site-packages"))
    for number in range(20):
        Path("site-packages/installed.py").write_text(f"def version(): return {number}")
        importlib.invalidate_caches()
        installed = importlib.reload(importlib.import_module("installed"))
        same(pool.submit(installed.version).result(), number)

with pool_in_a_folder(1) as pool:
    for name in "abc":
        os.mkdir(name)
        Path(name, "params.py").write_text(f"NAME = {name!r}\ndef name(): return {name!r}")
        sys.path.insert(0, os.path.abspath(name))
        sys.modules.pop("params", None)
        if name != "a":
            import params  # noqa: F401 (only a task imported the first)

            del sys.path[0]
        same(pool.submit(imports_params).result(), name * 2)
print("passed")
