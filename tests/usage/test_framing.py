"""What a probe sends back from another node."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmkit.usage.live.measurements import decode, encode
from slurmkit.usage.live.probe import Unframer, frame
from tests.usage.machines import large_node


@given(st.text(), st.integers(1, 200), st.randoms())
def test_messages_survive_mixed_lines_and_banners(text, times, random):
    messages = {"n1": json.dumps(text * times), "n2": json.dumps(" | " * 400)}
    queues = [frame(node, message).splitlines() for node, message in messages.items()] + [[b"Welcome\x1b[2J"]]
    assert all(len(line) < 1024 for queue in queues for line in queue)
    unframer, found = Unframer(), []
    while any(queues):
        found.append(unframer.feed(random.choice([queue for queue in queues if queue]).pop(0)))
    assert dict(filter(None, found)) == messages and unframer.complaint() == r"Welcome\x1b[2J"


def test_usage_round_trips_and_another_releases_is_refused():
    text = encode(large_node()[0])
    assert encode(decode(text)) == text and decode(text).jobs[0].processes[0].name == "solver"
    for other in ("[0]", "[1]", "null", text[:-9]):
        with pytest.raises(ValueError, match=r"another release|damaged"):
            decode(other)
