"""Reading `scontrol show`, whose text is alike in every release, unlike its JSON.

scontrol prints names, comments and paths as they are, so a user's text can look like any line, or like a whole job.
We have it write a random mark after each time. No user can know the mark, so a line that bears it is Slurm's, and so
are the nearest lines of the right form on either side.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import NamedTuple

from slurmkit.errors import SlurmCommandError
from slurmkit.notation import whole_number
from slurmkit.notation.cpulist import parse_cpu_list
from slurmkit.notation.hostlist import expand_hostlist
from slurmkit.notation.sizes import MIB
from slurmkit.slurm.records import ON_NODES, Job, Node, NodeLayout, Step, in_order, moment, node_states

CUT_AT = 127  # the longest CPU_IDs that scontrol's buffer holds

_HEAD = re.compile(r"(?:\A|(?<=\n\n))JobId=(\d+) ((?:(?:Array|Het)\w+=\S+ )*)JobName=", re.A)
_OWNER = re.compile(
    r"\n(?:   HetJobIdSet=\S+\n)?(?:   SLUID=(\w+).*\n)?(?:   HetJobIdSet=\S+\n)?"
    r"   UserId=(.*)\((\d+)\) GroupId=.*\n   Priority=",
    re.A,
)
_STATE = re.compile(r"\n   JobState=(\S+) Reason=(.*?) (?:FailedNode=\S+ )?Dependency=")
_LAYOUT = re.compile(r"^     Nodes=(\S+) CPU_IDs=(\S*) Mem=(\d+) GRES=(.*)$", re.M | re.A)


class Identity(NamedTuple):
    """Enough of a job, from a source that no name can confuse, to tell where its record begins."""

    name: str
    user_id: int
    submitted: int


def _value(text: str, key: str) -> str:
    match = re.search(rf"(?:^| ){key}=(\S*)", text, re.M)
    return match[1] if match and match[1] != "(null)" else ""


def _leading_number(text: str) -> int | None:
    match = re.match(r"\d{1,18}", text, re.A)
    return int(match[0]) if match else None


def _duration(text: str) -> timedelta | None:
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):(\d+)", text, re.A)):
        return None
    days, hours, minutes, seconds = (int(number or 0) for number in match.groups())
    return timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)


def _find_head(
    before: str, submitted: int, identify: Callable[[], Mapping[int, Identity]]
) -> tuple[re.Match[str], re.Match[str]] | None:
    """What comes just before a job's name, and just after it. None for a job that has gone since."""
    heads, owners = list(_HEAD.finditer(before)), list(_OWNER.finditer(before))
    if not heads or not owners:
        raise SlurmCommandError("`scontrol show job` printed a job in a form that slurmkit does not know")
    if len(heads) == len(owners) == 1:
        return heads[0], owners[0]
    for head in heads:
        known = identify().get(int(head[1][:18]))
        if known and known.submitted == submitted and before.startswith(known.name, head.end()):
            owner = _OWNER.match(before, head.end() + len(known.name))
            if owner and owner[3] == str(known.user_id):
                return head, owner
    return None


def _layout(text: str) -> dict[str, NodeLayout]:
    return {
        node: NodeLayout(parse_cpu_list(ids) if len(ids) != CUT_AT else (), int(mib) * MIB, gres.strip())
        for nodes, ids, mib, gres in _LAYOUT.findall(text)
        for node in expand_hostlist(nodes)
    }


