"""What a line says, in the wordings of Slurm 16.05 to 26.05."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from slurmkit.diagnose.logs.records import Record

# JobId=12, JobId=10_3(12), JobId=10+2(12), "job 12", StepId=12.0, and slurmstepd's [12] and [12.batch].
_JOB = re.compile(
    r"(?:\b(?:Job|Step)_?I[dD][=: ] ?|\b(?:[Jj]ob(?:_id)?|JOB|STEP) |^(?:\w+: )?\[(?=\d+[].]))"
    r"(?P<first>\d{1,10})(?P<part>[_+](?:\d{1,10}|\*))?(?: ?\((?P<raw>\d{1,10})\))?(?!\d)",
    re.A,
)
_SLUID = re.compile(r"SLUID=(\w+)")

# The first that matches wins. Each is searched for in the message.
_OF_CONTROLLER = {
    "submit": r"_slurm_rpc_submit_batch_(?:het_|pack_)?job:? Job",
    "start": r"(?:Allocate Job.*NodeList=|Started Job.* on |_slurm_rpc_allocate_resources.*NodeList=)(?P<nodes>\S+)",
    "configured": r"Configuration for .* is complete",
    "missing": r"missing from (?:batch node (?P<nodes>\S+)|node 0)(?P<requeues>.*Requeu)?",
    "node_failure": r"[Rr]equeue (?:.* due to failure of node (?P<nodes>\S+)|.* due to node failure)",
    "preempted": r"preempted .* has been requeued(?: to reclaim resources for JobId=(?P<by>[\d_+]+))?",
    "system_requeue": r"requeue .* per user/system request",
    "requeuing": r"^(?:\w+: )*Requeue?ing Job",
    "prolog_failed": r"Prolog launch failure|prolog_slurmctld .*(?:exit status|timing out|killed by)"
    r"|Prolog\w* exit status",
    "launch_failed": r"[Ss]lurmd error running .*=(?P<nodes>[^\s=]+): |Can not create job credential"
    r"|Killing non-startable",
    "requeue_exit": r"exit code \d+ state JOB_(?:REQUEUE|SPECIAL_EXIT)",
    "exited": r"job_complete: .*WEXITSTATUS (?P<status>\d{1,9})",
    "signalled": r"job_complete: .*WTERMSIG",
    "cancelled": r"job_complete: .*cancelled by interactive user",
    "killed": r"Killing .* on failed node|Time limit exhausted|REQUEST_KILL_JOB",
    "wrong_node": r"Batch completion .* sent from wrong node",
    "slow_cleanup": r"completion process took|Resending TERMINATE_JOB",
    "routine": r"job_complete: .*(?:done|cancelled by node failure|invalid Job)|Recovered Job|update_job|release hold"
    r"|could not find Job|_slurm_rpc_requeue",
}
_OF_NODE = {
    "launch": r"Launching batch",
    "prolog_ran": r"prolog (?:with lock )?for job \d+ ran for (?P<seconds>\d{1,9}) seconds",
    "prolog_failed": r"prolog (?:start )?failed status|REQUEST_LAUNCH_PROLOG notification failed|prolog has failed",
    "launch_failed": r"batch script setup failed(?: .* on (?P<nodes>\S+):)?|Could not launch |Could not confirm batch",
    "refused": r"already (?:killed|running), do not launch (?:batch|second)|killed while launch was in progress",
    "stopped": r"\*\*\* JOB \d+ ON (?P<nodes>\S+) CANCELLED AT (?P<at>\S+)(?: DUE TO (?P<reason>[A-Z ]*[A-Z]))?",
    "ended": r"^(?:\w+: )?\[\d+(?:\.batch|\.4294967294)?\] .*(?:done with (?:job|step)|REQUEST_COMPLETE_BATCH_SCRIPT)",
    "routine": r"reissued job credential|task/affinity|task_p_|^\[\d+\.\D\w*\] .*done with",
    "step": r"launch task (?:StepId=)?\d|\*\*\* STEP \S+ ON \S+ CANCELLED|^\[\d+\.\d+\] .*done with",
}
# These name a node and no job.
_ABOUT_NODES = {
    "node_prolog_failed": r"Prolog (?:or job env setup failure|failed) on node (?P<nodes>[^\s,]+)",
    "node_not_booted": r"node (?P<nodes>\S+) not resumed by ResumeTimeout",
    "node_down": r"Nodes? (?P<nodes>\S+) (?:not responding, setting DOWN|unexpectedly rebooted|state set to DOWN)",
}
NODE_NEEDLES = (
    b"setup failure on",
    b"Prolog failed on",
    b"not resumed by",
    b"setting DOWN",
    b"rebooted",
    b"set to DOWN",
)
REQUEUE_NEEDLE = b"equeu"
REQUEUE_KINDS = ("node_failure", "preempted", "system_requeue", "requeuing")

_PATTERNS = [
    (kind, on_node, re.compile(pattern, re.A))
    for on_node, table in ((False, _OF_CONTROLLER), (True, _OF_NODE))
    for kind, pattern in table.items()
]
_NODE_PATTERNS = [(kind, False, re.compile(pattern, re.A | re.I)) for kind, pattern in _ABOUT_NODES.items()]


@dataclass(frozen=True)
class JobName:
    raw: int | None
    """The id that slurmd uses. None for the pending rest of an array, and where a line leaves it out."""
    first: int
    shown: str
    """12, 10_3 or 10+2."""


@dataclass(eq=False)
class Event:
    record: Record
    kind: str = "unknown"
    on_node: bool = False
    job: JobName | None = None
    details: dict[str, str] = field(default_factory=dict)
    time: float | None = None
    """On the controller's clock, once that has been worked out."""

    @property
    def sluid(self) -> str | None:
        return found[1] if (found := _SLUID.search(self.record.message)) else None

    @property
    def requeues(self) -> bool:
        return self.kind in REQUEUE_KINDS or "requeues" in self.details


def _job_name(found: re.Match[str]) -> JobName:
    raw = found["raw"] or (None if found["part"] else found["first"])
    return JobName(int(raw) if raw else None, int(found["first"]), found["first"] + (found["part"] or ""))


def jobs_in(message: str) -> list[JobName]:
    return [_job_name(found) for found in _JOB.finditer(message)]


def classify(record: Record) -> Event:
    """The event's job is the first that the line names: a preempted job, not the one that took its place."""
    job = next(iter(jobs_in(record.message)), None)
    for kind, on_node, pattern in _PATTERNS if job else _NODE_PATTERNS:
        if found := pattern.search(record.message):
            details = {name: value for name, value in found.groupdict().items() if value}
            return Event(record, kind, on_node, job, details)
    return Event(record, job=job)
