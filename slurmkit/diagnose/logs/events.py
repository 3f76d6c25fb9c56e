"""What a line says, in the wordings of Slurm 16.05 to 26.05."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, field

from slurmkit.diagnose.logs.lines import Record
from slurmkit.errors import BadValueError
from slurmkit.notation.hostlist import find_in_hostlist, first_in_hostlist

# JobId=12, JobId=10_3(12), JobId=10+2(12), "job 12", StepId=12.0, "task 12.0", and slurmstepd's [12] and [12.batch].
_JOB = re.compile(
    r"(?:\b(?:Job|Step)_?I[dD][=: ] ?|\b(?:[Jj]ob(?:_id)?|JOB|STEP|launch task) |^(?:\w+: )?\[(?=\d+[].]))"
    r"(?P<first>\d{1,10})(?P<part>[_+](?:\d{1,10}|\*))?(?: ?\((?P<raw>\d{1,10})\))?(?!\d)",
    re.A,
)
_SLUID = re.compile(r"SLUID=(\w+)")
_CANCELLED_ON = r"ON (?P<nodes>\S+) CANCELLED AT (?P<at>\S+)(?: DUE TO (?P<reason>[A-Z ]*[A-Z]))?"

_ID = r"(?:job )?(?:Job_?I[dD][=: ] ?|[Jj]ob(?:_id)? )[\d_+*]+(?: ?\(\d+\))?(?: SLUID=\w+)?(?: State=\w+ NodeCnt=\d+)?"
_NODES = r"(?P<nodes>[^\s:=]+)"
_COMPLETE = rf"_?job_complete: {_ID}"
_OF_BATCH_STEP = r"\[\d+(?:\.batch|\.4294967294)?\] (?:\w+: +)*"
# The names of functions and levels that stand before a message, and slurmstepd's step.
_LEAD = r"(?:(?:[\w/.-]+:|\[[\d+]+(?:\.\w+)?\]) +){0,8}?"
_OF_A_STEP = re.compile(rf"{_LEAD}(?:\[\d|slurmstepd)", re.A)
# Where the daemons repeat what a user typed.
_USERS_TEXT = re.compile(
    r"(?:(?<=setting )\w+ to .*(?= for Job)|[Ii]nvalid (?:partition|account|qos|feature|node|GRES|license).*"
    r"|(?<=Could not open std).*|(?<=execve\(\)).*|(?<=couldn't chdir).*)"
)

# The first that matches wins. Each must match from the message's start, as users' text may stand further on.
_OF_CONTROLLER = {
    "submit": rf"_slurm_rpc_submit_batch_(?:het_|pack_)?job:? Job"
    rf"|_slurm_rpc_allocate_resources:? {_ID} NodeList=\(null\)",
    "start": rf"(?:(?:Allocate|_slurm_rpc_allocate_resources:?) {_ID}(?: Partition=\S+)? NodeList="
    rf"|Started {_ID}(?: in \S+)? on ){_NODES}",
    "configured": rf"Configuration for {_ID} (?:is )?complete",
    "missing": rf"Batch {_ID} missing from (?:batch node {_NODES}|node 0)(?P<requeues>.*Requeu)?",
    "node_failure": rf"[Rr]equeue (?:het job leader )?{_ID} due to "
    rf"(?:failure of node {_NODES}|node failure(?: on {_ID})?)$",
    "preempted": rf"preempted {_ID} has been requeued(?: to reclaim resources for (?:JobId=|job )(?P<by>[\d_+]+)|$)",
    "system_requeue": rf"[Rr]equeue {_ID} per user/system request$",
    "requeuing": rf"Requeue?ing {_ID}$",
    "prolog_failed": rf"Prolog launch failure|prolog_slurmctld {_ID} .*(?:exit status|timing out|killed by)"
    rf"|(?:{_ID} )?Prolog\w* exit status",
    "launch_failed": rf"[Ss]lurmd error running {_ID} (?:on|from) [^\s=]+={_NODES}: (?P<why>.*)"
    r"|Can not create job credential|Killing non-startable",
    "requeue_exit": rf"{_ID} exit code \d+ state JOB_(?:REQUEUE|SPECIAL_EXIT)",
    "exited": rf"{_COMPLETE} WEXITSTATUS (?P<status>\d{{1,9}})",
    "signalled": rf"{_COMPLETE} WTERMSIG(?: (?P<signal>\d{{1,3}}))?",
    "oom_failure": rf"{_COMPLETE} OOM failure",
    "cancelled": rf"{_COMPLETE} cancelled by interactive user",
    "kill_request": r"REQUEST_KILL_JOB(?:.* uid (?P<uid>\d{1,10}))?",
    "killed_with_node": rf"Killing {_ID} on (?:failed|DOWN) node {_NODES}",
    "killed_with_partition": rf"Killing {_ID} on defunct partition",
    "killed_by_preemption": rf"preempted {_ID} (?:has been|had to be) killed(?: .* for JobId=(?P<by>[\d_+]+))?",
    "killed_for_dependency": r"Job dependency can't be satisfied, cancelling",
    "timed_out": rf"Time limit exhausted|[Ii]nactivity time limit reached|{_ID} timed out, (?P<why>.*at or exceeds.*)",
    "missed_deadline": rf"{_ID} (?:with \w+ \d+ )?exceeded deadline .* and cancelled",
    "never_runnable": rf"{_ID} never runnable(?: in partition (?P<partition>\S+))?",
    "non_runnable": rf"{_ID} non-runnable: ?(?P<why>.*)",
    "wrong_node": rf"Batch completion for {_ID} sent from wrong node(?: \((?P<actual>\S+) rather than)?",
    "slow_cleanup": rf"{_ID} completion process took|Resending TERMINATE_JOB",
    "routine": r"_?job_complete: .*(?:done|cancelled by node failure|invalid Job)|Recovered Job|\w*update_job"
    r"|release hold|could not find Job|_slurm_rpc_requeue|no more nodes to resume"
    r"|Resetting .* start time for node power|.*boot complete for all|Killing .*StepId=.* failed node",
}
_OF_NODE = {
    "launch": r"Launching batch",
    "wrong_host": r"Host (?P<actual>\S+) not in hostlist",
    "prolog_ran": rf"prolog (?:with lock )?for {_ID} ran for (?P<seconds>\d{{1,9}}) seconds",
    "prolog_failed": rf"\[?{_ID}\]? prolog (?:start )?failed status"
    rf"|Waiting for {_ID} (?:REQUEST_LAUNCH_PROLOG notification failed|prolog has failed)",
    "launch_failed": rf"batch script setup failed(?: .* on {_NODES}: (?P<why>.*))?|Could not launch "
    r"|Could not confirm batch",
    "refused": rf"{_ID} (?:already (?:killed|running), do not launch (?:batch|second)|killed while launch was in)",
    "stopped": rf"\*\*\* JOB \d+ {_CANCELLED_ON}",
    "step_stopped": rf"\*\*\* STEP (?P<step>\S+) {_CANCELLED_ON}",
    "unkillable": r"\*\*\* (?:STEP (?P<step>\S+)|.*) STEPD TERMINATED ON (?P<nodes>\S+) .*NOT ENDING WITH SIGNALS",
    "oom_kill": r"Detected \d+ oom.kill event\S* in (?:StepId=|step )(?P<step>[\d_+]+\.\w+)",
    "over_memory": r"(?:Step(?:Id=| )(?P<step>[\d_+]+\.\w+)\S*|Job \d+) exceeded (?:virtual )?memory limit "
    r"\((?P<used>\d{1,18}) ?> ?(?P<limit>\d{1,18})\)",
    "cannot_open": rf"{_OF_BATCH_STEP}Could not open std(?P<stream>in|out|err) file (?P<why>.*)",
    "ended": rf"{_OF_BATCH_STEP}(?:done with (?:job|step)|sending REQUEST_COMPLETE_BATCH_SCRIPT)"
    r"(?:.*?(?:status[: ]|step_rc: |\(rc\[)(?P<wait_status>0x[0-9a-f]{1,8}|0|[1-9]\d{0,9})\b)?",
    "extern_ended": r"\[\d+\.extern\] (?:\w+: +)*done with",
    "routine": r"reissued job credential|task/affinity|task_p_|\[\d+\.\D\w*\] (?:\w+: +)*done with"
    r"|Exceeded job memory limit|.*IO setup failed|get_exit_code task",
    "step": r"launch task (?:StepId=)?\d|\[\d+\.\d+\] (?:\w+: +)*done with",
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
MOST_NODES_LISTED = 256  # of one line's hostlist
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
        rows = [(kind, not kind.startswith("node_"), f"(?i:{one})") for kind, one in _ABOUT_NODES.items()]
    else:
        tables = ((False, _OF_CONTROLLER), (True, _OF_NODE))
        rows = [(kind, on_node, one) for on_node, table in tables for kind, one in table.items()]
    return [(kind, on_node, re.compile(f"{_LEAD}(?:{one})", re.A)) for kind, on_node, one in rows]


@functools.lru_cache(maxsize=1024)
def _expanded(hostlist: str) -> list[str]:
    try:
        return first_in_hostlist(hostlist, MOST_NODES_LISTED)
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
        """The first of the nodes that it names, since a short line can name millions."""
        return _expanded(self.details.get("nodes", ""))

    def names(self, node: str) -> bool:
        if len(self.nodes) < MOST_NODES_LISTED:
            return node in self.nodes
        return find_in_hostlist(self.details["nodes"], node)[0] is not None

    @property
    def requeues(self) -> bool:
        return self.kind in REQUEUE_KINDS or "requeues" in self.details


def _job_name(found: re.Match[str]) -> JobName:
    raw = found["raw"] or (None if found["part"] else found["first"])
    return JobName(int(raw) if raw else None, int(found["first"]), found["first"] + (found["part"] or ""))


def jobs_in(message: str) -> list[JobName]:
    return [_job_name(found) for found in _JOB.finditer(_USERS_TEXT.sub("", message))]


def classify(record: Record) -> Event:
    """The event's job is the first that the line names: a preempted job, not the one that took its place."""
    job = next(iter(jobs_in(record.message)), None)
    # A node's reason is an admin's text, which may well name a job.
    if " reason set to: " in record.message:
        job = None
    is_of_node = bool(_OF_A_STEP.match(record.message))
    for kind, on_node, pattern in _patterns(bool(job)):
        if (on_node or not is_of_node) and (found := pattern.match(record.message)):
            details = {name: value for name, value in found.groupdict().items() if value}
            return Event(record, kind, on_node, job, details)
    return Event(record, job=job)
