"""Several sets of worker jobs under one tracker, with stand-ins for Slurm's commands."""

import time
from types import SimpleNamespace

import pytest

from slurmkit.errors import SlurmCommandError
from slurmkit.model.job import Job
from slurmkit.pool.errors import WorkerStartError
from slurmkit.pool.options import Options
from slurmkit.pool.placements import worker_jobs
from slurmkit.pool.placements.job_set import JobRequest
from slurmkit.pool.placements.job_tracker import JobTracker
from slurmkit.slurm import sbatch, squeue


def until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def test_sets_share_one_squeue_and_one_scancel_and_fail_apart(tmp_path, monkeypatch):
    polls, cancels = [], []

    def submit(words, env):
        if words[-1] == "refused":
            raise SlurmCommandError("no such partition")
        return words[-1]

    def own_jobs(*fields):
        polls.append(fields)
        return {"1_0": Job(1, state="PREEMPTED"), "2_0": Job(2, state="SUSPENDED"), "2_1": Job(3, state="PENDING")}

    monkeypatch.setattr(sbatch, "submit", submit)
    monkeypatch.setattr(sbatch, "cancel", cancels.append)
    monkeypatch.setattr(squeue, "own_jobs", own_jobs)
    monkeypatch.setattr(worker_jobs, "time_limit_of", lambda name: None)
    tracker = JobTracker(SimpleNamespace(path=tmp_path, write=lambda name, data: None), ["true"])
    first, second, refused = (tracker.add_set(JobRequest(Options(linger=0)), name) for name in ("1", "2", "refused"))
    with pytest.raises(WorkerStartError, match="no such partition"):
        until(lambda: refused.resize(1))
    until(lambda: first.resize(1) or first.coming)
    until(lambda: second.resize(2) or second.coming)
    first.on_connected("1_0")
    second.on_connected("2_0")

    lost, suspended = until(lambda: (result := tracker.poll({"1_0", "2_0"})).lost and result)
    assert (list(lost), suspended, len(polls)) == (["1_0"], ["2_0"], 1)
    assert second.resize(0) == ["2_1"]
    first.release("1_0")
    second.release("2_1")
    tracker.cancel_released()
    assert until(lambda: cancels) == [["1_0", "2_1"]]
