import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmkit import SlurmkitError
from slurmkit.slurm.columns import iter_rows
from slurmkit.slurm.commands import Invocation, run, run_on_text


def streamed(argv, timeout=30):
    return "".join(Invocation(argv, timeout).stream())


def test_output_comes_back_whole_and_preferences_stay_out():
    os.environ["SQUEUE_USERS"] = "someone"
    assert run(["sh", "-c", r'printf "a\r\n\377$SQUEUE_USERS"']) == "a\r\n\udcff"
    assert run_on_text(["sh", "-c", "cat >&2"], b"!" * 300_000, {}) == "!" * 300_000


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
def test_errors_name_the_cause(argv, message):
    with pytest.raises(SlurmkitError, match=message):
        run(argv, timeout=1)


def test_a_stream_keeps_a_character_that_comes_in_two_pieces_and_outlasts_a_full_stderr():
    script = r"head -c 300000 /dev/zero >&2; printf 'a\r\n\303'; sleep 0.1; printf '\251\377'"
    assert streamed(["sh", "-c", script]) == "a\r\n\xe9\udcff"


def test_a_stream_that_is_left_early_ends_its_command():
    pieces = Invocation(["sh", "-c", "echo $$; exec sleep 900"], 900).stream()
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


def test_a_command_goes_to_another_cluster_only_if_it_is_sent_there():
    os.environ["SLURM_CLUSTERS"] = "other"
    argv = ["sh", "-c", "printf ${SLURM_CLUSTERS-unset}"]
    assert (run(argv), run(argv, variables={"SLURM_CLUSTERS": "third"})) == ("unset", "third")
