"""Asking one cluster's controller with scontrol."""

from __future__ import annotations

import functools
import re
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from slurmkit.errors import SlurmCommandError
from slurmkit.host.cgroup_paths import without_component
from slurmkit.model.job import Job, Step, UnknownJobError
from slurmkit.notation import whole_number
from slurmkit.slurm import scontrol_jobs, squeue
from slurmkit.slurm.columns import PLAIN_OUTPUT, new_mark
from slurmkit.slurm.commands import TIMEOUT_SECONDS, Variables, cluster_options, run

if TYPE_CHECKING:  # most programs ask only about jobs, so the rest is imported where it is read
    from slurmkit.model.limits import Limits
    from slurmkit.model.resources import License, Node, Partition, Reservation

BRIEF_TIMEOUT_SECONDS = 10.0


class RequeueTerms(NamedTuple):
    is_allowed: bool
    is_preempted: bool  # in this run, which may be in its grace time


def _name_of(job: Job) -> str:
    """Name this job alone. The id of an array's last task is also that of the whole array."""
    return str(job.job_id) if job.array_task_id is None else job.display_id


class Controller:
    """The questions that a controller answers. Each has a time limit, and raises only SlurmkitError.

    `cluster` is None for this machine's own. `slurm_conf` names a controller that is not the usual one.
    """

    def __init__(
        self, cluster: str | None = None, timeout: float = TIMEOUT_SECONDS, slurm_conf: Path | None = None
    ) -> None:
        self.cluster, self.timeout = cluster, timeout
        self._variables = {"SLURM_CONF": str(slurm_conf)} if slurm_conf else {}

    def _run(self, *words: str, variables: Variables = PLAIN_OUTPUT) -> str:
        argv = ["scontrol", *cluster_options(self.cluster), *words]
        return run(argv, timeout=self.timeout, variables={**self._variables, **variables})

    def _show_marked(self, mark: str, *words: str) -> str:
        try:
            return self._run("--all", *words, variables={**PLAIN_OUTPUT, "SLURM_TIME_FORMAT": f"%s{mark}"})
        except SlurmCommandError as error:
            if "Invalid job id" in error.stderr or error.stderr.endswith(" not found"):
                return ""
            raise

    def _identities(self) -> dict[int, Job]:
        found = squeue.jobs("user_id", "submit_time", "name", cluster=self.cluster, timeout=self.timeout)
        return {job.job_id: job for job in found}

    def jobs(self, job_id: str | None = None, *, layouts: bool = True, details: bool = False) -> list[Job]:
        """Return every job, or those that answer to `job_id`, in order of id.

        Without `layouts`, those may be empty. `details` are the fields of Job that are not public. Asking for them with
        no layouts spares the controller a request for its nodes, and leaves out the SLUID.
        """
        mark, options = new_mark(), ["--details"] if layouts or not details else []
        # Not every release takes "12+1" here, but each answers "12" with all the components.
        # Without --local, scontrol first asks whether there is a federation.
        words = ["--local", "show", "job", job_id.partition("+")[0]] if job_id else ["show", "job"]
        shown, identify = self._show_marked(mark, *options, *words), functools.cache(self._identities)
        jobs = scontrol_jobs.parse_jobs(shown, mark, identify, details=details, cluster=self.cluster)
        return [job for job in jobs if not job_id or job.answers_to(job_id)]

    def steps(self, job: Job, *, details: bool = False) -> list[Step]:
        """The steps that run or wait. `details` are their memory and GPUs."""
        mark = new_mark()
        shown = self._show_marked(mark, "--local", "--details", "show", "step", str(job.job_id))
        return scontrol_jobs.parse_steps(shown, mark, job, details=details)

    def nodes(self, *, used_gres: bool = False) -> list[Node]:
        from slurmkit.slurm.scontrol_resources import parse_nodes

        options = ["--details"] if used_gres else []
        # An admin's reason ends in its time, which is for people to read.
        return parse_nodes(self._run("--all", *options, "show", "node", variables={}))

    def partitions(self) -> list[Partition]:
        from slurmkit.slurm.scontrol_resources import parse_partitions

        return parse_partitions(self._run("--all", "--oneliner", "show", "partition"))

    def reservations(self) -> list[Reservation]:
        """The reservations, soonest first."""
        from slurmkit.slurm.scontrol_resources import parse_reservations

        return parse_reservations(self._run("--oneliner", "show", "reservation"))

    def licenses(self) -> dict[str, License]:
        from slurmkit.slurm.scontrol_resources import parse_licenses

        return parse_licenses(self._run("--oneliner", "show", "licenses"))

    def limits(self, user: str, qos_names: Sequence[str] | None) -> Limits:
        """Read that user's associations, every account's, and those QOS, or with None every QOS.

        Anyone may read them.
        """
        from slurmkit.slurm.scontrol_resources import parse_limits

        wanted = ["flags=assoc,qos" if qos_names or qos_names is None else "flags=assoc"]
        wanted += [f"qos={','.join(qos_names)}"] if qos_names else []
        return parse_limits(self._run("--oneliner", "show", "assoc_mgr", f"users={user}", *wanted))

    def config(self) -> dict[str, str]:
        """The settings that it runs with, by lower-case key."""
        from slurmkit.slurm.scontrol_resources import parse_config

        return parse_config(self._run("show", "config"))

    def siblings(self) -> list[str]:
        """The other clusters of its federation."""
        return re.findall(r"^Sibling: +([^:\s]+):", self._run("show", "federation"), re.M)

    def is_up(self) -> bool:
        """Whether it answers. Unlike other questions, this is not retried while the controller is down."""
        try:
            return " is UP" in self._run("ping")
        except SlurmCommandError:
            return False

    def shrink(self, job: Job, kept: Sequence[str]) -> None:
        """Give back all of a running job's other nodes."""
        # Inside a job, scontrol would leave two scripts in the working directory.
        outside = {"SLURM_JOBID": None, "SLURM_JOB_ID": None}
        self._run("update", f"JobId={_name_of(job)}", f"NodeList={','.join(kept)}", variables=outside)

    def requeue_terms(self, job: Job) -> RequeueTerms:
        """Read whether the job may be requeued, and whether it is being preempted."""
        mark = new_mark()
        shown = self._show_marked(mark, "--local", "show", "job", _name_of(job))
        if not (allowed := re.search(r"^   Requeue=(\d) Restarts=", shown, re.M)):
            raise UnknownJobError(job.display_id)
        start = job.start_time.timestamp() if job.start_time else 0
        preemptions = re.findall(rf" PreemptTime=(\d+){mark}", shown)
        return RequeueTerms(allowed[1] == "1", any(int(moment) >= start for moment in preemptions))

    def requeue(self, job: Job) -> None:
        """Put a job back in the queue, unless it is there. For a heterogeneous job, give its leader."""
        try:
            self._run("requeue", _name_of(job))
        except SlurmCommandError as error:
            # Inside the job, the requeue may end scontrol itself.
            if error.returncode != -signal.SIGTERM and "is pending execution" not in error.stderr:
                raise


def list_pids(node: str) -> list[tuple[int, int, str]]:
    """List (PID, job id, step) from the slurmstepds of a node on this machine. Does not contact the controller."""
    printed = run(["scontrol", "listpids", "*", node], timeout=BRIEF_TIMEOUT_SECONDS)
    return [
        (int(row[0]), int(row[1]), without_component(row[2]))
        for row in map(str.split, printed.splitlines())
        if len(row) >= 3 and whole_number(row[0]) and whole_number(row[1])
    ]
