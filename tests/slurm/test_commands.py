import os

import pytest

from slurmkit import SlurmkitError
from slurmkit.slurm.commands import OWN_CLUSTER, run


def test_output_comes_back_whole_and_preferences_stay_out():
    os.environ["SQUEUE_USERS"] = "someone"
    assert run(["sh", "-c", r'printf "a\r\n\377$SQUEUE_USERS"; cat'], stdin=b"!") == "a\r\n\udcff!"


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["no-such-squeue"], "is not on PATH"),
        (["sleep", "5"], "did not answer in 1 s"),
        (["sh", "-c", r"printf 'bad\033[2J' >&2; exit 1"], r"sh failed: bad\\x1b\[2J"),
    ],
)
def test_errors_name_the_cause(argv, message):
    with pytest.raises(SlurmkitError, match=message):
        run(argv, timeout=1)


def test_a_variable_can_be_unset():
    os.environ["SLURM_CLUSTERS"] = "other"
    argv = ["sh", "-c", "printf ${SLURM_CLUSTERS-unset}"]
    assert (run(argv), run(argv, variables=OWN_CLUSTER)) == ("other", "unset")
