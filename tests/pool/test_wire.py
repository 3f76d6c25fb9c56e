import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from slurmkit.pool.transport.link import WINDOW_BYTES, Link
from slurmkit.pool.wire import payload
from slurmkit.pool.wire.pickler import ValuePickler
from slurmkit.pool.wire.values import is_flat, shared_objects
from tests.pool.behaviour import Point, Unloadable

SIZES = st.sampled_from([0, 1, payload.SMALL_BYTES, payload.PIECE_BYTES + 1, 3 * WINDOW_BYTES])


@settings(max_examples=25)
@given(st.lists(st.tuples(st.booleans(), SIZES), max_size=5))
def test_a_link_keeps_messages_whole_and_in_order_with_little_under_way(messages):
    ends, received = (Link(), Link()), ([], [])
    for number, (sender, size) in enumerate(messages):
        ends[sender].put(payload.dump(bytes([number]) * size, ValuePickler))
    while any(end.has_frames() for end in ends):
        for sender in (0, 1):
            frames = ends[sender].take()
            assert sum(len(data) for _, data in frames) < WINDOW_BYTES + 2 * payload.PIECE_BYTES
            received[sender].extend(map(payload.load, ends[not sender].receive(frames)))
    for side in (0, 1):
        assert received[side] == [bytes([n]) * size for n, (sender, size) in enumerate(messages) if sender == side]


def test_a_pickled_array_does_not_change_with_its_original_and_loads_writable():
    array = np.asfortranarray(np.arange(1_000_000).reshape(1000, 1000))
    pickled, expected = payload.dump(array, ValuePickler), array.copy()
    array[:] = 0
    loaded = payload.load(pickled)
    assert (loaded == expected).all() and loaded.flags.writeable


def test_the_objects_that_values_share_are_found():
    shared, point, text = [1], Point([]), "text"
    found = shared_objects(
        [(shared, text, (1, 2)), {"a": Point(shared)}, point, lambda: point, text, Point, Point, (1, 2)]
    )
    assert sorted(map(id, found)) == sorted(map(id, (shared, point)))
    assert not shared_objects([[[1]], [[1]], Point([2]), np.ones(3), np.ones(3)])


def test_only_what_holds_nothing_that_others_can_change_is_flat():
    borg, held = Point(1), []
    attributes = borg.__dict__
    assert all(map(is_flat, [(1, "a"), [None], {"a": 1.5}, Point(1), np.float64(1), ([],), {"a": [1]}]))
    assert not any(map(is_flat, [(held,), {"a": held}, [[held]], [borg], {Point(1): 1}, Point([])]))
    assert not any(map(is_flat, [np.ones(2)[1:], Unloadable(), borg]))
    assert attributes
