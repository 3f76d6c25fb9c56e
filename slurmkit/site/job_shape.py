"""What a job's options come to, with no cluster: its shape, by the filter's own lua/shape.lua, and its variables."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

from slurmkit.model.shape import Shape
from slurmkit.notation.releases import Release
from slurmkit.notation.sizes import MIB, parse_slurm_memory
from slurmkit.notation.srun_variables import OPTION_OF_VARIABLE
from slurmkit.notation.submission import as_filter_sees
from slurmkit.notation.values import is_valid
from slurmkit.site.sandbox import Sandbox, lua_source, to_bytes

_LUA_MODULES = ("job", "lists", "ranges", "shape", "values")
_THREAD_OPTIONS = ("threads-per-core", "ntasks-per-core", "extra-node-info", "hint")
_EXPORTED = """cpus-per-gpu cpus-per-task gpus gpus-per-node gpus-per-socket gpus-per-task mem mem-per-cpu mem-per-gpu
    ntasks ntasks-per-gpu ntasks-per-node threads-per-core tres-per-task""".split()
# From these, sbatch works out a number of tasks, which it exports as if --ntasks had been given.
_IMPLYING_TASKS = ("ntasks-per-node", "ntasks-per-gpu", "gpus-per-task")


@functools.cache
def _shape_in_lua() -> tuple[Sandbox, Any]:
    sandbox = Sandbox()
    sources = sandbox.table({name.encode(): lua_source(name).encode() for name in _LUA_MODULES})
    return sandbox, sandbox.run(lua_source("shape_of_options"), sources, sandbox.limit_time)


def _bounds(value: float | list[float] | None, default: int = 1, scale: int = 1) -> tuple[int, int | None]:
    """Return the least and the most of a value of lua/ranges.lua. The most is None where it is open."""
    if value is None:
        return default, None
    least, most = (bound * scale for bound in (value if isinstance(value, list) else [value, value]))
    return math.ceil(least) if math.isfinite(least) else default, math.ceil(most) if math.isfinite(most) else None


@functools.lru_cache(maxsize=256)
def _shape(items: frozenset[tuple[str, str]], release: Release) -> Shape:
    options = {name: value for name, value in items if is_valid(name, value, release) or name == "exclusive"}
    shown = {to_bytes(name): to_bytes(as_filter_sees(name, value, release, "/")) for name, value in options.items()}
    sandbox, function = _shape_in_lua()
    facts = sandbox.to_python(sandbox.call(function, sandbox.table(shown)))

    nodes, most_nodes = _bounds(facts.get("nodes"))
    tasks, most_tasks = _bounds(facts.get("tasks"))
    cpus, most_cpus = _bounds(facts.get("cpus"))
    cpus_per_node, most_cpus_per_node = _bounds(facts.get("cpus_per_node"))
    gpus_per_node, most_gpus_per_node = _bounds(facts.get("gpus_per_node"), default=0)
    gpus, _ = _bounds(facts.get("gpus"), default=0)
    mib_per_cpu = math.ceil((parse_slurm_memory(options.get("mem-per-cpu", "")) or 0) / MIB)
    return Shape(
        nodes=max(nodes, 1),
        most_nodes=most_nodes or None,
        tasks=tasks if tasks and tasks == most_tasks else None,
        cpus=cpus,
        most_cpus=most_cpus,
        cpus_per_task=_bounds(facts.get("cpus_per_task"))[0],
        cpus_per_node=cpus_per_node,
        most_cpus_per_node=most_cpus_per_node,
        mib_per_node=0 if mib_per_cpu else _bounds(facts.get("memory_gb"), default=0, scale=1024)[0],
        mib_per_cpu=mib_per_cpu,
        gres={"gpu": gpus} if gpus else {},
        gres_per_node={"gpu": gpus_per_node} if gpus_per_node else {},
        most_gpus_per_node=most_gpus_per_node,
        exclusive=facts["exclusive"],
        limits_its_threads=any(name in options for name in _THREAD_OPTIONS),
    )


def job_shape(options: Mapping[str, str], release: Release) -> Shape:
    """Return the shape that sbatch's `options` ask for. Amounts for a node are those of the fullest node.

    Options are by their long names, and one whose value sbatch would refuse counts as absent.
    """
    return _shape(frozenset(options.items()), release)


def _cpus_by_node(shape: Shape) -> str:
    """Spread the job's CPUs evenly, in the notation of SLURM_JOB_CPUS_PER_NODE."""
    each, left_over = divmod(shape.cpus, shape.nodes)
    runs = [(each + 1, left_over), (each, shape.nodes - left_over)]
    return ",".join(f"{cpus}(x{nodes})" for cpus, nodes in runs if nodes)


def predict_batch_variables(options: Mapping[str, str], release: Release) -> dict[str, str]:
    """Return the variables of the batch script of a job with these options, if it gets the least that they allow."""
    shape = job_shape(options, release)
    if shape.tasks and any(name in options for name in _IMPLYING_TASKS):
        options = {"ntasks": str(shape.tasks), **options}
    variables = {
        name: options[option]
        for name, option in OPTION_OF_VARIABLE.items()
        if option in options and option in _EXPORTED and name.startswith("SLURM_")
    }
    for name in ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU"):
        if size := parse_slurm_memory(variables.get(name, "")):
            variables[name] = str(math.ceil(size / MIB))
    if gpus := shape.gres_per_node.get("gpu"):
        variables["SLURM_GPUS_ON_NODE"] = str(gpus)
    return variables | {
        "SLURM_JOB_ID": "1",
        "SLURMD_NODENAME": "node",
        "SLURM_JOB_NUM_NODES": str(shape.nodes),
        "SLURM_JOB_CPUS_PER_NODE": _cpus_by_node(shape),
        "SLURM_JOB_PARTITION": options.get("partition", ""),
    }
