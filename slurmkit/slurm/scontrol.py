"""Asking scontrol: the back end that needs only Slurm's commands, and the questions that no other can answer."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from slurmkit.errors import SlurmCommandError
from slurmkit.host.cgroup_paths import without_component
from slurmkit.notation import whole_number
from slurmkit.notation.gres import count_gres_gpus
from slurmkit.notation.times import parse_duration
from slurmkit.slurm import squeue
from slurmkit.slurm.commands import OWN_CLUSTER, TIMEOUT_SECONDS, new_mark, run
from slurmkit.slurm.job_details import JobDetails
from slurmkit.slurm.records import Identity, Job, Node, Step
from slurmkit.slurm.scontrol_text import names_in, parse_job_details, parse_jobs, parse_nodes, parse_steps, word_fields

BRIEF_TIMEOUT_SECONDS = 10.0


class CommandBackEnd:
    """The questions that every back end answers. Each has a time limit, and raises only SlurmkitError."""

    def __init__(self, timeout: float = TIMEOUT_SECONDS, *, own_cluster: bool = False, local: bool = False) -> None:
        """`local` leaves out the other clusters of a federation, which saves a request each time."""
        self._local = ["--local"] if local else []
        self._timeout = timeout
        self._cluster = OWN_CLUSTER if own_cluster else {}

    def _show(self, mark: str, *what: str, options: Sequence[str] = ("--details",)) -> str:
        argv = ["scontrol", "--all", *self._local, *options, "show", *what]
        variables = {**self._cluster, "SLURM_TIME_FORMAT": f"%s{mark}", "SLURM_BITSTR_LEN": "0"}
        try:
            return run(argv, timeout=self._timeout, variables=variables)
        except SlurmCommandError as error:
            if "Invalid job id" in error.stderr or error.stderr.endswith(" not found"):
                return ""
            raise

    def _identify_once(self) -> Callable[[], Mapping[int, Identity]]:
        return functools.cache(lambda: squeue.identities(self._timeout, self._cluster))

    def jobs(self, job_id: str | None = None, *, layouts: bool = True) -> list[Job]:
        """Every job, or those that answer to `job_id`, by id. Without `layouts`, theirs may be empty."""
        mark = new_mark()
        # Not every release takes "12+1" here, but each answers "12" with all the components.
        asked = [job_id.partition("+")[0]] if job_id else []
        jobs = parse_jobs(self._show(mark, "job", *asked), mark, self._identify_once())
        return [job for job in jobs if not job_id or job.answers_to(job_id)]

    def job_details(self, job_id: str, *, layouts: bool = False) -> list[JobDetails]:
        """Of a job, an array or its task. `layouts` take a request for the nodes."""
        mark = new_mark()
        shown = self._show(mark, "job", job_id) if layouts else self._show(mark, "job", job_id, options=())
        found = parse_job_details(shown, mark, self._identify_once())
        return [details for details in found if details.job.answers_to(job_id)]

    def steps(self, job: Job) -> list[Step]:
        mark = new_mark()
        return parse_steps(self._show(mark, "step", str(job.job_id)), mark, job)

    def nodes(self) -> list[Node]:
        return parse_nodes(self._show(new_mark(), "node"))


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


def _ask_controller(slurm_conf: Path | None, *words: str) -> str:
    """`slurm_conf` names a controller that is not the usual one."""
    variables = {"SLURM_CONF": str(slurm_conf)} if slurm_conf else {}
    return run(["scontrol", *words], timeout=BRIEF_TIMEOUT_SECONDS, variables=variables)


def is_controller_up(slurm_conf: Path | None = None) -> bool:
    """Unlike other questions, this is not retried while the controller is down."""
    try:
        return " is UP" in _ask_controller(slurm_conf, "ping")
    except SlurmCommandError:
        return False


def _access(row: Mapping[str, str], prefix: str) -> dict[str, frozenset[str]]:
    lists = {kind: row.get(prefix + kind, "ALL") for kind in ("Groups", "Accounts", "Qos")}
    return {kind: names_in(names) for kind, names in lists.items() if names != "ALL"}


def parse_partitions(printed: str) -> list[Partition]:
    rows = map(word_fields, printed.splitlines())
    return [
        Partition(
            name=row["PartitionName"],
            is_default=row.get("Default") == "YES",
            max_time=parse_duration(row.get("MaxTime", "")),
            default_time=parse_duration(row.get("DefaultTime", "")),
            default_mib_per_cpu=whole_number(row.get("DefMemPerCPU", "")),
            default_mib_per_node=whole_number(row.get("DefMemPerNode", "")),
            state=row.get("State", "UP"),
            min_nodes=whole_number(row.get("MinNodes", "")),
            max_nodes=whole_number(row.get("MaxNodes", "")),
            max_mib_per_node=whole_number(row.get("MaxMemPerNode", "")),
            max_mib_per_cpu=whole_number(row.get("MaxMemPerCPU", "")),
            max_cpus_per_node=whole_number(row.get("MaxCPUsPerNode", "")),
            nodes=row.get("Nodes", ""),
            tier=whole_number(row.get("PriorityTier", "")) or 0,
            qos=row.get("QoS", ""),
            is_hidden=row.get("Hidden") == "YES",
            is_root_only=row.get("RootOnly") == "YES",
            needs_reservation=row.get("ReqResv") == "YES",
            gives_whole_nodes=row.get("OverSubscribe") == "EXCLUSIVE" or row.get("Exclusive") == "NODE",
            allowed=_access(row, "Allow"),
            denied=_access(row, "Deny"),
        )
        for row in rows
        if "PartitionName" in row
    ]


def partitions(slurm_conf: Path | None = None) -> list[Partition]:
    return parse_partitions(_ask_controller(slurm_conf, "--all", "--oneliner", "show", "partition"))


def own_partitions() -> list[Partition]:
    """Those of this machine's own cluster."""
    return parse_partitions(run(["scontrol", "--all", "--oneliner", "show", "partition"], variables=OWN_CLUSTER))


