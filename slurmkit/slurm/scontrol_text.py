"""Reading `scontrol show`, whose text is alike in every release, unlike its JSON.

scontrol prints names, comments and paths as they are, so a user's text can look like any line, or like a whole job.
We have it write a random mark after each time. No user can know the mark, so a line that bears it is Slurm's, and so
are the nearest lines of the right form on either side.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping

from slurmkit.errors import SlurmCommandError
from slurmkit.notation import whole_number
from slurmkit.notation.cpulist import parse_cpu_list
from slurmkit.notation.hostlist import expand_hostlist
from slurmkit.notation.sizes import MIB
from slurmkit.notation.times import from_epoch, parse_duration
from slurmkit.slurm.job_details import JobDetails
from slurmkit.slurm.records import (
    ON_NODES,
    Identity,
    Job,
    Node,
    NodeLayout,
    Step,
    in_order,
    leading_number,
    node_states,
)

CUT_AT = 127  # the longest CPU_IDs that scontrol's buffer holds

_HEAD = re.compile(r"(?:\A|(?<=\n\n))JobId=(\d+) ((?:(?:Array|Het)\w+=\S+ )*)JobName=", re.A)
_OWNER = re.compile(
    r"\n(?:   HetJobIdSet=\S+\n)?(?:   SLUID=(\w+).*\n)?(?:   HetJobIdSet=\S+\n)?"
    r"   UserId=(.*)\((\d+)\) GroupId=.*\n   Priority=",
    re.A,
)
_STATE = re.compile(r"\n   JobState=(?P<state>\S+)(?:.*? Reason=(?P<reason>.*?)(?= [\w:]+=|$))?", re.M)
_OUTPUT = re.compile(r"^   StdOut=(.+)$", re.M)
# The fields that have a line each, among users' text. That text can fake one, but misleads only about their own job.
_OWN_LINES = re.compile(r"^   (WorkDir|Std(?:In|Out|Err)|TresPer(?:Job|Node|Task)|MemPerTres)=(.+)$", re.M)
_LAYOUT = re.compile(r"^     Nodes=(\S+) CPU_IDs=(\S*) Mem=(\d+) GRES=(.*)$", re.M | re.A)


def _unknown_form(kind: str) -> SlurmCommandError:
    return SlurmCommandError(f"`scontrol show {kind}` printed a {kind} in a form that slurmkit does not know")


def _value(text: str, key: str) -> str:
    match = re.search(rf"(?:^| ){key}=(\S*)", text, re.M)
    return match[1] if match and match[1] != "(null)" else ""


def word_fields(text: str) -> dict[str, str]:
    """The fields that are set, up to their first space. Of two with one name the first counts, as free text is last."""
    pairs = [word.partition("=") for word in reversed(text.split())]
    fields = {name: value for name, equals, value in pairs if equals}
    return {name: value for name, value in fields.items() if value not in ("", "(null)", "N/A")}


def names_in(text: str) -> frozenset[str]:
    return frozenset(text.split(",")) - {""}


def _leading_number(text: str, key: str) -> int | None:
    return leading_number(_value(text, key))


def _find_head(
    before: str, submitted: int, identify: Callable[[], Mapping[int, Identity]]
) -> tuple[re.Match[str], re.Match[str]] | None:
    """What comes just before a job's name, and just after it. None for a job that has gone since."""
    heads, owners = list(_HEAD.finditer(before)), list(_OWNER.finditer(before))
    if not heads or not owners:
        raise _unknown_form("job")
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


