"""What slurmkit says in one place, in the terms of tests/shapes.py. Also runs inside the lab, as part of `probe`."""

from slurmkit.context.allocation import read_allocation
from slurmkit.sizing.cpus import count_cpus
from slurmkit.sizing.explain import explain_place
from slurmkit.sizing.memory import memory_share


def facts_of(place):
    explanation = explain_place(place)
    job = read_allocation(place.own)
    return {
        "cpus": count_cpus(place),
        "cores": count_cpus(place, physical=True),
        "mib": explanation.memory_bytes / 2**20,
        "share_mib": memory_share(place) / 2**20,
        "gpus": explanation.gpus,
        "context": explanation.context,
        "nodes": job and " ".join(f"{name}:{cpus}" for name, cpus in job.nodes.items()),
        "warnings": [warning.kind for warning in explanation.warnings],
        "sources": {f"{source.resource}.{source.name}": source.value for source in explanation.sources},
        "native": explanation.native,
    }


def assert_right(reports, right):
    assert reports
    for fact, value in right.items():
        reported = [tuple(report[fact]) if fact == "warnings" else report[fact] for report in reports]
        expected = value if isinstance(value, list) else [value] * len(reports)
        assert sorted(reported) == expected, (fact, [report["sources"] for report in reports])
