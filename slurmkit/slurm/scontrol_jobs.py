"""Reading `scontrol show job` and `show step`, whose text is alike in every release, unlike their JSON.

scontrol prints names, comments and paths as they are, so a user's text can look like any line, or like a whole job.
We have it write a random mark after each time. No user can know the mark, so a line that bears it is Slurm's, and so
are the nearest lines of the right form on either side.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from slurmkit.errors import SlurmCommandError
from slurmkit.model.job import ON_NODES, ExitCode, Job, NodeLayout, Step, in_order
from slurmkit.model.shape import Shape
from slurmkit.notation import whole_number
from slurmkit.notation.cpulist import parse_cpu_list
from slurmkit.notation.gres import count_gres_gpus, parse_gres
from slurmkit.notation.hostlist import expand_hostlist
from slurmkit.notation.job_ids import NO_TASK
from slurmkit.notation.sizes import MIB, parse_slurm_memory
from slurmkit.notation.times import from_epoch, parse_duration
from slurmkit.notation.tres import parse_tres

# Gives each job's name, owner and time of submission, by its id, from a source that no name can confuse.
Identify = Callable[[], Mapping[int, Job]]

CUT_AT = 127  # the longest CPU_IDs that scontrol's buffer holds

# A pattern that begins with plain text is searched for many times faster.
_HEAD = re.compile(r"JobId=(?:(?<=\AJobId=)|(?<=\n\nJobId=))(\d+) ((?:(?:Array|Het)\w+=\S+ )*)JobName=", re.A)
_OWNER = re.compile(
    r"\n(?:   HetJobIdSet=\S+\n)?(?:   SLUID=(\w+).*\n)?(?:   HetJobIdSet=\S+\n)?"
    r"   UserId=(.*)\((\d+)\) GroupId=.*\n   Priority=",
    re.A,
)
_STATE = re.compile(r"\n   JobState=(?P<state>\S+)(?:.*? Reason=(?P<reason>.*?)(?= [\w:]+=|$))?", re.M)
_OUTPUT = re.compile(r"^   StdOut=(.+)$", re.M)
# The fields that have a line each, among users' text. That text can fake one, but misleads only about their own job.
_OWN_LINES = re.compile(r"^   (WorkDir|Std(?:In|Out|Err)|TresPer(?:Job|Node|Socket|Task)|MemPerTres)=(.+)$", re.M)
_LAYOUT = re.compile(r"^     Nodes=(\S+) CPU_IDs=(\S*) Mem=(\d+) GRES=(.*)$", re.M | re.A)
# How the names of the fields that `_request` reads begin.
_OF_A_REQUEST = tuple("Req Exc TRES TresPer MemPerTres OverSubscribe Num Ntasks CPUs/Task Min Features".split())


def _unknown_form(kind: str) -> SlurmCommandError:
    return SlurmCommandError(f"`scontrol show {kind}` printed a {kind} in a form that slurmkit does not know")


def _value(text: str, key: str) -> str:
    match = re.search(rf"{key}=(?<![^ \n]{key}=)(\S*)", text)
    return match[1] if match and match[1] != "(null)" else ""


def word_fields(text: str) -> dict[str, str]:
    """The fields that are set, up to their first space. Of two with one name the first counts, as free text is last."""
    pairs = [word.partition("=") for word in reversed(text.split())]
    fields = {name: value for name, equals, value in pairs if equals}
    return {name: value for name, value in fields.items() if value not in ("", "(null)", "N/A")}


def _leading_number(text: str) -> int | None:
    """The first of a range, or a time before its mark."""
    found = re.match(r"\d{1,18}", text, re.A)
    return int(found[0]) if found else None


def _number(text: str, key: str) -> int | None:
    return _leading_number(_value(text, key))


def _find_head(before: str, submitted: int, identify: Identify) -> tuple[re.Match[str], re.Match[str]] | None:
    """What comes just before a job's name, and just after it. None for a job that has gone since."""
    heads, owners = list(_HEAD.finditer(before)), list(_OWNER.finditer(before))
    if not heads or not owners:
        raise _unknown_form("job")
    if len(heads) == len(owners) == 1:
        return heads[0], owners[0]
    for head in heads:
        known = identify().get(int(head[1][:18]))
        if known and known.submit_time == from_epoch(submitted) and before.startswith(known.name, head.end()):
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