def _records(text: str, mark: str, identify: Callable[[], Mapping[int, Identity]]) -> Iterator[tuple[Job, str, str]]:
    """Each job, with the part of its record that only Slurm writes, and the part that has its owner's text."""
    pieces = re.split(rf"\n   SubmitTime=(\d+){mark}", text)
    if len(pieces) == 1 and "JobId=" in text:
        raise SlurmCommandError("scontrol ignored SLURM_TIME_FORMAT; if it is a wrapper, let that variable through")
    heads = [_find_head(before, int(submitted), identify) for before, submitted in zip(pieces[::2], pieces[1::2])]
    for index, (found, following) in enumerate(zip(heads, [*heads[1:], None])):
        if not found:
            continue
        before, submitted, after = pieces[2 * index : 2 * index + 3]
        if following:
            after = after[: following[0].start()]  # the rest is the next job's name
        head, owner = found
        if not (statuses := list(_STATE.finditer(before, owner.end()))):
            raise _unknown_form("job")
        status = statuses[-1]
        body, _, users_text = after.partition("\n   MinCPUsNode=")
        outputs = _OUTPUT.findall(users_text)
        job = Job(
            job_id=int(head[1]),
            name=before[head.end() : owner.start()],
            user=owner[2],
            user_id=int(owner[3]),
            state=status["state"],
            reason=None if status["reason"] in (None, "None") else status["reason"].replace(" ", "_"),
            partition=_value(body, "Partition"),
            nodes=tuple(expand_hostlist(_value(body, "NodeList"))),
            total_cpus=_leading_number(body, "NumCPUs") or 0,
            batch_host=_value(body, "BatchHost") or None,
            submit_time=from_epoch(int(submitted)),
            start_time=from_epoch(_leading_number(body, "StartTime")),
            end_time=from_epoch(_leading_number(body, "EndTime")),
            time_limit=parse_duration(_value(before[status.end() :], "TimeLimit")),
            array_job_id=whole_number(_value(head[2], "ArrayJobId")),
            array_task_id=whole_number(_value(head[2], "ArrayTaskId")),
            het_job_id=whole_number(_value(head[2], "HetJobId")),
            het_job_offset=whole_number(_value(head[2], "HetJobOffset")),
            sluid=owner[1],
            layout=_layout(body) if status["state"] in ON_NODES else {},
            restarts=_leading_number(before[status.end() :], "Restarts") or 0,
            output_path=outputs[-1] if outputs else None,
            account=_value(before[owner.end() : status.start()], "Account") or None,
        )
        yield job, f"{head[2]} {before[status.start() :]} {body} {before[owner.start() : status.start()]}", users_text


def parse_jobs(text: str, mark: str, identify: Callable[[], Mapping[int, Identity]]) -> list[Job]:
    """`scontrol -d show job`. `identify` is called only if someone's text looks like the start of a job."""
    return sorted((job for job, _, _ in _records(text, mark, identify)), key=lambda job: job.job_id)


def parse_job_details(text: str, mark: str, identify: Callable[[], Mapping[int, Identity]]) -> list[JobDetails]:
    found = []
    for job, slurms_text, users_text in _records(text, mark, identify):
        request = "MinCPUsNode=" + users_text.partition("\n   Command=")[0]
        fields = word_fields(f"{slurms_text} {request}") | dict(_OWN_LINES.findall(users_text))
        found.append(JobDetails(job, fields))
    return sorted(found, key=lambda details: details.job.job_id)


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
        raise _unknown_form("step")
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


def node_records(text: str) -> list[str]:
    return re.split(r"\n\n(?=NodeName=)", text)


def parse_nodes(text: str) -> list[Node]:
    """`scontrol show node`. Only admins write text here, and it comes after all that we read."""
    return [
        Node(
            name=name,
            hostname=_value(record, "NodeHostName") or name,
            address=_value(record, "NodeAddr") or name,
            states=node_states(_value(record, "State")),
            cpus=_leading_number(record, "CPUTot") or 0,
            threads_per_core=_leading_number(record, "ThreadsPerCore") or 1,
            memory_bytes=(_leading_number(record, "RealMemory") or 0) * MIB,
        )
        for record in node_records(text)
        if (name := _value(record, "NodeName")) and " CPUTot=" in record
    ]
