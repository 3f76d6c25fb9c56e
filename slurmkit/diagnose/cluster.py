"""What one question reads from Slurm. Each part is asked for at most once, and only when the answer needs it.

The controller gets at most five requests. The job takes one, the queue and the nodes take two each, and every other
part takes one. So no kind of verdict reads both the queue and the nodes. Where the job takes two, there may be no
request left for the partitions or the reservations, and the one that is asked for last goes unread.
"""

from __future__ import annotations

import functools
import grp
import os
import pwd
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from datetime import datetime, timezone
from typing import Any, NamedTuple, TypeVar

from slurmkit.errors import SlurmCommandError
from slurmkit.model.job import MAY_RUN_AGAIN, MOVED, Job, is_of_submission
from slurmkit.model.limits import Limits
from slurmkit.model.peaks import Sampling, sampling_of
from slurmkit.model.resources import License, Node, Partition, Reservation
from slurmkit.notation.job_ids import leading_id
from slurmkit.notation.releases import Release
from slurmkit.slurm import sacct, squeue
from slurmkit.slurm.batch_script import batch_script
from slurmkit.slurm.clusters import clusters_for, is_federated, on_several, require_known
from slurmkit.slurm.commands import TIMEOUT_SECONDS, installed_release
from slurmkit.slurm.conf import settings_of
from slurmkit.slurm.controller import connect, parts_on

T = TypeVar("T")
Shared = dict[Hashable, Any]  # what the questions of one command have read of the whole cluster
MOST_REQUESTS = 5
_OF_A_RUN = """name user cancelled_by reason nodes failed_node start_time elapsed time_limit granted exit_code
    steps_exit_code partition account qos directory output_path error_path""".split()
_NOT_YET = datetime.max.replace(tzinfo=timezone.utc)
_OF_A_STEP = "name state cancelled_by nodes exit_code granted largest_peak_bytes cpu_seconds gpu_percent".split()
_OF_OWN_JOB = """name user user_id state nodes end_time exit_code steps_exit_code is_batch directory output_path
    error_path""".split()
_SLOW_ANSWER_SECONDS = 0.3


def most_requeues(current: Job | None, recorded: Job | None) -> int:
    """How often the job can have been requeued, by the controller's record or else by accounting's."""
    if current:
        return current.restarts + (current.state == "COMPLETING")  # a requeue is counted once the run is cleaned up
    return sum(run.state in MAY_RUN_AGAIN for run in recorded.runs) if recorded else 0


def _groups_of(user: str) -> set[str]:
    try:
        return {grp.getgrgid(group).gr_name for group in os.getgrouplist(user, pwd.getpwnam(user).pw_gid)}
    except KeyError:
        return set()