@functools.lru_cache(maxsize=64)  # an array's tasks ask for the same
def _request(pairs: tuple[tuple[str, str], ...]) -> Shape:
    fields = dict(pairs)

    def number(name: str) -> int | None:
        return _leading_number(fields.get(name, ""))

    def mib(name: str) -> int:
        return (parse_slurm_memory(fields.get(name, "")) or 0) // MIB

    tres = parse_tres(fields.get("ReqTRES") or fields.get("TRES", ""))
    per_node, in_all = (parse_gres(fields.get(name, "")) for name in ("TresPerNode", "TresPerJob"))
    for name in in_all:
        per_node.setdefault(name, 1)
    for name, count in parse_gres(fields.get("TresPerTask", "")).items():
        if name != "cpu":
            per_node.setdefault(name, count)
            in_all.setdefault(name, count * (number("NumTasks") or 1))
    mib_per_gpu = parse_gres(fields.get("MemPerTres", "")).get("gpu", 0)
    # From 26.05, OverSubscribe=NO no longer means --exclusive.
    exclusive = fields["Exclusive"] == "NODE" if "Exclusive" in fields else fields.get("OverSubscribe") == "NO"
    return Shape(
        nodes=tres.get("node") or 1,  # NumNodes may be scontrol's own estimate
        most_nodes=whole_number(fields.get("NumNodes", "").partition("-")[2]),
        tasks=number("NumTasks"),
        tasks_per_node=number("NtasksPerN:B:S:C") or None,
        cpus=number("NumCPUs") or 1,
        cpus_per_task=number("CPUs/Task") or 1,
        cpus_per_node=number("MinCPUsNode") or 1,
        mib_per_node=mib("MinMemoryNode") or mib_per_gpu * per_node.get("gpu", 0),
        mib_per_cpu=mib("MinMemoryCPU"),
        mib_per_gpu=mib_per_gpu,
        gres=in_all,
        gres_per_node=per_node,
        gres_text=",".join(value for name, value in fields.items() if name.startswith("TresPer")),
        constraint=fields.get("Features", ""),
        required=tuple(expand_hostlist(fields.get("ReqNodeList", ""))),
        excluded=tuple(expand_hostlist(fields.get("ExcNodeList", ""))),
        exclusive=exclusive,
        exclusive_to_user="USER" in (fields.get("Exclusive"), fields.get("OverSubscribe")),
        wants_all_memory=fields.get("MinMemoryNode") == "0" and not mib_per_gpu,
        limits_its_threads=not all(fields.get(name, "*").endswith("*") for name in ("ReqB:S:C:T", "NtasksPerN:B:S:C")),
        tres=tres,
    )


@functools.lru_cache(maxsize=64)
def _granted(tres: str) -> Shape:
    return Shape.of_tres(parse_tres(tres))


def details_of(fields: Mapping[str, str]) -> dict[str, Any]:
    """What a job asks for, what it waits for and how it ended, as fields of Job. `fields` has scontrol's names."""
    return {
        "requested": _request(tuple([pair for pair in fields.items() if pair[0].startswith(_OF_A_REQUEST)])),
        "granted": _granted(fields.get("AllocTRES") or fields.get("TRES", "")),
        "qos": fields.get("QOS", ""),
        "priority": whole_number(fields.get("Priority", "")),
        "reservation": fields.get("Reservation", ""),
        "licenses": fields.get("Licenses", ""),
        "dependency": fields.get("Dependency", ""),
        "eligible_time": from_epoch(_leading_number(fields.get("EligibleTime", ""))),
        "min_time": parse_duration(fields.get("TimeMin", "")),
        "wants_unlimited_time": fields.get("TimeLimit") == "UNLIMITED",
        "elapsed": parse_duration(fields.get("RunTime", "")),
        "exit_code": ExitCode.parse(fields.get("ExitCode", "")),
        "steps_exit_code": ExitCode.parse(fields.get("DerivedExitCode", "")),
        "failed_node": fields.get("FailedNode", ""),
        "is_batch": fields.get("BatchFlag", "0") != "0",
        "directory": fields.get("WorkDir", ""),
        "input_path": fields.get("StdIn", ""),
        "error_path": fields.get("StdErr", ""),
    }


