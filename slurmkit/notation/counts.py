"""Counts per node, as in SLURM_JOB_CPUS_PER_NODE and SLURM_STEP_TASKS_PER_NODE: `72(x2),36`."""

from slurmkit.notation import MOST_NODES, bad_value, whole_number


def parse_runs(text: str) -> list[tuple[int, int]]:
    """Return (count, nodes in a row with that count) for each item."""
    if not isinstance(text, str):
        raise bad_value(text, "is not a count per node; give text such as '72(x2),36'")
    runs = []
    for item in text.split(","):
        digits, repeated, rest = item.strip().partition("(x")
        count = whole_number(digits)
        nodes = (whole_number(rest[:-1]) if rest.endswith(")") else None) if repeated else 1
        if count is None or not nodes:
            raise bad_value(text, "is not a count per node; write it like '72(x2),36'")
        runs.append((count, nodes))
    if sum(nodes for _, nodes in runs) > MOST_NODES:
        raise bad_value(text, f"stands for more than {MOST_NODES} nodes; check the number after 'x'")
    return runs


def parse_cpus_per_node(text: str) -> list[int]:
    """Expand `"72(x2),36"` to `[72, 72, 36]`, in the order of the job's node list."""
    return [count for count, nodes in parse_runs(text) for _ in range(nodes)]