def own_job_fields(job_id: str) -> dict[str, str]:
    """The one-word fields that are set, by scontrol's names. Only for our user's jobs: a name can pass for a field."""
    printed = run(["scontrol", "--all", "--oneliner", "show", "job", job_id], variables=OWN_CLUSTER)
    # The id of an array or a heterogeneous job lists all its parts.
    rows = [word_fields(line) for line in printed.splitlines()] or [{}]
    return next((row for row in rows if row.get("JobId") == job_id), rows[0])


def shrink(job: Job, kept: Sequence[str]) -> None:
    """Give back all of a running job's other nodes."""
    # The id of an array's last task is also that of the whole array.
    name = str(job.job_id) if job.array_task_id is None else f"{job.array_job_id}_{job.array_task_id}"
    # Inside a job, scontrol would leave two scripts in the working directory.
    variables = {**OWN_CLUSTER, "SLURM_JOBID": None, "SLURM_JOB_ID": None}
    run(["scontrol", "update", f"JobId={name}", f"NodeList={','.join(kept)}"], variables=variables)


def _gpu_counts(printed_nodes: str) -> list[int]:
    return [count_gres_gpus(gres) for gres in set(re.findall(r"^ +Gres=(\S+)", printed_nodes, re.M))]


def most_gpus_on_a_node(slurm_conf: Path | None = None) -> int:
    return max(_gpu_counts(_ask_controller(slurm_conf, "--all", "show", "node")), default=0)


def most_gpus_on_an_own_node() -> int | None:
    """In this machine's own cluster. None if its nodes are hidden."""
    printed = run(["scontrol", "--all", "show", "node"], timeout=BRIEF_TIMEOUT_SECONDS, variables=OWN_CLUSTER)
    return max(_gpu_counts(printed), default=None)


def running_config(slurm_conf: Path | None = None) -> dict[str, str]:
    """The controller's settings by lower-case key, empty if unset."""
    return _parse_config(_ask_controller(slurm_conf, "show", "config"))


def own_config() -> dict[str, str]:
    """As `running_config`, of this machine's own cluster."""
    return _parse_config(run(["scontrol", "show", "config"], variables=OWN_CLUSTER))


def _parse_config(printed: str) -> dict[str, str]:
    pairs = re.findall(r"^(\w+) += (.*)$", printed, re.M)
    return {key.lower(): "" if value.strip() == "(null)" else value.strip() for key, value in pairs}


def list_pids(node: str) -> list[tuple[int, int, str]]:
    """(PID, job id, step) from the slurmstepds of a node on this machine. Does not contact the controller."""
    printed = run(["scontrol", "listpids", "*", node], timeout=BRIEF_TIMEOUT_SECONDS)
    return [
        (int(row[0]), int(row[1]), without_component(row[2]))
        for row in map(str.split, printed.splitlines())
        if len(row) >= 3 and whole_number(row[0]) and whole_number(row[1])
    ]
