from datetime import timedelta

import pytest

from slurmkit.slurm import pending
from slurmkit.slurm.scontrol import Partition

PARTITIONS = [
    Partition("short", False, timedelta(minutes=5)),
    Partition("brief", False, timedelta(minutes=10), state="DOWN"),
    Partition("long", False, timedelta(hours=1), state="DOWN"),
    Partition("wide", False, None, min_nodes=2),
]


@pytest.mark.parametrize(
    ("reason", "is_lasting"),
    [
        ("MaxMemPerLimit", True),
        ("QOSMaxCpuPerJobLimit", True),
        ("Job's account not permitted to use this partition (a allows b not c)", True),
        ("Job's QOS not known, so it can't use this partition (a allows b)", True),
        ("Reservation course was deleted", True),
        ("Reservation", False),
        ("PartitionDown", False),
        ("MaxCpuPerAccount", False),
        ("QOSMaxNodePerUserLimit", False),
        ("AssocMaxJobsLimit", False),
        ("JobHeldUser", False),
    ],
)
def test_reasons(reason, is_lasting):
    assert pending.is_lasting(reason) == is_lasting


@pytest.mark.parametrize(
    ("fields", "is_stuck"),
    [
        ({"Partition": "short"}, True),
        ({"Partition": "short", "QOS": "a,b"}, False),
        ({"Partition": "short,long"}, False),
        ({"Partition": "short,unknown"}, False),
        ({"Partition": "short,brief", "QOS": "normal"}, True),
        ({"Partition": "short,brief", "TimeMin": "00:08:00"}, False),
        ({"Partition": "short,wide"}, True),
        ({"Partition": "short,wide", "NumNodes": "1-2"}, False),
        ({"Partition": "short,wide", "QOS": "normal"}, False),
    ],
)
def test_a_job_is_stuck_only_if_every_partition_is_closed_to_it(fields, is_stuck):
    job = {"TimeLimit": "00:30:00", "NumNodes": "1-1", **fields}
    assert pending.has_no_other_choice(job, "PartitionTimeLimit", PARTITIONS) == is_stuck


def test_only_a_job_with_an_account_can_have_an_invalid_one():
    assert pending.has_no_other_choice({"Partition": "long", "Account": "a"}, "InvalidAccount", [])
    assert not pending.has_no_other_choice({"Partition": "long"}, "InvalidAccount", [])
