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
from collections.abc import Callable, Sequence
from datetime import datetime, timezone
from typing import TypeVar

from slurmkit.errors import SlurmCommandError
from slurmkit.notation.releases import Release
from slurmkit.slurm import assoc_mgr, capacity, sacct, scontrol, squeue
from slurmkit.slurm.commands import installed_release
from slurmkit.slurm.conf import SlurmConf, find_conf_dir
from slurmkit.slurm.job_details import JobDetails

T = TypeVar("T")
MOST_REQUESTS = 5


def _groups_of(user: str) -> set[str]:
    try:
        return {grp.getgrgid(group).gr_name for group in os.getgrouplist(user, pwd.getpwnam(user).pw_gid)}
    except KeyError:
        return set()


class Cluster:
    """A part that cannot be read is None or empty, and `gaps` says why."""

    def __init__(self) -> None:
        self.now = datetime.now(timezone.utc)
        self.gaps: dict[str, str] = {}
        self.controller = scontrol.CommandBackEnd(local=True)
        self._requests = 0
        self.groups_of = functools.cache(_groups_of)  # each look-up may go to a directory server

    def _read(self, part: str, reader: Callable[[], T], requests: int = 0) -> T | None:
        self._requests += requests
        try:
            return reader()
        except SlurmCommandError as error:
            if "permission denied" in error.stderr.lower():
                self.gaps[part] = f"This site's PrivateData hides the {part} from you."
            else:
                self.gaps[part] = f"The {part} could not be read ({error})."
            return None

    @property
    def has_a_spare_request(self) -> bool:
        return self._requests < MOST_REQUESTS

    def _read_if_spare(self, part: str, reader: Callable[[], T]) -> T | None:
        return self._read(part, reader, requests=1) if self.has_a_spare_request else None

    @functools.cached_property
    def conf(self) -> SlurmConf | None:
        """None unless all of it can be read here."""
        conf = SlurmConf(directory) if (directory := find_conf_dir()) else None
        return conf if conf and conf.is_whole else None

    def setting(self, key: str) -> str:
        """Of slurm.conf. Empty if it is not set there, or if the file cannot be read."""
        return self.conf.value(key) if self.conf else ""

    @functools.cached_property
    def release(self) -> Release | None:
        return self._read("release of Slurm", installed_release)

    def hides(self, part: str) -> bool | None:
        """Whether PrivateData names `part`, such as jobs. Slurm leaves those out silently. None if we cannot tell."""
        if os.geteuid() == 0:
            return False
        return part in self.conf.value("PrivateData").lower() if self.conf else None

    def say_if_hidden(self, part: str, what: str) -> list[str]:
        hidden = self.hides(part)
        if hidden is None:
            return [f"If this site sets PrivateData={part}, it hides {what} from you."]
        return [f"This site's PrivateData hides {what} from you."] if hidden else []

    def say_if_jobs_are_hidden(self) -> list[str]:
        return self.say_if_hidden("jobs", "other users' jobs")

    @property
    def keeps_accounts(self) -> bool:
        """False once sacct has said that the site has no accounting."""
        return sacct.DISABLED not in self.gaps.get("accounting records", "")

    def job(self, job_id: str) -> list[JobDetails]:
        """For a component of a heterogeneous job, the other components too."""
        requests = 2 if self.release and self.release.showing_a_job_loads_nodes else 1
        whole = job_id.partition("+")[0]
        parts = self._read("controller's record", lambda: self.controller.job_details(whole), requests) or []
        return parts if any(part.job.answers_to(job_id) for part in parts) else []

    def accounting(self, job_id: str) -> list[sacct.AccountingRecord]:
        """From slurmdbd, which is not the controller."""
        release = self.release
        return (release and self._read("accounting records", lambda: sacct.records_of(job_id, release))) or []

    def queue(self, states: str, *fields: str) -> list[squeue.QueuedJob]:
        return self._read("queue", lambda: squeue.queue(states, *fields), requests=2) or []

    def limits(self, user: str, qos_names: Sequence[str]) -> assoc_mgr.Limits:
        return self._read("limits", lambda: assoc_mgr.limits_of(user, qos_names), requests=1) or assoc_mgr.Limits(
            [], {}
        )

    def overrides_partition_qos(self, name: str) -> bool:
        return bool(self._read("flags of the QOS", lambda: assoc_mgr.overrides_partition_qos(name)))

    @functools.cached_property
    def partitions(self) -> dict[str, scontrol.Partition]:
        return {partition.name: partition for partition in self._read_if_spare("partitions", scontrol.partitions) or []}

    def partitions_of(self, job: JobDetails) -> list[scontrol.Partition]:
        return [self.partitions[name] for name in job.partitions if name in self.partitions]

    @functools.cached_property
    def nodes(self) -> dict[str, capacity.NodeCapacity]:
        return self._read("nodes", capacity.nodes, requests=2) or {}

    @functools.cached_property
    def reservations(self) -> list[capacity.Reservation]:
        return self._read_if_spare("reservations", capacity.reservations) or []

    @functools.cached_property
    def licenses(self) -> dict[str, capacity.License]:
        return self._read("licenses", capacity.licenses, requests=1) or {}
