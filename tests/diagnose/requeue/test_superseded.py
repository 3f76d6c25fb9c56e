import pytest

from slurmkit.diagnose.requeue.superseded import Copy, compare
from slurmkit.slurm.history import Status


@pytest.mark.parametrize(
    ("ours", "now", "answer"),
    [
        (Copy(1, None, "n1", 0), Status(1, "RUNNING", 0, "n1"), False),
        (Copy(1, None, "n1", 0), Status(1, "PENDING", 1), True),
        (Copy(1, None, "n1", 0), Status(1, "RUNNING", 1, "n1"), True),
        (Copy(1, None, "n1", 0), Status(1, "COMPLETED", 1, "n1"), True),
        (Copy(1, None, "n1", 1), Status(1, "RUNNING", 1, "n1"), False),
        (Copy(1, None, "n1", 5), Status(1, "RUNNING", 0, "n1"), False),
        (Copy(1, None, "n1", 5), Status(1, "RUNNING", 1, "n2"), True),
        (Copy(1, None, "n1", 5), Status(1, "RUNNING", 1, "n1"), None),
        (Copy(1, "sA"), Status(1, "RUNNING", 1, "n1", "sB"), True),
        (Copy(1, "sA"), Status(1, "RUNNING", 1, "n1", "sA"), False),
        (Copy(1), Status(1, "RUNNING", 1, "n1"), None),
        (Copy(1, None, "n1", 0), Status(1, "COMPLETING", 0, "n1"), None),
    ],
)
def test_true_only_on_positive_evidence(ours, now, answer):
    assert compare(ours, now)[0] is answer
