"""The step model, replayed from the pairs of steps that tests/cluster/test_step_model.py ran."""

import dataclasses
import sys

import pytest

from slurmkit.diagnose.steps import explain_steps
from slurmkit.model.job import NodeLayout, Step
from slurmkit.notation.releases import NEWEST
from slurmkit.usage.live.probe import Srun
from tests.cluster.harness import VERSIONS
from tests.slurm import captures
from tests.usage import machines


@pytest.mark.parametrize("version", VERSIONS)
def test_steps_and_lint_agree_with_what_slurm_did(version):
    pairs = captures.load(version, "step-pairs")
    assert [fault for pair in pairs for fault in captures.disagreements(version, pair)] == []
    # On one node nothing is left to Slurm's choice, so there lint must find every step that waits.
    waits = [pair for pair in pairs if pair["outcome"] == "waits" and pair["job"].startswith("-N1")]
    assert waits and all(captures.lint_says_blocked(version, pair) for pair in waits)


def calls_to_explain(size, farm):
    """A count of calls, which unlike a time is the same on every run."""
    nodes = tuple(f"n{number}" for number in range(size))
    layout = dict.fromkeys(nodes, NodeLayout((0, 1), 2**30, "gpu:1(IDX:0)"))
    job = dataclasses.replace(machines.job(nodes=nodes), layout=layout, total_cpus=2 * size)
    parts = [(node,) for node in nodes] if farm else [nodes]
    running = [Step(str(n), "a", part, 2 * len(part), len(part), "unreadable", n) for n, part in enumerate(parts)]
    waiting = [Step(None, None, (), None, None, "login", pid) for pid in range(1, 4)]
    sruns = {("login", step.srun_pid): Srun(["srun", "-N1", "b"], {}) for step in waiting}
    calls = []
    sys.setprofile(lambda *_: calls.append(None))
    try:
        report = explain_steps(job, running + waiting, sruns, NEWEST)
    finally:
        sys.setprofile(None)
    assert [(one.short_of, len(one.held_by)) for one in report.waiting] == [(["cpus", "gpus"], len(parts))] * 3
    return len(calls)


@pytest.mark.parametrize("farm", [False, True], ids=["one-step", "a-step-a-node"])
def test_ten_times_the_nodes_cost_ten_times_the_work(farm):
    assert calls_to_explain(1000, farm) <= 10 * calls_to_explain(100, farm)