class Cluster:
    """A part that cannot be read is None or empty, and `gaps` says why. `name` is None for this machine's cluster."""

    def __init__(self, name: str | None = None, shared: Shared | None = None) -> None:
        self.shared = {} if shared is None else shared
        self.name, self.keeps_accounts = name, True  # until sacct has said that the site has no accounting
        self.now = datetime.now(timezone.utc)
        self.gaps: dict[str, str] = {}
        self.controller = connect(name)
        self._requests = 0
        self._recorded: dict[str, list[Job]] = {}
        self._asking_accounting = threading.Lock()
        self.groups_of = functools.cache(_groups_of)  # each look-up may go to a directory server

    def _read(self, part: str, reader: Callable[[], T], requests: int = 0) -> T | None:
        self._requests += requests
        try:
            return reader()
        except SlurmCommandError as error:
            self.keeps_accounts &= not sacct.is_disabled(error)
            if "permission denied" in error.stderr.lower():
                self.gaps[part] = f"This site's PrivateData hides the {part} from you."
            else:
                self.gaps[part] = f"The {part} could not be read ({error})."
            return None

    def _read_once(self, part: str, reader: Callable[[], T], requests: int, *selection: Hashable) -> T | None:
        """Read a part that is the same for every job. It counts each time, so that no answer depends on another."""
        key = (self.name, part, *selection)
        found = self._read(part, lambda: self.shared[key] if key in self.shared else reader(), requests)
        if found is not None:
            self.shared[key] = found
        return found

    def has_spare_requests(self, count: int) -> bool:
        return self._requests + count <= MOST_REQUESTS

    def _read_if_spare(self, part: str, reader: Callable[[], T]) -> T | None:
        return self._read_once(part, reader, 1) if self.has_spare_requests(1) else None

    def _setting(self, key: str) -> str | None:
        return settings_of(self.name).get(key)

    def setting(self, key: str) -> str:
        """A value of slurm.conf. Empty if it is not set, or cannot be told."""
        return self._setting(key) or ""

    def selected(self, key: str) -> str:
        """A value of slurm.conf that Slurm has a default for. Empty if it cannot be told."""
        return self.setting(key) or (settings_of(self.name).in_force(key) if self.knows_settings else "") or ""

    @property
    def knows_settings(self) -> bool:
        return self._setting("SelectType") is not None

    @property
    def select_parameters(self) -> str:
        return self.setting("SelectTypeParameters") if self._is_linear else self.selected("SelectTypeParameters")

    @property
    def _is_linear(self) -> bool:
        return self.selected("SelectType").lower().endswith("linear")

    def schedules_memory(self, partition: Partition) -> bool:
        """Whether jobs there wait for each other's memory, as they do at most sites."""
        return not self.knows_settings or partition.schedules_memory(self.select_parameters)

    @functools.cached_property
    def release(self) -> Release | None:
        return self._read_once("release of Slurm", installed_release, 0)

    @functools.cached_property
    def sampling(self) -> Sampling | None:
        return sampling_of(self.setting, self.release) if self.release else None

    def hides(self, part: str) -> bool | None:
        """Whether PrivateData names `part`, such as jobs. Slurm leaves those out silently. None if we cannot tell."""
        if os.geteuid() == 0:
            return False
        private = self._setting("PrivateData")
        return None if private is None else part in private.lower()

    def say_if_hidden(self, part: str, what: str) -> list[str]:
        hidden = self.hides(part)
        if hidden is None:
            return [f"If this site sets PrivateData={part}, it hides {what} from you."]
        return [f"This site's PrivateData hides {what} from you."] if hidden else []

    def say_if_jobs_are_hidden(self) -> list[str]:
        return self.say_if_hidden("jobs", "other users' jobs")

    def job(self, job_id: str) -> list[Job]:
        """The controller's records of the job. For a component of a heterogeneous job, the other components too."""
        requests = 2 if self.release and self.release.showing_a_job_loads_nodes else 1
        whole = job_id.partition("+")[0]
        read = functools.partial(parts_on, self.controller, whole, layouts=False, details=True)
        # A slow answer is a sign of a large array, for which slurmdbd takes seconds too. So the two work side by side.
        early = threading.Timer(_SLOW_ANSWER_SECONDS, self._ask_accounting_early, [job_id])
        early.daemon = True
        early.start()
        try:
            parts = self._read("controller's record", read, requests) or []
        finally:
            early.cancel()
        return parts if any(part.answers_to(job_id) for part in parts) else []

    def _ask_accounting(self, job_id: str) -> list[Job]:
        with self._asking_accounting:
            if self.release and job_id not in self._recorded:
                accounting = sacct.Accounting(self.release, _OF_A_RUN, _OF_A_STEP, self.name, TIMEOUT_SECONDS)
                self._recorded[job_id] = accounting.jobs([job_id])
            return self._recorded.get(job_id, [])

    def _ask_accounting_early(self, job_id: str) -> None:
        with suppress(SlurmCommandError):  # it is asked again if the answer needs it
            self._ask_accounting(job_id)

    def accounting(self, job_id: str, parts: Sequence[Job] = ()) -> list[Job]:
        """Return slurmdbd's records of the job, the first to end first.

        `parts` are the controller's, which may be newer.
        """
        if not self.release:
            return []
        jobs = self._read("accounting records", lambda: self._ask_accounting(job_id)) or []
        if first := min(parts, key=lambda part: (part.restarts > 0, part.first_submit_time), default=None):
            jobs = [job for job in jobs if is_of_submission(job, first)]
        return sorted(jobs, key=lambda job: (job.end_time or _NOT_YET, job.start_time or _NOT_YET))

    def with_steps_exit_codes(self, parts: Sequence[Job]) -> list[Job]:
        """Add how the steps of a job or an array ended. scontrol shows that only along with their layouts."""
        read = functools.partial(squeue.parts_of, parts[0].leading_id, "steps_exit_code", cluster=self.name)
        codes = {job.job_id: job.steps_exit_code for job in self._read("steps' exit codes", read, 2) or ()}
        return [part.changed(steps_exit_code=codes.get(part.job_id, part.steps_exit_code)) for part in parts]

    def script(self, job: Job, *, is_in_queue: bool) -> str:
        """Empty if Slurm no longer has it, or it is another user's."""
        if os.geteuid() not in (0, job.user_id):
            return ""
        self._requests += is_in_queue
        may_be_stored = "job_script" in self.setting("AccountingStoreFlags").lower()
        return batch_script(job, may_be_in_queue=is_in_queue, may_be_stored=may_be_stored)

    def own_jobs(self, since: datetime) -> tuple[list[Job], list[Job]]:
        """This user's jobs in the queue, and those since then in accounting."""
        current = self._read("queue", lambda: squeue.jobs_of_user(*_OF_OWN_JOB, cluster=self.name)) or []
        if not self.release:
            return current, []
        accounting = sacct.Accounting(self.release, _OF_A_RUN, _OF_A_STEP, self.name, TIMEOUT_SECONDS)
        read = functools.partial(accounting.jobs_since, since, [str(os.getuid())], of_federation=False)
        return current, self._read("accounting records", read) or []

    def requeue_counts(self, job_ids: Sequence[int]) -> dict[int, int]:
        """How often Slurm's records say that each of these jobs was requeued, for those that they have."""
        counts: dict[int, int] = {}
        if self.release:
            accounting = sacct.Accounting(self.release, (), (), self.name, TIMEOUT_SECONDS)
            for first in range(0, len(job_ids), sacct.IDS_IN_A_QUERY):
                read = functools.partial(accounting.jobs, [*map(str, job_ids[first : first + sacct.IDS_IN_A_QUERY])])
                counts |= {job.job_id: most_requeues(None, job) for job in self._read("accounting records", read) or ()}
        return counts | {job.job_id: most_requeues(job, None) for job in self.queue(["all"], "state", "restarts")}

    def queue(self, states: Sequence[str], *fields: str) -> list[Job]:
        """The jobs in those states, less those that another cluster of the federation has taken."""
        jobs = self._read_once(
            "queue", lambda: squeue.jobs(*fields, states=states, cluster=self.name), 2, *fields, *states
        )
        return [job for job in jobs or () if job.state != MOVED]

    def limits(self, user: str, qos_names: Sequence[str]) -> Limits:
        return self._read("limits", lambda: self.controller.limits(user, qos_names), requests=1) or Limits([], {})

    def overrides_partition_qos(self, name: str) -> bool:
        return "OverPartQOS" in (self._read("flags of the QOS", lambda: sacct.qos_flags(name)) or ())

    @functools.cached_property
    def partitions(self) -> dict[str, Partition]:
        found = self._read_if_spare("partitions", self.controller.partitions) or []
        if found and self._is_linear:
            found = [one._replace(gives_whole_nodes=not one.shares_nodes) for one in found]
        return {one.name: one for one in found}

    def partitions_of(self, job: Job) -> list[Partition]:
        return [self.partitions[name] for name in job.partitions if name in self.partitions]

    @functools.cached_property
    def nodes(self) -> dict[str, Node]:
        nodes = self._read_once("nodes", lambda: self.controller.nodes(used_gres=True), 2)
        return {node.name: node for node in nodes or []}

    def nodes_if_spare(self) -> dict[str, Node]:
        return self.nodes if "nodes" in vars(self) or self.has_spare_requests(2) else {}

    @functools.cached_property
    def reservations(self) -> list[Reservation]:
        return self._read_if_spare("reservations", self.controller.reservations) or []

    @functools.cached_property
    def licenses(self) -> dict[str, License]:
        return self._read("licenses", self.controller.licenses, requests=1) or {}


