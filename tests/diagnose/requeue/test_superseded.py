import dataclasses

import pytest

from slurmkit.diagnose.requeue.superseded import JobCopy, compare
from tests.usage.machines import job


def now(state, restarts, batch_host=None, sluid=None):
    return dataclasses.replace(job(1, state=state), restarts=restarts, batch_host=batch_host, sluid=sluid)


@pytest.mark.parametrize(
    ("ours", "current", "answer"),
    [
        (JobCopy(1, None, "n1", 0), now("RUNNING", 0, "n1"), False),
        (JobCopy(1, None, "n1", 0), now("PENDING", 1), True),
        (JobCopy(1, None, "n1", 0), now("RUNNING", 1, "n1"), True),
        (JobCopy(1, None, "n1", 0), now("COMPLETED", 1, "n1"), True),
        (JobCopy(1, None, "n1", 1), now("RUNNING", 1, "n1"), False),
        (JobCopy(1, None, "n1", 5), now("RUNNING", 0, "n1"), False),
        (JobCopy(1, None, "n1", 5), now("RUNNING", 1, "n2"), True),
        (JobCopy(1, None, "n1", 5), now("RUNNING", 1, "n1"), None),
        (JobCopy(1, "sA"), now("RUNNING", 1, "n1", "sB"), True),
        (JobCopy(1, "sA"), now("RUNNING", 1, "n1", "sA"), False),
        (JobCopy(1), now("RUNNING", 1, "n1"), None),
        (JobCopy(1, None, "n1", 0), now("COMPLETING", 0, "n1"), None),
    ],
)
def test_true_only_on_positive_evidence(ours, current, answer):
    assert compare(ours, current)[0] is answer
