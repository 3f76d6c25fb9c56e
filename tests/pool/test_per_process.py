"""Addresses, hashes of text and a seeded generator are each process's own. The pool says where that matters."""

import datetime
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from slurmkit.pool.wire.stand_ins import needs_stand_ins, trace_of

START = """
import dataclasses, os, random, slurmkit

class Key:
    def __init__(self, name):
        self.name, self._hash = name, hash(name)
    def __hash__(self):
        return self._hash
    def __eq__(self, other):
        return self.name == other.name

class Lazy(Key):
    def __init__(self, name):
        self.name, self._hash = name, None
    def __hash__(self):
        self._hash = self._hash or hash(self.name)
        return self._hash

class Mindful(Lazy):
    def __getstate__(self):
        return {"name": self.name, "_hash": None}

@dataclasses.dataclass(frozen=True)
class Stamp:
    name: str
    nanoseconds: int

class Node:
    pass

def show(function, *arguments):
    with slurmkit.Executor(1) as pool:
        future = pool.submit(function, *arguments)
        print(future.exception() or future.result())
"""


def run(program, seed=None):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"}
    variables |= {"PYTHONHASHSEED": seed} if seed else {}
    command = [sys.executable, "-c", START + program]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120, check=True)
    return done.stdout.strip(), done.stderr


@pytest.mark.parametrize(
    "program",
    [
        "TABLE = {Key('a'): 1}; show(lambda: TABLE.get(Key('a')))",
        "show(lambda table: table.get(Lazy('a')), {Lazy('a'): 1})",
        "Key.__str__ = lambda key: str({Key('a'): 1}.get(key)); show(lambda: Key('a'))",
    ],
)
def test_a_stored_hash_of_text_is_refused_unless_the_seed_is_set(program):
    assert "has stored its hash" in run(program)[0]
    assert "PYTHONHASHSEED=0" in run("os.environ['PYTHONHASHSEED'] = '8'\n" + program)[0]
    assert run(program, seed="7") == ("1", "")


@pytest.mark.parametrize("key", ["Key((1, 2.5))", "Mindful('a')", "Stamp('a', 1 << 60)"])
def test_a_hash_that_is_right_everywhere_travels(key):
    assert run(f"TABLE = {{{key}: 1}}; show(lambda: TABLE.get({key}))")[0] == "1"


@pytest.mark.parametrize(
    "call",
    [
        "show(lambda node: TABLE.get(id(node)), node)",
        "show(lambda node, table: table.get((id(node), 0)), node, {(id(node), 0): 1})",
    ],
)
def test_a_table_of_the_drivers_ids_is_refused(call):
    assert "Use the objects themselves as keys" in run(f"node = Node(); TABLE = {{id(node): 1}}; {call}")[0]


@pytest.mark.parametrize(
    "program",
    [
        "node.key = id(node); show(lambda node: node.key == id(node), node)",
        "FIRST = id(node); show(lambda node: id(node) != FIRST, node)",
    ],
)
def test_a_stored_id_that_a_task_compares_is_refused(program):
    assert "Use the objects themselves as keys" in run(f"node = Node(); {program}")[0]


def test_a_stored_id_may_serve_as_a_label():
    program = "node = Node(); node.key = id(node); show(lambda a, b: {id(a): a.key == b}.popitem()[1], node, node.key)"
    assert run(program)[0] == "True"


def test_a_task_may_keep_its_own_ids_beside_large_numbers():
    assert run("TIMES = {1_700_000_000_000: 1}; show(lambda a: len({id(a), id(TIMES)}), Node())") == ("2", "")


@pytest.mark.parametrize(
    ("program", "warning"),
    [
        ("show(lambda: hash('a'))", "a task calls hash()"),
        ("random.seed(0); show(lambda: random.random())", "does not reach the workers"),
        ("random.seed(0); show(lambda: random.seed(1) or random.random())", ""),
        ("show(lambda: random.random())", ""),
        ("random.seed(0); show(abs, 1)", ""),
    ],
)
def test_the_pool_warns_where_answers_may_differ_from_the_drivers(program, warning):
    said = run(program)[1]
    assert warning in said if warning else not said


