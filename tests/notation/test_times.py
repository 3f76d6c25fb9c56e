from datetime import datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmkit import SlurmkitError
from slurmkit.notation.times import parse_duration, parse_moment

NOW, DAY = datetime(1970, 1, 11), 86400


@pytest.mark.parametrize(
    ("text", "minutes"),
    [("5", 5), ("5:30", 5.5), ("1:05:00", 65), ("1-2", 1560), ("1-2:03", 1563), ("365-00:00:00", 525600)],
)
def test_each_of_slurms_forms(text, minutes):
    assert parse_duration(text) == timedelta(minutes=minutes)


@pytest.mark.parametrize(
    ("text", "hours"), [("00:120:00", 2), ("0-0:120", 2), ("1-", 24), ("120000-01:00:00", 2880001)]
)
def test_no_field_has_a_limit(text, hours):
    assert parse_duration(text) == timedelta(hours=hours)


@pytest.mark.parametrize(
    "text", ["", "-", "1-:5", ":5", "5:", "1:2:3:4", "5\n", "UNLIMITED", "9" * 12 + "-0", "9" * 5000]
)
def test_what_is_no_duration(text):
    assert parse_duration(text) is None


@given(st.text("019:-x ", max_size=12))
def test_any_text_is_a_duration_or_none(text):
    assert parse_duration(text) is None or not text.strip("0123456789:-")


@pytest.mark.parametrize(
    ("text", "end", "seconds"),
    [
        ("7d", False, 3 * DAY),
        ("2 hours ago", True, 10 * DAY - 7200),
        ("1970-01-02", False, DAY),
        ("1970-01-02", True, 2 * DAY - 0.001),
    ],
)
def test_moments(text, end, seconds):
    assert parse_moment(text, NOW, end=end) == seconds


def test_a_bad_moment_gets_examples():
    with pytest.raises(SlurmkitError, match="'last week' is not like 2026-03-01"):
        parse_moment("last week", NOW)
