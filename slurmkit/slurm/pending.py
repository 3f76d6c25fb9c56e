"""Whether a pending job will go on waiting until somebody changes something."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from slurmkit.model.step_request import count
from slurmkit.notation.sizes import MIB, parse_slurm_memory
from slurmkit.notation.times import format_duration, parse_duration
from slurmkit.slurm.scontrol import Partition

# Limits for a user, an account or a group are in neither list: the reason is the same when other jobs fill them.
_OF_THE_JOB = re.compile(
    r"DependencyNeverSatisfied|JobHoldMaxRequeue|launch.failed.requeued.held"
    r"|Reservation(Deleted|Invalid| \S+ (was deleted|is invalid))"
)
# A job may name several partitions, and from 24.11 several QOS. Its reason is then that of the last one tried.
_OF_ONE_CHOICE = re.compile(
    r"Partition(Time|Node)Limit|PartitionConfig|MaxMemPerLimit|BadConstraints|Invalid(Account|QOS)"
    r"|(Account|QOS)NotAllowed|.* use this partition .*|(QOS|Assoc)Max\w+Per(Job|Node)\w*|QOSMin\w+"
)
_OPTION_OF_REASON = {"PartitionTimeLimit": "time", "PartitionNodeLimit": "nodes", "MaxMemPerLimit": "mem"}
_FIELD_OF_OPTION = {"time": "TimeLimit", "time-min": "TimeMin", "nodes": "NumNodes", "mem": "MinMemoryNode"}


class Obstacle(NamedTuple):
    option: str
    reason: str


def obstacle(job: Mapping[str, str], partition: Partition) -> Obstacle | None:
    """What keeps a job waiting in a partition until an admin changes something."""
    time = parse_duration(job.get("time-min") or job.get("time", ""))
    nodes, mib = count(job, "nodes") or 0, (parse_slurm_memory(job.get("mem", "")) or 0) // MIB
    if partition.state != "UP":
        return Obstacle("partition", f"is {partition.state}")
    if time and partition.max_time and time > partition.max_time:
        return Obstacle("time", f"allows a time of at most {format_duration(partition.max_time)}")
    if partition.max_nodes and nodes > partition.max_nodes:
        return Obstacle("nodes", f"allows at most --nodes={partition.max_nodes}")
    if partition.min_nodes and job.get("nodes", "").isdigit() and nodes < partition.min_nodes:
        return Obstacle("nodes", f"needs at least --nodes={partition.min_nodes}")
    if partition.max_mib_per_node and mib > partition.max_mib_per_node:
        return Obstacle("mem", f"allows at most --mem={partition.max_mib_per_node}M")
    return None


def is_lasting(reason: str) -> bool:
    """Whether waiting will not cure it, in the partition and QOS that it is about."""
    return bool(_OF_THE_JOB.fullmatch(reason)) or may_be_of_one_choice(reason)


def may_be_of_one_choice(reason: str) -> bool:
    """Whether it is lasting, but the job may have somewhere else to start."""
    return bool(_OF_ONE_CHOICE.fullmatch(reason))


def has_no_other_choice(job: Mapping[str, str], reason: str, partitions: Sequence[Partition]) -> bool:
    """For such a reason. `job` has scontrol's fields. False if it cannot be told: `sbatch --test-only` never tells."""
    if "," in job.get("QOS", ""):
        return False
    if reason == "InvalidAccount" and "Account" not in job:  # the controller has no accounts to look the job up in
        return False
    names = job.get("Partition", "").split(",")
    if len(names) == 1:
        return True
    options = {option: job[field] for option, field in _FIELD_OF_OPTION.items() if field in job}
    options["nodes"] = options.get("nodes", "").removesuffix(f"-{count(options, 'nodes')}")  # one node is 1-1
    # A QOS or a reservation can lift a kind of limit, though evidently not the kind that the reason names.
    may_be_lifted = "QOS" in job or "Reservation" in job
    closed = set()
    for partition in partitions:
        found = obstacle(options, partition._replace(state="UP"))  # one that is down will come back
        if found and (not may_be_lifted or found.option == _OPTION_OF_REASON.get(reason)):
            closed.add(partition.name)
    return closed.issuperset(names)
