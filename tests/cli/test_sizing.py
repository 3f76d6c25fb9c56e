import json
import os
import re
import subprocess
import sys

import pytest

import slurmkit
from slurmkit.cli.group import COMMANDS
from tests.command import run_slurmkit


@pytest.mark.parametrize("command", ["cpus", "memory", "gpus", "workers"])
def test_counts_are_one_integer(command):
    done = run_slurmkit(command)
    assert (done.returncode, done.stdout, done.stderr) == (0, f"{getattr(slurmkit, command)()}\n", "")


def test_explain_is_the_default_and_has_json():
    assert run_slurmkit().stdout == run_slurmkit("explain").stdout == f"{slurmkit.explain()}\n"
    report = json.loads(run_slurmkit("explain", "--json").stdout)
    assert report == slurmkit.explain().to_dict()
    assert {"cpus", "memory_bytes", "gpus", "context", "sources", "warnings", "native"} <= set(report)


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_has_an_example(command):
    assert "Example" in run_slurmkit(*command.split(), "--help").stdout


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["workers", "--memory-per-worker", "2 bananas"], "--memory-per-worker='2 bananas'"),
        (["workers", "--threads-per-worker", "0"], "--threads-per-worker"),
        (["env", "--threads", "x"], "--threads"),
        (["cpus", "--job"], "needs the variables of a Slurm job"),
        (["cpus", "--job", "--physical"], "--physical cannot go with --job"),
        (["cpu"], "No such command"),
    ],
)
def test_wrong_use_is_named_and_exits_2(arguments, named):
    done = run_slurmkit(*arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert named in done.stderr and "Traceback" not in done.stderr


def test_remarks_go_to_stderr():
    done = run_slurmkit("workers", "--memory-per-worker", "9P")
    assert (done.returncode, done.stdout) == (0, "1\n") and "no worker fits" in done.stderr
    os.environ["SLURMKIT_CPUS"] = "many"
    assert "SLURMKIT_CPUS='many' was ignored" in run_slurmkit("cpus").stderr


def test_env_prints_only_safe_lines():
    lines = run_slurmkit("env", "--threads=3").stdout.splitlines()
    assert "export GOMAXPROCS=3" in lines and all(re.fullmatch(r"export [A-Z_]+=3", line) for line in lines)
    os.environ.update({"SLURM_X; reboot": "1", "SLURM_JOB_ID": "1"})
    assert run_slurmkit("env", "--clean").stdout == "unset SLURM_JOB_ID\n"


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="no /dev/full")
@pytest.mark.parametrize("command", ["cpus", "explain"])
def test_a_full_disk_gives_no_traceback(command):
    with open("/dev/full", "w") as full:
        argv = [sys.executable, "-m", "slurmkit", command]
        done = subprocess.run(argv, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert done.returncode == 2 and done.stderr.count("\n") == 1


def test_the_help_has_every_command_once_with_its_whole_summary():
    printed = run_slurmkit("--help").stdout.partition("In a job script:")[2]
    assert sorted(re.findall(r"^  (\S+)", printed, re.M)) == sorted(COMMANDS) and "..." not in printed
