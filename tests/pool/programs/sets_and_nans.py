"""A set iterates in a task as it does in the driver, and a NaN is the same object wherever it was."""

# ruff: noqa: PLW0177
import copy
import functools
import math
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
from checking import WHERE, pool_in_a_folder, results, same

WORDS = {f"word{number}" for number in range(40)}
FROZEN, NESTED, ALIAS = frozenset(WORDS), {"in": [(WORDS,)]}, WORDS
NUMBERS = set(range(0, 8000, 8))
NUMBERS -= set(range(80, 8000))  # its table stays larger than a new one's
MISSING = float("nan")
CODES = {np.nan: "numpy", math.nan: "math", MISSING: "own"}

CACHED_HASH = """import os, sys, slurmkit
class State:
    def __init__(self, name): self.name, self.hash = name, hash(name)
    def __hash__(self): return self.hash
    def __eq__(self, other): return self.name == other.name
TABLE = {State(name): number for number, name in enumerate("abc")}
with slurmkit.Executor(2, where=sys.argv[1]) as pool:
    print(*pool.map(lambda name: TABLE.get(State(name)), "abc"), pool.submit(os.getenv, "PYTHONHASHSEED").result())
"""


class Holder:
    shared = set(WORDS)  # noqa: RUF012

    def __init__(self, members):
        self.members = members

    def listed(self, _=None):
        return list(self.members), list(self.shared)


def check(function, items):
    expected = [function(item) for item in items]
    same(results([pool.submit(function, item) for item in items]), expected)
    same(list(pool.map(function, items * 30)), expected * 30)
    same(list(pool.map(function, (item for item in items if abs(1)))), expected)


def with_default(_, words=FROZEN):
    return list(words)


def as_a_set(members):
    kind = frozenset if isinstance(members, frozenset) else set
    are_equal = members.copy() == copy.copy(members) == copy.deepcopy(members) == type(members)(members) == members
    is_plain = type(pickle.loads(pickle.dumps(members))) is kind
    return repr(members), type(members) in {kind}, type(members).__name__, is_plain, are_equal


def changing(words):
    first, second, *rest = words
    words.remove(second)
    without = list(words)
    words |= {second, "new"}
    return without == [first, *rest], list(words)[:-1] == [first, second, *rest], words.pop() == first, len(words)


def drained(words):
    taken = []
    while words:
        words.remove(word := next(iter(words)))
        taken.append(word)
    return taken


with pool_in_a_folder(2) as pool:
    check(lambda _: [list(WORDS), list(FROZEN), list(NUMBERS), list(NESTED["in"][0][0]), ALIAS is WORDS], [0])
    check(list, [WORDS, FROZEN, NUMBERS, {1, 2}, set()])
    check(Holder.listed, [Holder(WORDS), Holder(FROZEN)])
    check(Holder(NUMBERS).listed, [0])
    check(with_default, [0])
    check(functools.partial(lambda words, _: list(words), WORDS), [0])
    check(as_a_set, [WORDS, FROZEN])
    check(lambda members: members, [WORDS, FROZEN])
    same({type(each) for each in pool.map(lambda members: members, [WORDS, FROZEN])}, {set, frozenset})
    same(list(pool.map(changing, [WORDS] * 50)), [(True, True, True, 40)] * 50)
    many = set(map(str, range(50_000)))
    same(pool.submit(drained, many).result(), list(many))

    group = set()
    group.update(Holder(group) for _ in range(2000))
    for number, member in enumerate(group):
        member.number = number
    check(lambda every: [member.number for member in every if member.members is every], [group])
    back = pool.submit(lambda every: every, group).result()
    same(sum(member.members is back for member in back), 2000)

    Path("vocabulary.py").write_text("WORDS = set('abcdefghijk')\ndef listed(_): return list(WORDS)")
    sys.path.insert(0, os.getcwd())
    check(__import__("vocabulary").listed, [0])

    nans = [np.nan, math.nan, MISSING, float("nan"), 1.0]
    check(lambda value: (CODES.get(value), value is np.nan, value is MISSING), nans)
    check(lambda holder: CODES.get(holder.members), list(map(Holder, nans)))
    same(list(pool.map(lambda value: CODES.get(value), [*np.full(5000, np.nan).tolist(), MISSING]))[-2:], [None, "own"])
    same([each is np.nan for each in pool.map(lambda number: np.nan if number else 0.0, range(3))], [False, True, True])
    same(pool.submit(lambda: [np.nan, [math.nan]]).result(), [np.nan, [math.nan]])

seeded = {**os.environ, "PYTHONHASHSEED": "7"}
same(subprocess.check_output([sys.executable, "-c", CACHED_HASH, WHERE], env=seeded, text=True), "0 1 2 7\n")
print("passed")
