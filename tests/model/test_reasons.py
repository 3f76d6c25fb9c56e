from datetime import timedelta

import pytest

from slurmkit.model.reasons import parse_reason
from slurmkit.model.resources import Partition, has_no_other_choice
from tests.diagnose.stand_ins import job_with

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
        ("BurstBufferOperation", True),
        ("burst_buffer/lua: slurm_bb_data_in: no such pool", True),
        ("BurstBufferResources", False),
        ("Reservation", False),
        ("PartitionDown", False),
        ("MaxCpuPerAccount", False),
        ("QOSMaxNodePerUserLimit", False),
        ("AssocMaxJobsLimit", False),
        ("JobHeldUser", False),
    ],
)
def test_reasons(reason, is_lasting):
    assert parse_reason(reason).is_lasting == is_lasting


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
    shown = {"QOS": "", "NumNodes": "1-1", **fields}
    job = job_with("PartitionTimeLimit", **shown).changed(
        partition=shown["Partition"], time_limit=timedelta(minutes=30)
    )
    assert has_no_other_choice(job, PARTITIONS) == is_stuck


def test_only_a_job_with_an_account_can_have_an_invalid_one():
    assert has_no_other_choice(job_with("InvalidAccount"), [])
    assert not has_no_other_choice(job_with("InvalidAccount").changed(account=None), [])
