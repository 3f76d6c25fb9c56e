"""When the clock asks the controller, and what it says in between. tests/cluster/test_time_limits.py has real Slurm."""

import math
import os
import time
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

import slurmkit
from slurmkit.context import here
from slurmkit.errors import SlurmTimeoutError
from slurmkit.model.job import Job
from slurmkit.notation.times import NO_LIMIT_SECONDS, from_epoch
from slurmkit.slurm.time_left import NOTICE_SECONDS, JobClock, seconds_left
from tests.command import run_slurmkit

START = 1_000_000


class Simulation:
    """A job's record and the time, for a real clock."""

    def __init__(self, monkeypatch, minutes):
        self.now, self.end, self.questions, self.is_down = START + 2.5, START + 60 * minutes, 0, False
        monkeypatch.setattr(time, "time", lambda: self.now)
        self.clock = JobClock(here(), self, lambda: self.now - START)

    def parts(self):
        self.questions += 1
        if self.is_down:
            raise SlurmTimeoutError("scontrol did not answer")
        return [job(self.end - START)]

    def loop(self, seconds, step=0.5):
        for _ in range(int(seconds / step)):
            self.now += step
            left = self.clock.read()
        return left


def job(seconds, **fields):
    times = {"start_time": from_epoch(START), "end_time": from_epoch(START + seconds)}
    return Job(1, **{"state": "RUNNING", "time_limit": timedelta(seconds=seconds), **times, **fields})


@pytest.mark.parametrize("step", [0.5, 7])
def test_an_hour_of_iterations_asks_about_once_a_minute(monkeypatch, step):
    simulation = Simulation(monkeypatch, 240)
    assert simulation.loop(3600, step) == simulation.end - simulation.now
    assert 60 <= simulation.questions <= 63


@given(st.integers(1, 20), st.integers(16, 60))
def test_a_cut_is_seen_before_the_new_end(minutes, seconds_before):
    with pytest.MonkeyPatch.context() as monkeypatch:
        simulation = Simulation(monkeypatch, 600)
        simulation.loop(max(60 * minutes - seconds_before - 2.5, 0.5))
        simulation.end = START + 60 * minutes
        assert simulation.loop(simulation.end - NOTICE_SECONDS - simulation.now) == NOTICE_SECONDS


def test_the_first_call_after_a_suspension_is_right(monkeypatch):
    simulation = Simulation(monkeypatch, 240)
    before = simulation.loop(5)
    for _ in range(3):
        simulation.now, simulation.end = simulation.now + 4, simulation.end + 4
        assert simulation.clock.read() == before


def test_without_the_controller_it_counts_down_and_says_once_that_it_is_unsure(monkeypatch, caplog):
    simulation = Simulation(monkeypatch, 240)
    simulation.loop(1)
    simulation.is_down = True
    assert simulation.loop(600) == simulation.end - simulation.now
    assert caplog.text.count("unsure") == 1 and simulation.questions <= 12


@pytest.mark.parametrize(
    ("parts", "left"),
    [
        ([job(NO_LIMIT_SECONDS, time_limit=None)], math.inf),
        ([job(NO_LIMIT_SECONDS)], math.inf),  # as Slurm shows some jobs that asked for no limit
        ([job(130, time_limit=None)], 30),  # in a preemption's grace time
        ([job(60, state="SUSPENDED", elapsed=timedelta(seconds=20))], 40),
        ([job(600), job(300), job(60, state="TIMEOUT")], 200),
        ([job(600, state="COMPLETING")], 0),
    ],
)
def test_seconds_left(parts, left):
    assert seconds_left(parts, START + 100) == left


def test_without_scontrol_only_the_variable_can_tell():
    env = {**os.environ, "PATH": "/nowhere", "SLURM_JOB_ID": "7"}
    refused = run_slurmkit("time-left", env=env)
    assert (refused.returncode, refused.stdout) == (2, "") and "scontrol is not on PATH" in refused.stderr
    unsure = run_slurmkit("time-left", env=env | {"SLURM_JOB_END_TIME": str(int(time.time()) + 600)})
    assert 540 < int(unsure.stdout) < 600 and "unsure" in unsure.stderr


def test_outside_a_job():
    assert slurmkit.time_left() is None and run_slurmkit("time-left").returncode == 1
    with pytest.raises(slurmkit.SlurmkitError, match="in no Slurm job"):
        slurmkit.requeue()
