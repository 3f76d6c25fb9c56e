"""What a cluster has to give, and how much of it is taken: nodes, partitions, reservations and licenses."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import NamedTuple

from slurmkit.model.job import Job
from slurmkit.model.shape import Shape
from slurmkit.notation.times import format_duration

MOST_THREADS = 8  # of a core, on any hardware
_OUT_OF_SERVICE = frozenset(
    "DOWN DRAIN DRAINED DRAINING FAIL FAILING FUTURE INVAL INVALID_REG UNKNOWN REBOOT REBOOT_REQUESTED REBOOT_ISSUED "
    "NOT_RESPONDING".split()
)
_POWER_SAVING = frozenset({"POWER", "POWERED_DOWN", "POWERING_UP", "POWERING_DOWN"})
_OPTION_OF_REASON = {"PartitionTimeLimit": "time", "PartitionNodeLimit": "nodes", "MaxMemPerLimit": "mem"}


class Node(NamedTuple):
    name: str
    hostname: str
    address: str
    states: frozenset[str]  # such as MIXED and DRAIN
    reason: str
    partitions: frozenset[str]
    features: frozenset[str]
    cpus: int  # those that jobs may have
    used_cpus: int
    cpus_per_core: int  # 1 where the site counts a core as one CPU, however many threads it has
    installed_mib: int
    mib: int  # what jobs may have
    used_mib: int
    gres: Mapping[str, int]
    owner: str  # the user whose job has it with --exclusive=user
    used_gres: Mapping[str, int] = {}  # only if the reader was asked for it
    system_cpus: int = 0  # kept from jobs

    @property
    def trouble(self) -> frozenset[str]:
        """The states that keep jobs off it. A node that sleeps does not respond, yet it takes jobs."""
        states = self.states - {"NOT_RESPONDING"} if self.states & _POWER_SAVING else self.states
        return states & _OUT_OF_SERVICE


def node_states(text: str) -> frozenset[str]:
    """Split a node's state into its flags. Older releases write some as a sign after the state."""
    signs = {"*": "NOT_RESPONDING", "~": "POWERED_DOWN"}
    return frozenset({*re.findall(r"[A-Z_]+", text), *(flag for sign, flag in signs.items() if sign in text)})


def most_gpus(nodes: Iterable[Node]) -> int | None:
    """The GPUs of the node that has most. None if there are no nodes, as when PrivateData hides them."""
    return max((node.gres.get("gpu", 0) for node in nodes), default=None)


def on_whole_cores(request: Shape, nodes: Iterable[Node], select_type_parameters: str) -> Shape:
    """The request with the size of those nodes' cores, where Slurm grants and charges all of a core's threads."""
    if request.limits_its_threads or not re.search(r"CR_(Core|Socket)(_Memory)?\b", select_type_parameters, re.I):
        return request
    return replace(request, cpus_per_core=min((node.cpus_per_core for node in nodes), default=1))


class Partition(NamedTuple):
    name: str
    is_default: bool
    max_time: timedelta | None
    default_time: timedelta | None = None
    default_mib_per_cpu: int | None = None
    default_mib_per_node: int | None = None
    state: str = "UP"
    min_nodes: int | None = None
    max_nodes: int | None = None
    max_mib_per_node: int | None = None
    max_mib_per_cpu: int | None = None
    max_cpus_per_node: int | None = None
    nodes: str = ""  # a hostlist
    tier: int = 1
    qos: str = ""
    is_hidden: bool = False
    is_root_only: bool = False
    needs_reservation: bool = False
    gives_whole_nodes: bool = False
    allowed: Mapping[str, frozenset[str]] = {}  # by Groups, Accounts and Qos, where not all are
    denied: Mapping[str, frozenset[str]] = {}
    shares_nodes: bool = False  # as with OverSubscribe=FORCE
    select_parameters: str = ""
    has_default_for_gpus: bool = False  # of memory
    billing_weights: Mapping[str, float] = {}

    def schedules_memory(self, clusters_parameters: str) -> bool:
        """Whether its jobs wait for each other's memory, by the cluster's SelectTypeParameters or its own."""
        return "memory" in (clusters_parameters + self.select_parameters).lower()


class Reservation(NamedTuple):
    name: str
    start: datetime
    end: datetime
    nodes: frozenset[str]
    flags: frozenset[str]
    users: frozenset[str]
    accounts: frozenset[str]
    has_whole_nodes: bool


class License(NamedTuple):
    total: int
    used: int
    reserved: int
    used_elsewhere: int  # outside Slurm, as the license server last said


class Obstacle(NamedTuple):
    """A partition's rule that keeps a job waiting until an admin changes something."""

    option: str  # of the job's: partition, time, nodes or mem
    allowed: str  # a value for that option that the partition takes, or the partition's state
    is_minimum: bool = False

    def __str__(self) -> str:
        """The rule, to follow the partition's name."""
        if self.option == "partition":
            return f"is {self.allowed}"
        if self.option == "time":
            return f"allows a time of at most {self.allowed}"
        return f"{'needs at least' if self.is_minimum else 'allows at most'} --{self.option}={self.allowed}"


def obstacle(request: Shape, time: timedelta | None, partition: Partition) -> Obstacle | None:
    """The first of the partition's rules that stops a job which needs its nodes for `time`."""
    if partition.state != "UP":
        return Obstacle("partition", partition.state)
    if time and partition.max_time and time > partition.max_time:
        return Obstacle("time", format_duration(partition.max_time))
    if partition.max_nodes and request.nodes > partition.max_nodes:
        return Obstacle("nodes", str(partition.max_nodes))
    if partition.min_nodes and request.most_nodes == request.nodes < partition.min_nodes:
        return Obstacle("nodes", str(partition.min_nodes), is_minimum=True)
    if partition.max_mib_per_node and request.mib_on_a_node > partition.max_mib_per_node:
        return Obstacle("mem", f"{partition.max_mib_per_node}M")
    return None


def has_no_other_choice(job: Job, partitions: Sequence[Partition]) -> bool:
    """Whether a reason that is of one choice holds for all of the job's. False if that cannot be told."""
    if len(job.qos_names) > 1:
        return False
    if job.reason == "InvalidAccount" and not job.account:  # the controller has no accounts to look the job up in
        return False
    if len(job.partitions) == 1:
        return True
    # A QOS or a reservation can lift a kind of limit, though evidently not the kind that the reason names.
    may_be_lifted = job.qos or job.reservation
    closed = set()
    for partition in partitions:
        found = obstacle(job.requested, job.least_time, partition._replace(state="UP"))  # one that is down comes back
        if found and (not may_be_lifted or found.option == _OPTION_OF_REASON.get(job.why.text)):
            closed.add(partition.name)
    return closed.issuperset(job.partitions)
