"""A limit on billing, which no option names: what the job is billed for, and which option lowers that."""

from __future__ import annotations

from dataclasses import replace

from slurmkit.diagnose import words
from slurmkit.model.next_steps import Next, NextStep
from slurmkit.model.shape import Shape


def describe(request: Shape) -> list[str]:
    parts = [
        f"{cost:g} for {words.amount(request.tres[name], name)}"
        for name, cost in request.rates.costs(request.tres).items()
    ]
    how = "the greatest of " if request.rates.takes_greatest and len(parts) > 1 else ""
    return [f"Its partition bills it {how}{words.listed(parts)}."] if parts else []


def _lowered(request: Shape, resource: str, count: int) -> tuple[str, dict[str, int]]:
    """The option that asks for `count` of the resource, for each task or node, and the totals that it leads to."""
    tres = dict(request.tres)
    if resource == "mem":
        return f"--mem={count}M", tres | {"mem": count * request.nodes}
    if resource == "cpu":
        tres["cpu"] = count * max(tres["cpu"] // request.cpus_per_task, 1)
        tres |= {"mem": tres["cpu"] * request.mib_per_cpu} if request.mib_per_cpu else {}
        return f"--cpus-per-task={count}", tres
    name = resource.removeprefix("gres/")
    return f"--gres={name}:{count}", tres | {resource: count * request.nodes}


def cheaper_request(request: Shape, room: int, knows_cores: bool) -> list[NextStep]:
    """Lower the dearest resource that can make the job fit into `room` alone."""
    if not knows_cores:
        request = replace(request, cpus_per_core=2)  # as most have
    costs = request.rates.costs(request.tres)
    for resource in sorted(costs, key=lambda name: -costs[name]):
        if resource not in ("cpu", "mem") and not (resource.startswith("gres/") and not request.gres):
            continue
        fitting, too_many = 0, request.cpus_per_task if resource == "cpu" else request.tres[resource] // request.nodes
        step = []
        while too_many - fitting > 1:
            option, tres = _lowered(request, resource, middle := (fitting + too_many) // 2)
            by_cpu = 0 if resource == "mem" else request.mib_per_cpu
            if (billed := replace(request, tres=tres, mib_per_cpu=by_cpu).billed_for_whole_cores) <= room:
                fitting, step = middle, [Next.FIT_BILLING(options=option, amount=words.amount(billed, "billing"))]
            else:
                too_many = middle
        if step:
            return step
    return [
        Next.FIT_OTHER_LIMIT(
            amount=f"fewer CPUs, GPUs or nodes, or less memory, for at most {words.amount(room, 'billing')}"
        )
    ]
