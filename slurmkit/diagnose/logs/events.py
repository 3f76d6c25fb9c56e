"""What a line says, in the wordings of Slurm 16.05 to 26.05."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, field

from slurmkit.diagnose.logs.lines import Record
from slurmkit.errors import BadValueError
from slurmkit.notation.hostlist import expand_hostlist

# JobId=12, JobId=10_3(12), JobId=10+2(12), "job 12", StepId=12.0, "task 12.0", and slurmstepd's [12] and [12.batch].
_JOB = re.compile(
    r"(?:\b(?:Job|Step)_?I[dD][=: ] ?|\b(?:[Jj]ob(?:_id)?|JOB|STEP|launch task) |^(?:\w+: )?\[(?=\d+[].]))"
    r"(?P<first>\d{1,10})(?P<part>[_+](?:\d{1,10}|\*))?(?: ?\((?P<raw>\d{1,10})\))?(?!\d)",
    re.A,
)
_SLUID = re.compile(r"SLUID=(\w+)")
_CANCELLED_ON = r"ON (?P<nodes>\S+) CANCELLED AT (?P<at>\S+)(?: DUE TO (?P<reason>[A-Z ]*[A-Z]))?"

# The first that matches wins. Each is searched for in the message.
_OF_CONTROLLER = {
    "submit": r"_slurm_rpc_submit_batch_(?:het_|pack_)?job:? Job|_slurm_rpc_allocate_resources.*NodeList=\(null\)",
    "start": r"(?:Allocate Job.*NodeList=|Started Job.* on |_slurm_rpc_allocate_resources.*NodeList=)(?P<nodes>\S+)",
    "configured": r"Configuration for .* complete",
    "missing": r"missing from (?:batch node (?P<nodes>\S+)|node 0)(?P<requeues>.*Requeu)?",
    "node_failure": r"[Rr]equeue (?:.* due to failure of node (?P<nodes>\S+)|.* due to node failure)",
    "preempted": r"preempted .* has been requeued(?: to reclaim resources for JobId=(?P<by>[\d_+]+))?",
    "system_requeue": r"requeue .* per user/system request",
    "requeuing": r"^(?:\w+: )*Requeue?ing Job",
    "prolog_failed": r"Prolog launch failure|prolog_slurmctld .*(?:exit status|timing out|killed by)"
    r"|Prolog\w* exit status",
    "launch_failed": r"[Ss]lurmd error running .*=(?P<nodes>[^\s=]+): (?P<why>.*)|Can not create job credential"
    r"|Killing non-startable",
    "requeue_exit": r"exit code \d+ state JOB_(?:REQUEUE|SPECIAL_EXIT)",
    "exited": r"job_complete: .*WEXITSTATUS (?P<status>\d{1,9})",
    "signalled": r"job_complete: .*WTERMSIG(?: (?P<signal>\d{1,3}))?",
    "oom_failure": r"job_complete: .*OOM failure",
    "cancelled": r"job_complete: .*cancelled by interactive user",
    "kill_request": r"(?<!violation, )REQUEST_KILL_JOB(?:.* uid (?P<uid>\d{1,10}))?",
    "killed_with_node": r"Killing (?!.*StepId=).* on (?:failed|DOWN) node (?P<nodes>\S+)",
    "killed_with_partition": r"Killing .* on defunct partition",
    "killed_by_preemption": r"preempted .* (?:has been|had to be) killed(?: .* for JobId=(?P<by>[\d_+]+))?",
    "killed_for_dependency": r"dependency can't be satisfied, cancelling",
    "timed_out": r"Time limit exhausted|inactivity time limit reached| timed out, (?P<why>.*at or exceeds.*)",
    "missed_deadline": r"exceeded deadline .* and cancelled",
    "never_runnable": r"never runnable(?: in partition (?P<partition>\S+))?",
    "non_runnable": r"non-runnable: ?(?P<why>.*)",
    "wrong_node": r"Batch completion .* sent from wrong node",
    "slow_cleanup": r"completion process took|Resending TERMINATE_JOB",
    "routine": r"job_complete: .*(?:done|cancelled by node failure|invalid Job)|Recovered Job|update_job|release hold"
    r"|could not find Job|_slurm_rpc_requeue|no more nodes to resume|start time for node power up"
    r"|boot complete for all|Killing .*StepId=.* failed node",
}
_OF_NODE = {
    "launch": r"Launching batch",
    "prolog_ran": r"prolog (?:with lock )?for (?:job |JobId=)\d.* ran for (?P<seconds>\d{1,9}) seconds",
    "prolog_failed": r"prolog (?:start )?failed status|REQUEST_LAUNCH_PROLOG notification failed|prolog has failed",
    "launch_failed": r"batch script setup failed(?: .* on (?P<nodes>\S+): (?P<why>.*))?|Could not launch "
    r"|Could not confirm batch",
    "refused": r"already (?:killed|running), do not launch (?:batch|second)|killed while launch was in progress",
    "stopped": rf"\*\*\* JOB \d+ {_CANCELLED_ON}",
    "step_stopped": rf"\*\*\* STEP (?P<step>\S+) {_CANCELLED_ON}",
    "unkillable": r"\*\*\* (?:STEP (?P<step>\S+)|.*) STEPD TERMINATED ON (?P<nodes>\S+) .*NOT ENDING WITH SIGNALS",
    "oom_kill": r"Detected \d+ oom.kill event\S* in (?:StepId=|step )(?P<step>[\d_+]+\.\w+)",
    "over_memory": r"(?:Step(?:Id=| )(?P<step>[\d_+]+\.\w+)\S*|Job \d+) exceeded (?:virtual )?memory limit "
    r"\((?P<used>\d{1,18}) ?> ?(?P<limit>\d{1,18})\)",
    "cannot_open": r"^(?:\w+: )?\[\d+(?:\.batch)?\] .*Could not open std(?P<stream>in|out|err) file (?P<why>.*)",
    "ended": r"^(?:\w+: )?\[\d+(?:\.batch|\.4294967294)?\] .*(?:done with (?:job|step)|REQUEST_COMPLETE_BATCH_SCRIPT)"
    r"(?:.*?(?:status[: ]|step_rc: |\(rc\[)(?P<wait_status>0x[0-9a-f]{1,8}|0|[1-9]\d{0,9})\b)?",
    "extern_ended": r"^(?:\w+: )?\[\d+\.extern\] .*done with",
    "routine": r"reissued job credential|task/affinity|task_p_|^\[\d+\.\D\w*\] .*done with|Exceeded job memory limit"
    r"|IO setup failed|get_exit_code task",
    "step": r"launch task (?:StepId=)?\d|^\[\d+\.\d+\] .*done with",
}
# These name no job. The controller's name a node, and slurmd's names nothing.
_ABOUT_NODES = {
    "node_prolog_failed": r"Prolog (?:or job env setup failure|failed) on node (?P<nodes>[^\s,]+)",
    "node_not_booted": r"node (?P<nodes>\S+) not resumed by ResumeTimeout",
    "node_silent": r"Nodes? (?P<nodes>\S+) not responding, setting DOWN",
    "node_rebooted": r"Node (?P<nodes>\S+) unexpectedly rebooted",
    "node_reason": r"node (?P<nodes>\S+) reason set to: (?P<why>.*)",
    "node_epilog_failed": r"Epilog failure on host (?P<nodes>[^\s,]+), setting DOWN",
    "node_down": r"node (?P<nodes>\S+) state set to DOWN",
    "no_login_environment": r"Unable to get user's local environment",
}
KINDS_WITHOUT_A_JOB = frozenset(_ABOUT_NODES)
NODE_NEEDLES = (
    b"failure on",
    b"Prolog failed on",
    b"not resumed by",
    b"setting DOWN",
    b"rebooted",
    b"reason set to",
    b"set to DOWN",
)
LOGIN_NEEDLE = b"Unable to get user's local environment"
REQUEUE_NEEDLE = b"equeu"
# The controller's lines that end a run.
END_KINDS = (
    *("exited", "signalled", "oom_failure", "timed_out", "missed_deadline", "kill_request"),
    *("killed_with_node", "killed_with_partition", "killed_by_preemption", "killed_for_dependency"),
)
REQUEUE_KINDS = ("node_failure", "preempted", "system_requeue", "requeuing")


@functools.cache  # compiled on first use, since most users can read no log
def _patterns(names_a_job: bool) -> list[tuple[str, bool, re.Pattern[str]]]:
    """Return the patterns of lines, each with its kind and whether a node writes it."""
    if not names_a_job:
        return [
            (kind, not kind.startswith("node_"), re.compile(one, re.A | re.I)) for kind, one in _ABOUT_NODES.items()
        ]
    tables = ((False, _OF_CONTROLLER), (True, _OF_NODE))
    return [(kind, on_node, re.compile(one, re.A)) for on_node, table in tables for kind, one in table.items()]


@functools.lru_cache(maxsize=4096)
def _expanded(hostlist: str) -> list[str]:
    try:
        return expand_hostlist(hostlist)
    except BadValueError:
        return []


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
    def nodes(self) -> list[str]:
        return _expanded(self.details.get("nodes", ""))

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
    # A node's reason is an admin's text, which may well name a job.
    if " reason set to: " in record.message:
        job = None
    for kind, on_node, pattern in _patterns(bool(job)):
        if found := pattern.search(record.message):
            details = {name: value for name, value in found.groupdict().items() if value}
            return Event(record, kind, on_node, job, details)
    return Event(record, job=job)