def test_only_a_pickle_that_may_have_a_compared_constant_is_made_with_stand_ins():
    constants = ["n/a", b"none", 1e9, 10**6, 10**30, 2j, ("a", 1.5), Path("a"), datetime.date(2000, 1, 1), "x" * 10**5]
    for constant in constants:
        traces = {trace_of(constant)}
        for value in ([constant], {"key": (1, constant)}):
            assert needs_stand_ins([pickle.dumps(value, pickle.HIGHEST_PROTOCOL)], value, traces)
    others = [list(range(1000)), "text", 2.5]
    traces = set(map(trace_of, constants[:5]))
    assert not needs_stand_ins([pickle.dumps(others, pickle.HIGHEST_PROTOCOL)], others, traces)


ROUNDS = """
import decimal, functools, itertools
rng, cfg = random.Random(0), {"rate": 0}

def draw(rng): return rng.random()
def draw_inner(settings): return settings["run"].rng.random()
def nested(rng): return {"run": Run(rng)}

@dataclasses.dataclass
class Run:
    rng: random.Random

def read(_): return cfg["rate"]

def rates(last):
    for rate in range(1, last + 1):
        cfg["rate"] = rate
        yield rate

def restoring(change):
    for rate in (0, 1, 2):
        change(rate)
        yield rate
    change(0)

def set_rate(rate, table=cfg): table["rate"] = rate
def set_digits(rate): decimal.getcontext().prec = 28 + rate
def enter(rate, first=os.getcwd()): os.chdir("/" if rate else first)

class Job:
    def run(self): return cfg["rate"]

def with_a_local(pool):
    own = {"rate": 0}
    return pool.map(lambda _: own["rate"], restoring(functools.partial(set_rate, table=own)))

with slurmkit.Executor(1) as pool:
    print(len(set(%s)))
"""


@pytest.mark.parametrize(
    ("results", "count", "warning"),
    [
        ("pool.submit(draw, rng).result() for _ in range(3)", 1, "the same random generator"),
        ("pool.submit(draw, rng=rng).result() for _ in range(3)", 1, "the same random generator"),
        ("pool.map(draw, [rng] * 3)", 1, "the same random generator"),
        ("pool.map(draw, map(lambda _: rng, range(3)))", 1, "the same random generator"),
        ("pool.map(draw, itertools.repeat(rng, 3), buffersize=2)", 1, "the same random generator"),
        ("pool.submit(draw_inner, nested(rng)).result() for _ in range(3)", 1, "the same random generator"),
        ("pool.map(draw_inner, [nested(rng)] * 3)", 1, "the same random generator"),
        ("pool.map(draw_inner, map(nested, [rng] * 3))", 1, "the same random generator"),
        ("pool.map(draw_inner, [nested(each) for each in [rng, random.Random(1)] * 2])", 2, "the same random"),
        ("pool.map(draw_inner, [nested(random.Random(seed)) for seed in range(3)])", 3, ""),
        ("pool.map(lambda pair: pair[0].random(), [(rng, [rng])])", 1, ""),
        ("pool.map(draw, map(random.Random, range(3)))", 3, ""),
        ("rng.seed(seed) or pool.submit(draw, rng).result() for seed in range(3)", 3, ""),
        ("pool.map(read, rates(3))", 1, "the global 'cfg' changed while a map read its items"),
        ("pool.map(read, restoring(set_rate))", 1, "the global 'cfg' changed"),
        ("pool.map(read, restoring(set_rate), buffersize=2)", 1, "the global 'cfg' changed"),
        ("pool.map(lambda _: os.getcwd(), restoring(enter))", 1, "the working directory, a variable or a setting"),
        ("pool.map(lambda _: decimal.Decimal(1) / 3, restoring(set_digits))", 1, "or a setting changed"),
        ("pool.map(lambda job: job.run(), (Job() for _ in rates(3)))", 1, "the global 'cfg' changed"),
        ("with_a_local(pool)", 1, "an object that the tasks share changed"),
        ("pool.map(functools.partial(lambda own, x: x, [1]), restoring(set_rate))", 3, ""),
        ("pool.map(abs, rates(3))", 3, ""),
        ("pool.map(read, map(abs, range(3)))", 1, ""),
    ],
)
def test_tasks_that_plain_calls_would_tell_apart_are_warned_of_once(results, count, warning):
    printed, warnings = run(ROUNDS % results)
    assert (printed, len(warnings.splitlines())) == (str(count), bool(warning)) and warning in warnings