def _ids(text: str) -> dict[str, Any]:
    """The fields of an array's task or a heterogeneous job's component."""
    fields = word_fields(text)
    tasks = fields.get("ArrayTaskId", "").partition("%")[0]
    if tasks == str(NO_TASK):  # the record that is left once an array's last waiting tasks were cancelled by id
        tasks = ""
    return {
        "array_job_id": whole_number(fields.get("ArrayJobId", "")),
        "array_task_id": whole_number(tasks),
        "waiting_tasks": "" if tasks.isdigit() else tasks,
        "array_throttle": whole_number(fields.get("ArrayTaskThrottle", "")),
        "het_job_id": whole_number(fields.get("HetJobId", "")),
        "het_job_offset": whole_number(fields.get("HetJobOffset", "")),
    }


def _records(text: str, mark: str, identify: Identify, details: bool) -> Iterator[dict[str, Any]]:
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
        known = {
            "job_id": int(head[1]),
            "name": before[head.end() : owner.start()],
            "user": owner[2],
            "user_id": int(owner[3]),
            "state": status["state"],
            "reason": None if status["reason"] in (None, "None") else status["reason"].replace(" ", "_"),
            "partition": _value(body, "Partition"),
            "nodes": tuple(expand_hostlist(_value(body, "NodeList"))),
            "total_cpus": _number(body, "NumCPUs") or 0,
            "batch_host": _value(body, "BatchHost") or None,
            "submit_time": from_epoch(int(submitted)),
            "start_time": from_epoch(_number(body, "StartTime")),
            "end_time": from_epoch(_number(body, "EndTime")),
            "time_limit": parse_duration(_value(before[status.end() :], "TimeLimit")),
            "sluid": owner[1],
            "layout": _layout(body) if status["state"] in ON_NODES else {},
            "restarts": _number(before[status.end() :], "Restarts") or 0,
            "output_path": outputs[-1] if outputs else None,
            "account": _value(before[owner.end() : status.start()], "Account") or None,
        }
        if head[2]:
            known |= _ids(head[2])
        if "FedActiveSiblings=" in body:
            known["siblings"] = tuple(filter(None, _value(body, "FedActiveSiblings").split(",")))
        if details:
            slurms_text = f"{before[status.start() :]} {body} {before[owner.start() : status.start()]}"
            request = "MinCPUsNode=" + users_text.partition("\n   Command=")[0]
            known |= details_of(word_fields(f"{slurms_text} {request}") | dict(_OWN_LINES.findall(users_text)))
        yield known


def parse_jobs(
    text: str, mark: str, identify: Identify, *, details: bool = False, cluster: str | None = None
) -> list[Job]:
    """Read `scontrol show job`, in order of id. `identify` is called only if someone's text looks like a job."""
    jobs = (Job.from_fields(known | {"cluster": cluster}) for known in _records(text, mark, identify, details))
    return sorted(jobs, key=lambda job: job.job_id)


def _requested_gpus(fields: Mapping[str, str], nodes: int, tasks: int) -> int:
    times = {"TresPerStep": 1, "TresPerNode": nodes, "TresPerTask": tasks or 1}
    return next(filter(None, (count_gres_gpus(fields.get(name, "")) * times[name] for name in times)), 0)


def parse_steps(text: str, mark: str, job: Job, *, details: bool = True) -> list[Step]:
    """Read `scontrol show step`, less the steps of other tasks, which it lists for the one with its array's id."""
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
            steps.append(Step(None, srun_host=srun[0], srun_pid=srun[1]))
            continue
        nodes, tasks = tuple(expand_hostlist(found["nodes"])), int(found["tasks"])
        step = Step(found["step"], found["name"], nodes, int(found["cpus"]), tasks, *srun)
        if details:
            fields = dict(re.findall(r"^   (TRES|TresPer\w+)=(?!\(null\))(\S+)", found["rest"], re.M))
            granted = Shape.of_tres(parse_tres(fields["TRES"])) if "TRES" in fields else None
            step = step._replace(granted=granted, requested_gpus=_requested_gpus(fields, len(nodes), tasks))
        steps.append(step)
    return in_order(steps)
