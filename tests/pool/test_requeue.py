"""The parts of a requeue that need no Slurm. tests/cluster/test_time_limits.py has the whole."""

import signal
import subprocess
import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import slurmkit
from slurmkit.errors import RequeueError
from slurmkit.pool.driver.deadline import Deadline
from slurmkit.pool.driver.pool import Pool
from slurmkit.pool.options import Options
from slurmkit.pool.requeue.rules import MOST_UNFINISHED_RUNS, Tally, next_mark
from tests.pool.behaviour import wait_until


def test_the_pools_own_warning_reaches_only_the_handlers_of_scripts(tmp_path):
    def work():
        wait = "until [ -e warned ]; do sleep .1; done"
        python = "import signal, time; signal.signal(10, lambda *_: exit(75)); open('c', 'w'); time.sleep(60)"
        commands = [
            ["bash", "-c", f"trap 'touch warned; exit 75' USR1; touch a; {wait}"],
            ["bash", "-c", f"trap : EXIT; touch b; {wait}; sleep 1"],
            [sys.executable, "-c", python],
            ["bash", "-c", f"({wait}; sleep 1) | dd status=progress 2>counts & sleep .5; touch d; wait"],
        ]
        return [each.wait() for each in [subprocess.Popen(command, cwd=tmp_path) for command in commands]]

    with Pool("local", Options(max_workers=1), False) as pool:
        future = pool.submit(work, (), {})
        wait_until(lambda: all((tmp_path / name).exists() for name in "abcd"))
        pool.warn_tasks(signal.SIGUSR1)
        assert future.result(60) == [75, 0, 75, 0]
    assert (tmp_path / "counts").read_text().count("records in") == 1  # dd would print them for USR1 too


def requeues(tallies, may_get_more=False):
    """How many of these runs are requeued, and why the next is not."""
    mark = None
    for count, tally in enumerate(tallies):
        try:
            mark = next_mark(tally, mark, may_get_more, "task")
        except RequeueError as error:
            return count, str(error)
    return len(tallies), ""


@given(st.lists(st.integers(1, 1000), min_size=1))
def test_runs_that_build_on_each_other_go_on(stored):
    tallies = [Tally(sum(stored[: run + 1]), sum(stored[:run]), 1) for run in range(len(stored))]
    assert requeues(tallies) == (len(stored), "")


@pytest.mark.parametrize("stable", [0, 100])
def test_more_new_results_in_each_run_are_no_progress_if_none_is_reused(stable):
    count, why = requeues([Tally(stable + 10 + run, stable if run else 0, 1) for run in range(9)])
    assert count == (2 if stable else 1) and "fresh seed" in why


def test_a_program_that_started_late_gets_one_more_run_each_time():
    stalled = [Tally(0, 0, 9), Tally(4, 0, 5), Tally(4, 4, 5), Tally(6, 4, 3), Tally(6, 6, 3), Tally(6, 6, 3)]
    assert requeues(stalled, may_get_more=True)[0] == 5 and requeues(stalled)[0] == 0


def test_tasks_that_never_finish_get_a_few_runs():
    count, why = requeues([Tally(0, 0, 1, 1)] * 99)
    assert count == MOST_UNFINISHED_RUNS and "exited with 75" in why


def wait_until_stuck(deadline):
    limit = time.monotonic() + 60
    while deadline.stuck_since is None:
        assert time.monotonic() < limit
        time.sleep(0.02)


def test_a_task_that_cannot_end_in_time_waits_until_there_is_more():
    deadline = Deadline(on_failure=list)
    with Pool("local", Options(1), progress=False) as pool:
        pool.keep_to(deadline)
        pool.submit(time.sleep, (1.5,), {}).result()
        deadline.at = time.monotonic() + 1.4
        late = pool.submit(time.sleep, (0,), {})
        wait_until_stuck(deadline)
        assert not late.running() and not late.done()
        deadline.at += 600
        late.result(60)


def test_after_the_warning_only_successes_arrive_and_a_halted_pool_can_still_be_broken():
    deadline = Deadline(on_failure=list)
    deadline.withholds_errors = True
    with Pool("local", Options(1), progress=False) as pool:
        pool.keep_to(deadline)
        results = pool.map(lambda n: 6 // n, [[2, 0, 3]], 3, None)
        failed = pool.submit(int, ("x",), {})
        pool.close()
        wait_until_stuck(deadline)
        assert pool.halt().wait(60) and next(results) == 3
        assert (pool.summary().tasks, pool.unfinished, failed.done(), pool.has_closed) == (2, 2, False, False)
        pool.break_with(RequeueError("no further"))
        assert str(failed.exception(60)) == "no further"
        with pytest.raises(RequeueError):
            next(results)


def test_an_exit_with_75_is_withheld_without_a_warning_and_another_is_not():
    deadline = Deadline(on_failure=list)
    with Pool("local", Options(1), progress=False) as pool:
        pool.keep_to(deadline)
        assert pool.submit(sys.exit, (7,), {}).exception(60).code == 7
        unfinished = pool.submit(sys.exit, (75,), {})
        wait_until_stuck(deadline)
        assert pool.halt().wait(60) and deadline.unfinished == 1 and not unfinished.done()
        pool.abort()


def test_requeue_needs_a_journal_and_outside_a_job_only_warns(tmp_path, caplog):
    with pytest.raises(ValueError, match="give journal=PATH"):
        slurmkit.Executor(1, requeue=True)
    with slurmkit.Executor(1, journal=tmp_path / "journal", requeue=True) as pool:
        assert pool.submit(abs, -1).result() == 1
    assert "requeue=True has no effect, as this process is in no Slurm job" in caplog.text
