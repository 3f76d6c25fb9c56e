import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurmkit.pool.transport.link import WINDOW_BYTES, Link
from slurmkit.pool.wire import payload
from slurmkit.pool.wire.script_globals import TaskPickler
from tests.pool.behaviour import Point, Unloadable, script

SIZES = st.sampled_from([0, 1, payload.SMALL_BYTES, payload.PIECE_BYTES + 1, 3 * WINDOW_BYTES])


@settings(max_examples=25)
@given(st.lists(st.tuples(st.booleans(), SIZES), max_size=5))
def test_a_link_keeps_messages_whole_and_in_order_with_little_under_way(messages):
    ends, received = (Link(), Link()), ([], [])
    for number, (sender, size) in enumerate(messages):
        ends[sender].put(payload.dump(bytes([number]) * size))
    while any(end.has_frames() for end in ends):
        for sender in (0, 1):
            frames = ends[sender].take()
            assert sum(len(data) for _, data in frames) < WINDOW_BYTES + 2 * payload.PIECE_BYTES
            received[sender].extend(map(payload.load, ends[not sender].receive(frames)))
    for side in (0, 1):
        assert received[side] == [bytes([n]) * size for n, (sender, size) in enumerate(messages) if sender == side]


def test_a_pickled_array_does_not_change_with_its_original_and_loads_writable():
    array = np.asfortranarray(np.arange(1_000_000).reshape(1000, 1000))
    pickled, expected = payload.dump(array), array.copy()
    array[:] = 0
    loaded = payload.load(pickled)
    assert (loaded == expected).all() and loaded.flags.writeable


@pytest.mark.parametrize("bad", [Unloadable(), (n for n in ())], ids=["to load", "to dump"])
def test_values_before_a_bad_one_survive(bad):
    pickled, count, dump_error = payload.dump_values([1, Point("x" * 500_000), bad, 4])
    values, load_error = payload.load_values(pickled, count)
    assert (values[0], len(values[1].x), len(values)) == (1, 500_000, 2) and (dump_error or load_error)


def travelled(value):
    return payload.load(payload.dump(value, TaskPickler))


def test_a_scripts_functions_keep_all_that_they_have():
    scope = script("""
import dataclasses, functools, os.path
SHARED = []
ALIAS = {"it": SHARED}

def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return "logged", function(*args, **kwargs)
    return wrapper

@logged
def decorated(x: int, y=2, *, z=3):
    "Its text."
    return [x * y * z for _ in range(1) if ALIAS["it"] is SHARED]

@functools.lru_cache(maxsize=None)
def fib(n):
    return n if n < 2 else fib(n - 1) + fib(n - 2)

def make():
    def down(n):
        return down(n - 1) + 1 if n else 0
    return down

class Box:
    def base(self):
        return os.path.basename("a/b"), isinstance(self, Box), super().__repr__()[0]
""")
    for _ in range(2):
        decorated = travelled(scope["decorated"])
        assert (decorated(1), decorated.__doc__, decorated.__name__) == (("logged", [6]), "Its text.", "decorated")
        assert travelled(scope["fib"])(80) == 23416728348467685
        assert travelled(scope["make"]())(5) == 5
        assert travelled(scope["Box"]()).base() == ("b", True, "<")


def test_a_global_that_no_longer_pickles_stays_and_one_that_never_did_is_refused():
    scope = script("import threading\nSTATE = {}\ndef lock():\n return STATE.setdefault('lock', threading.Lock())")
    assert travelled(scope["lock"])() is travelled(scope["lock"])()
    scope["lock"]()
    with pytest.raises((TypeError, pickle.PicklingError)):
        travelled(scope["lock"])