class Found(NamedTuple):
    cluster: Cluster
    parts: list[Job]  # the controller's records
    recorded: list[Job]  # accounting's, which are read only if the controller has none


def _find_on(cluster: Cluster, job_id: str) -> Found:
    parts = cluster.job(job_id)
    recorded = [] if parts else cluster.accounting(job_id)
    first = next(iter(parts or recorded), None)
    if first and first.cluster != cluster.name:
        cluster, gaps = Cluster(first.cluster, cluster.shared), cluster.gaps
        cluster.gaps = gaps
    return Found(cluster, parts, recorded)


def find_job(job_id: str, option: str | None, shared: Shared | None = None) -> Found:
    """Find the job on the clusters that --clusters or SLURM_CLUSTERS names. Raises if several have that id."""
    names = clusters_for([job_id], option)
    searched = [_find_on(Cluster(name, shared), job_id) for name in names]
    having = {found.cluster.name: found for found in searched if found.parts or found.recorded}
    if len(having) > 1 and not is_federated(leading_id(job_id)):  # each of a federation has a copy of one that waits
        raise on_several(job_id, list(having))
    if any(found.cluster.gaps for found in searched):
        require_known(names)
    # Of a job that is nowhere, the cluster that could not be read has most to say.
    return next(iter(having.values()), max(searched, key=lambda found: len(found.cluster.gaps)))
