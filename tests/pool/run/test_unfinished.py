"""Runs that stop with lines left, and `--status`."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.command import run_slurmkit

TODO = Path("todo")


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def journals(*options):
    return json.loads(run_slurmkit("run", "--status", "--json", *options, TODO).stdout)["journals"]


def test_a_line_that_exits_with_75_has_neither_failed_nor_finished():
    TODO.write_text("test -e again || exit 75; echo first\necho second\n")
    done = run_slurmkit("run", "-j1", "--halt-after=1", "--json", TODO)
    report = json.loads(done.stdout)
    assert (done.returncode, report["unfinished"], report["failures"], report["succeeded"]) == (75, [1], [], 1)
    assert "1 of 2 lines did not finish (line 1)" in run_slurmkit("run", "--resume", TODO).stderr
    Path("again").touch()
    done = run_slurmkit("run", "--resume", TODO)
    assert (done.returncode, done.stdout) == (0, "first\n")


def test_status_reads_a_run_that_is_under_way_and_sigterm_leaves_a_count():
    TODO.write_text("true\nexit 3\nexit 75\nsleep 600\ntrue\n")
    argv = [sys.executable, "-m", "slurmkit", "run", "-j1", "--retries=0", TODO]
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True) as process:
        try:
            limit = time.monotonic() + 60
            while "unfinished" not in (status := run_slurmkit("run", "--status", TODO).stdout):
                assert time.monotonic() < limit
        finally:
            process.terminate()
        assert process.stderr.read().endswith("stopped with 1 done, 1 failed, 3 left\n")
    assert process.returncode == -signal.SIGTERM
    assert status.startswith("todo.journal: 1 of 5 lines done, 4 left; last changed 0:00:")
    assert status.endswith("  1 failed: line 2\n  1 unfinished: line 3\n")


def test_status_follows_a_line_that_has_moved_and_lists_the_tasks_of_an_array():
    TODO.write_text("test $SLURM_ARRAY_TASK_ID = 2\n")
    for task in ("10", "2"):
        run_slurmkit("run", TODO, env={**os.environ, "SLURM_ARRAY_TASK_ID": task})
    TODO.write_text(f"echo new\n{TODO.read_text()}")
    assert [(each["array_task"], each["left"], each["failed"]) for each in journals()] == [(2, 1, []), (10, 2, [2])]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--status todo", "there is no journal todo.journal"),
        ("--status -", "--status needs the run's --journal"),
        ("--requeue -", "--requeue needs --journal"),
        ("--requeue --journal /dev/null todo", "--requeue needs a journal"),
    ],
)
def test_these_need_a_journal(arguments, cause):
    TODO.write_text("touch ran\n")
    done = run_slurmkit("run", *arguments.split(), input="touch ran\n")
    assert done.returncode == 2 and cause in done.stderr and os.listdir() == ["todo"]


def test_outside_a_job_requeue_says_so_and_resumes():
    TODO.write_text("echo once\n")
    first, second = (run_slurmkit("run", "--requeue", TODO) for _ in range(2))
    assert (first.stdout, second.stdout) == ("once\n", "") and "--requeue has no effect" in first.stderr
