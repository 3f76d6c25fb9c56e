import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmkit.diagnose.logs import search

BYTES = st.lists(st.sampled_from([b"\n", b"\0", b"1", b"2", b"\xff"])).map(b"".join)


@pytest.mark.parametrize("native", ["0", "1"])
@given(block=BYTES, needle=BYTES)
def test_both_paths_agree_with_bytes(monkeypatch, native, block, needle):
    monkeypatch.setenv("SLURMKIT_NATIVE", native)
    assert search.find_first(block, needle[:3]) == block.find(needle[:3])
    assert search.count_lines(block) == block.count(b"\n")
    assert search.count_lines(block * 99) == 99 * block.count(b"\n")
