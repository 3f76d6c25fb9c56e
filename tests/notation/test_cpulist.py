import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmkit.notation.cpulist import format_cpu_list, parse_cpu_list


@given(st.sets(st.integers(0, 300)))
def test_cpu_lists_round_trip(cpus):
    assert parse_cpu_list(format_cpu_list(cpus)) == tuple(sorted(cpus))


@pytest.mark.parametrize("text", ["1,", "3-1", "1-2-3", "0-99999999", "0,2,...", "x"])
def test_a_damaged_cpu_list_is_empty(text):
    assert parse_cpu_list(text) == ()
