import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmkit import SlurmkitError
from slurmkit.slurm.commands import OWN_CLUSTER, iter_rows, run, stream


def streamed(argv, timeout=30):
    return "".join(stream(argv, timeout=timeout))


def test_output_comes_back_whole_and_preferences_stay_out():
    os.environ["SQUEUE_USERS"] = "someone"
    assert run(["sh", "-c", r'printf "a\r\n\377$SQUEUE_USERS"; cat'], stdin=b"!") == "a\r\n\udcff!"


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["no-such-squeue"], "is not on PATH"),
        (["sleep", "5"], "did not answer in 1 s"),
        (["sh", "-c", "exec sleep 5 >&- 2>&-"], "did not answer in 1 s"),
        (["sh", "-c", "while echo more; do sleep 0.1; done"], "did not answer in 1 s"),
        (["sh", "-c", r"printf 'bad\033[2J' >&2; exit 1"], r"sh failed: bad\\x1b\[2J"),
    ],
)
@pytest.mark.parametrize("read", [run, streamed])
def test_errors_name_the_cause(read, argv, message):
    with pytest.raises(SlurmkitError, match=message):
        read(argv, timeout=1)


def test_a_stream_keeps_a_character_that_comes_in_two_pieces_and_outlasts_a_full_stderr():
    script = r"head -c 300000 /dev/zero >&2; printf 'a\r\n\303'; sleep 0.1; printf '\251\377'"
    assert streamed(["sh", "-c", script]) == "a\r\n\xe9\udcff"


def test_a_stream_that_is_left_early_ends_its_command():
    pieces = stream(["sh", "-c", "echo $$; exec sleep 900"], timeout=900)
    pid = int(next(pieces))
    pieces.close()
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


@given(st.lists(st.lists(st.text("ab@|\n "), min_size=2, max_size=2)), st.integers(1, 40))
def test_rows_are_the_same_wherever_the_output_is_cut(texts, size):
    rows = [[str(number), *fields] for number, fields in enumerate(texts)]
    printed = "".join("@mark".join(row) + "@mark\n" for row in rows)
    pieces = [printed[at : at + size] for at in range(0, len(printed), size)]
    assert list(iter_rows(pieces, "@mark", 3)) == rows


def test_a_variable_can_be_unset():
    os.environ["SLURM_CLUSTERS"] = "other"
    argv = ["sh", "-c", "printf ${SLURM_CLUSTERS-unset}"]
    assert (run(argv), run(argv, variables=OWN_CLUSTER)) == ("other", "unset")