def parse_jobs(text: str, mark: str, identify: Callable[[], Mapping[int, Identity]]) -> list[Job]:
    """`scontrol -d show job`. `identify` is called only if someone's text looks like the start of a job."""
    pieces = re.split(rf"\n   SubmitTime=(\d+){mark}", text)
    if len(pieces) == 1 and "JobId=" in text:
        raise SlurmCommandError("scontrol ignored SLURM_TIME_FORMAT; if it is a wrapper, let that variable through")
    jobs = []
    for before, submitted, after in zip(pieces[::2], pieces[1::2], pieces[2::2]):
        if not (found := _find_head(before, int(submitted), identify)):
            continue
        head, owner = found
        *_, status = _STATE.finditer(before)
        body = after.partition("\n   MinCPUsNode=")[0]  # the user's own text starts again after this
        job = Job(
            job_id=int(head[1]),
            name=before[head.end() : owner.start()],
            user=owner[2],
            user_id=int(owner[3]),
            state=status[1],
            reason=None if status[2] == "None" else status[2].replace(" ", "_"),
            partition=_value(body, "Partition"),
            nodes=tuple(expand_hostlist(_value(body, "NodeList"))),
            total_cpus=_leading_number(_value(body, "NumCPUs")) or 0,
            batch_host=_value(body, "BatchHost") or None,
            submit_time=moment(int(submitted)),
            start_time=moment(_leading_number(_value(body, "StartTime"))),
            end_time=moment(_leading_number(_value(body, "EndTime"))),
            time_limit=_duration(_value(before[status.end() :], "TimeLimit")),
            array_job_id=whole_number(_value(head[2], "ArrayJobId")),
            array_task_id=whole_number(_value(head[2], "ArrayTaskId")),
            het_job_id=whole_number(_value(head[2], "HetJobId")),
            het_job_offset=whole_number(_value(head[2], "HetJobOffset")),
            sluid=owner[1],
            layout=_layout(body) if status[1] in ON_NODES else {},
        )
        jobs.append(job)
    return sorted(jobs, key=lambda job: job.job_id)


def parse_steps(text: str, mark: str, job: Job) -> list[Step]:
    """`scontrol show step`. One task of each array has the array's id, and its siblings' steps are listed with its."""
    record = re.compile(
        rf"^StepId=[\d+]+(?:_(?P<task>\d+))?\.(?P<step>[^\s+]+)\S* UserId=\S+ StartTime=(?:\d+{mark}|Unknown) .*\n"
        r"(?:   .*\n)*?   State=(?P<state>\S+) .*NodeList=(?P<nodes>\S*)\n"
        r"   Nodes=\S+ CPUs=(?P<cpus>\d+) Tasks=(?P<tasks>\d+) Name=(?P<name>(?s:.*?)) Network=.*\n"
        r"(?P<rest>   TRES=.*\n(?:   .*\n)*)",
        re.M | re.A,
    )
    if "StepId=" in text and not record.search(text):
        raise SlurmCommandError("`scontrol show step` printed a step in a form that slurmkit does not know")
    steps = []
    for found in record.finditer(text):
        if found["task"] and int(found["task"]) != job.array_task_id:
            continue
        host, _, pid = _value(found["rest"], "SrunHost:Pid").rpartition(":")
        srun: tuple[str | None, int | None] = (host, int(pid)) if whole_number(pid) else (None, None)
        if found["state"] == "PENDING":
            steps.append(Step(None, None, (), None, None, *srun))
            continue
        tres = dict(re.findall(r"^   (TRES|\w*Tres\w*)=(?!\(null\))(\S+)", found["rest"], re.M))
        nodes = tuple(expand_hostlist(found["nodes"]))
        counts = int(found["cpus"]), int(found["tasks"])
        steps.append(Step(found["step"], found["name"], nodes, *counts, *srun, tres=tres))
    return in_order(steps)


def parse_nodes(text: str) -> list[Node]:
    """`scontrol show node`. Only admins write text here, and it comes after all that we read."""
    return [
        Node(
            name=name,
            hostname=_value(record, "NodeHostName") or name,
            address=_value(record, "NodeAddr") or name,
            states=node_states(_value(record, "State")),
            cpus=_leading_number(_value(record, "CPUTot")) or 0,
            threads_per_core=_leading_number(_value(record, "ThreadsPerCore")) or 1,
            memory_bytes=(_leading_number(_value(record, "RealMemory")) or 0) * MIB,
        )
        for record in re.split(r"\n\n(?=NodeName=)", text)
        if (name := _value(record, "NodeName")) and " CPUTot=" in record
    ]
