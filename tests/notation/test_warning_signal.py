import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmkit.notation.values import is_signal
from slurmkit.notation.warning_signal import parse_warning_signal


@given(
    st.sampled_from(["", "B:", "b:", "R:", "RB:", "BR:", "B"]),
    st.sampled_from(["USR1", "sigterm", "XCPU", "10"]),
    st.none() | st.integers(0, 65535),
)
def test_what_sbatch_takes_is_read_back(flags, signal, lead):
    text = flags + signal + ("" if lead is None else f"@{lead}")
    assert is_signal(text, ["USR1", "TERM", "XCPU"])
    assert parse_warning_signal(text) == (signal, 60 if lead is None else lead, "B" in flags.upper())


@pytest.mark.parametrize("text", ["", "B:", "@60", "USR1@-5", "USR1@1:00", "X:USR1", "$SIGNAL", f"USR1@{'9' * 5000}"])
def test_another_form_is_none(text):
    assert parse_warning_signal(text) is None


@given(st.text("RB:@019US\n٣", max_size=12))
def test_no_text_raises(text):
    found = parse_warning_signal(text)
    assert found is None or found.signal in text
