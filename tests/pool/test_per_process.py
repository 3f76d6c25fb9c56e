"""Addresses, hashes of text and a seeded generator are each process's own. The pool says where that matters."""

import os
import subprocess
import sys

import pytest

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
