import contextlib
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmkit import SlurmkitError, parse_cpus_per_node


def test_repeats_are_spelled_out():
    assert parse_cpus_per_node("72(x2),36") == [72, 72, 36]
    assert parse_cpus_per_node(" 16, 4\r\n") == [16, 4]


@given(st.lists(st.sampled_from([1, 4, 128]), min_size=1))
def test_reads_what_slurm_writes(counts):
    runs = [(count, len(list(group))) for count, group in itertools.groupby(counts)]
    assert parse_cpus_per_node(",".join(f"{c}(x{n})" if n > 1 else str(c) for c, n in runs)) == counts


@pytest.mark.parametrize("text", ["", "4,", "4(x)", "4(x0)", "4(x2", "4(2)", "-4", "٤", "1(x999999999)", "9" * 5000, 4])
def test_refuses(text):
    with pytest.raises(SlurmkitError) as error:
        parse_cpus_per_node(text)
    assert isinstance(error.value, ValueError) and len(str(error.value)) < 200


@given(st.text("01(x),- ", max_size=10))
def test_any_text_is_parsed_or_refused(text):
    with contextlib.suppress(SlurmkitError):
        assert len(parse_cpus_per_node(text)) > text.count(",")
