"""A task finds the driver's globals also by names that it computes."""

import importlib
import os
import sys
import threading
from pathlib import Path

from checking import pool_in_a_folder, refused, same

LIBRARY = """RATES, NAME = {"a": 1}, "first"

def own(name):
    return globals()[name]
"""
TABLE, LOCK, KEPT = {"a": [1]}, threading.Lock(), {}


def step_double(x):
    return x * FACTORS[0]


def _step_hidden(x):
    return -x


def load_once(_):
    return KEPT.setdefault("model", os.urandom(8)), "KEPT" in globals(), globals().get("TABLE"), getattr(KEPT, "a", 0)


def check(function, *arguments):
    same(pool.submit(function, *arguments).result(), function(*arguments))


with pool_in_a_folder() as pool:
    Path("options.py").write_text(LIBRARY)
    sys.path.insert(0, os.getcwd())
    import options

    for turn in (2, 3):
        FACTORS, options.RATES["a"], options.NAME = [turn], turn, f"turn {turn}"
        TABLE["a"].append(turn)
        check(lambda name: globals().get(name), "TABLE")
        check(lambda name: globals()[f"step_{name}"](5), "double")
        check(lambda name: globals()["_step_" + name](5), "hidden")
        check(lambda text: eval(text), "TABLE['a'] + FACTORS")
        check(lambda name: getattr(sys.modules[__name__], name), "FACTORS")
        check(lambda: sys.modules["__main__"].TABLE)
        options.RATES["b"] = turn
        check(lambda name: getattr(options, name), "RATES")
        options.RATES["c"] = turn
        check(lambda module, name: vars(module)[name], options, "RATES")
        options.RATES["d"] = turn
        check(options.own, "RATES")
        options.RATES["e"] = turn
        check(lambda name: importlib.import_module(name).RATES, "options")
    this = sys.modules[__name__]
    check(lambda name: getattr(this, name, None), "FACTORS")
    del FACTORS
    check(lambda name: globals().get(name), "FACTORS")
    FACTORS = None
    refused(pool.submit(lambda name: globals().get(name).locked(), "LOCK").result, "'LOCK'", "inside the task")
    refused(pool.submit(lambda: LOCK.locked()).result, "'LOCK'", "inside the task")

with pool_in_a_folder(1) as pool:  # a quoted name is no reason to follow the other globals
    seen = set()
    for turn in range(3):
        seen.add(pool.submit(load_once, turn).result()[0])
    same(len(seen), 1)
print("passed")
