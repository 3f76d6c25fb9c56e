"""What an srun asked for, from its command line and its environment."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from slurmkit.errors import BadValueError
from slurmkit.host import Host
from slurmkit.host.slurmstepd import step_of_cgroup
from slurmkit.notation import whole_number
from slurmkit.notation.hostlist import expand_hostlist
from slurmkit.notation.sizes import MIB, parse_bytes

# Options that never take the next argument. All others do, unless their value is attached.
_FLAGS = """
    consolidate-segments contiguous disable-status exact exclusive external-launcher get-user-env help hold
    immediate interactive kill-on-bad-exit label multi-prog nice no-allocate no-kill oom-kill-step overcommit
    overlap oversubscribe preserve-env propagate pty quiet quit-on-interrupt reboot resv-ports spread-job
    spread-segments stepmgr test-only unbuffered usage use-min-nodes verbose version wait-for-children whole x11
""".split()
_SHORT_FLAGS, _SHORT_OPTIONAL = "EHhlOQsuVvXZ", "IKk"
_SHORT = {"c": "cpus-per-task", "G": "gpus", "N": "nodes", "n": "ntasks", "w": "nodelist"}
_GPU_OPTIONS = ("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket")
_MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")
_READ = (
    *_SHORT.values(),
    *_GPU_OPTIONS,
    *_MEMORY_OPTIONS,
    "cpus-per-gpu",
    "gres",
    "jobid",
    "overlap",
    "exact",
    "whole",
)
_VARIABLES = {f"SLURM_{option.upper().replace('-', '_')}": option for option in _READ} | {
    "SLURM_JOB_ID": "jobid",
    "SLURM_JOB_NUM_NODES": "nodes",
    "SLURM_MEM_PER_NODE": "mem",
    "SRUN_CPUS_PER_TASK": "cpus-per-task",
}
del _VARIABLES["SLURM_NODELIST"]  # the job's, not a request


class Srun(NamedTuple):
    argv: list[str]
    variables: dict[str, str] | None  # those that srun reads; None for another user's


class Request(NamedTuple):
    """None is "as the job"."""

    overlap: bool
    exact: bool
    nodes: int | None
    node_names: list[str]
    tasks: int | None
    cpus_per_task: int
    memory_bytes: int | None  # on each node
    memory_per_cpu_bytes: int | None
    gpus: int | None  # on each node
    inherits_gpus: bool  # variables ask for GPUs, and --gres=none would clash with them


def parse_options(arguments: Sequence[str]) -> dict[str, str]:
    """The options before the program's name, by their long names."""
    options, rest = {}, iter(arguments)
    for argument in rest:
        if argument == "--" or not argument.startswith("-"):
            break
        if argument.startswith("--"):
            name, attached, value = argument[2:].partition("=")
            known = {*_FLAGS, *_READ}
            longer = [option for option in known if option.startswith(name)]  # srun takes any unique beginning
            name = longer[0] if name not in known and len(longer) == 1 else name
            options[name] = value if attached or name in _FLAGS else next(rest, "")
        elif letters := argument[1:].lstrip(_SHORT_FLAGS):
            value = letters[1:] or ("" if letters in _SHORT_OPTIONAL else next(rest, ""))
            options[_SHORT.get(letters[0], letters[0])] = value
    return options


def count_gpus(text: str) -> int:
    """In `gpu:2`, `gres/gpu:a100=2,gres/nic:1` or `gpu:2(IDX:0-1)`."""
    items = re.findall(r"(?:^|[,:/])gpu\b([^,(]*)", text)
    return sum(int(count[1]) if (count := re.search(r"[:=](\d{1,9})$", item)) else 1 for item in items)


def parse_memory(text: str | None) -> int | None:
    if text is None or whole_number(text.rstrip("KMGTkmgt")) == 0:
        return None if text is None else 0
    try:
        return int(text) * MIB if whole_number(text) else parse_bytes(text, "memory")
    except BadValueError:
        return None


def _gpus_per_node(options: Mapping[str, str], nodes: int, tasks: int) -> int | None:
    if "gres" in options:
        return count_gpus(options["gres"])
    for option in _GPU_OPTIONS:
        if (count := whole_number(options.get(option, "").rpartition(":")[2])) is not None:
            return {"gpus": -(-count // nodes), "gpus-per-task": count * -(-tasks // nodes)}.get(option, count)
    return None


def read_request(srun: Srun, release: tuple[int, int]) -> Request:
    given, variables = parse_options(srun.argv[1:]), dict(srun.variables or {})
    if (22, 5) <= release < (23, 11):  # these releases do not hand the job's -c to its steps
        variables.pop("SLURM_CPUS_PER_TASK", None)
    inherited = {_VARIABLES[name]: value for name, value in variables.items() if name in _VARIABLES}
    inherits_gpus = any(option in inherited for option in (*_GPU_OPTIONS, "cpus-per-gpu", "mem-per-gpu"))
    for group in (_MEMORY_OPTIONS, (*_GPU_OPTIONS, "gres")):
        if any(option in given for option in group):
            inherited = {option: value for option, value in inherited.items() if option not in group}
    options = inherited | given
    names: list[str] = []
    with contextlib.suppress(BadValueError):
        names = [] if "/" in options.get("nodelist", "") else expand_hostlist(options.get("nodelist", ""))
    tasks = whole_number(options.get("ntasks", ""))
    nodes = whole_number(options.get("nodes", "").partition("-")[0])
    if "nodes" not in given and (names or tasks):
        nodes = len(names) or (min(nodes, tasks) if nodes and tasks else None)
    implies_exact = release >= (22, 5) and "cpus-per-task" in options and "whole" not in options
    gpus, per_gpu = _gpus_per_node(options, nodes or 1, tasks or 1), parse_memory(options.get("mem-per-gpu"))
    return Request(
        overlap="overlap" in options or "external-launcher" in options or "interactive" in options,
        exact="exact" in options or "exclusive" in options or implies_exact,
        nodes=nodes,
        node_names=names,
        tasks=tasks,
        cpus_per_task=whole_number(options.get("cpus-per-task", "")) or 1,
        memory_bytes=per_gpu * gpus if per_gpu and gpus else parse_memory(options.get("mem")),
        memory_per_cpu_bytes=parse_memory(options.get("mem-per-cpu")),
        gpus=gpus,
        inherits_gpus=inherits_gpus,
    )


def read_srun(host: Host, pid: int, job_id: int, *, same_host: bool) -> Srun | None:
    """The process `pid` here, if it is an srun of that job. Another host's PID may be any process on this one."""
    argv = host.read(f"/proc/{pid}/cmdline").removesuffix("\0").split("\0")
    if argv[0].rpartition("/")[2] != "srun":
        return None
    environment = host.environment(pid)
    named = parse_options(argv[1:]).get("jobid") or environment.get("SLURM_JOB_ID")
    held_by = step_of_cgroup(host.read(f"/proc/{pid}/cgroup").encode(errors="replace"))
    if not same_host and str(job_id) not in (named, held_by and held_by[0]):
        return None
    return Srun(argv, {name: environment[name] for name in _VARIABLES if name in environment} if environment else None)
