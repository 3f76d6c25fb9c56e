import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmkit import SlurmkitError
from slurmkit.notation.sizes import format_bytes, parse_bytes


@pytest.mark.parametrize("text", ["2G", "2g", "2 GB", "2GiB", "2Gi", " 2048M\r\n", "2.0gb", "2147483648B"])
def test_units_are_powers_of_1024(text):
    assert parse_bytes(text, "size") == 2 << 30


def test_fractions():
    assert parse_bytes("1.5G", "size") == 1536 << 20


@pytest.mark.parametrize("value", ["2 bananas", "", "G", "-2G", "0G", "1,5G", "1e3M", "nanG", b"2G", True])
def test_errors_name_the_argument(value):
    with pytest.raises(SlurmkitError, match=r"^size=.*write it like"):
        parse_bytes(value, "size")


@pytest.mark.parametrize("value", [2048, 2.5, "2048"])
def test_a_bare_number_is_ambiguous(value):
    with pytest.raises(SlurmkitError, match="MiB to Slurm but bytes to Python"):
        parse_bytes(value, "size")


@given(st.integers(1, 1 << 59))
def test_reads_what_it_prints(size):
    assert parse_bytes(format_bytes(size), "size") == pytest.approx(size, rel=1e-3)
