"""slurmkit exec outside Slurm. tests/cluster/test_usage.py runs it in jobs, on four releases of Python."""

import os
import signal
import subprocess
import sys

import pytest

from tests.command import run_slurmkit

COUNTS = """import concurrent.futures, multiprocessing, os, pickle
with multiprocessing.Pool() as pool:
    print(os.cpu_count(), len(multiprocessing.active_children()), pool.apply(os.cpu_count))"""


def variables(*arguments, **environ):
    done = run_slurmkit("exec", *arguments, "env", "-0", env=os.environ | environ)
    return dict(item.split("=", 1) for item in done.stdout.split("\0") if item)


@pytest.mark.parametrize(("share", "expected"), [("5", "5 5 5\n"), ("1", "2 2 2\n")])
def test_an_unmodified_pool_has_the_share(share, expected):
    done = run_slurmkit("exec", "--", sys.executable, "-c", COUNTS, env=os.environ | {"SLURMKIT_CPUS": share})
    assert (done.stdout, done.stderr) == (expected, "")


def test_the_sites_own_sitecustomize_runs_once_and_is_the_one_imported(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os\nprint('site', os.cpu_count())\nMINE = 1")
    program = "import sitecustomize, sys; print(sitecustomize.MINE, [p for p in sys.path if p.endswith('startup')])"
    twice = [sys.executable, "-m", "slurmkit", "exec", "--", sys.executable, "-c", program]
    done = run_slurmkit("exec", "--", *twice, env=os.environ | {"SLURMKIT_CPUS": "7", "PYTHONPATH": str(tmp_path)})
    assert (done.stdout.splitlines()[-1], done.stdout.count("site 7"), done.stderr) == ("1 []", 2, "")


def test_a_broken_sitecustomize_is_still_reported(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import no_such_module")
    done = run_slurmkit("exec", "--", sys.executable, "-c", "", env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert done.stderr.count("No module named 'no_such_module'") == 2  # once for slurmkit itself


def test_the_users_values_stay_and_a_parents_do_not():
    parent = {"SLURMKIT_TASK_CPUS": "8", "SLURMKIT_TASK_VARIABLES": "LOKY_MAX_CPU_COUNT,PYTHON_CPU_COUNT,JULIA"}
    found = variables("--", SLURMKIT_CPUS="3", LOKY_MAX_CPU_COUNT="8", PYTHON_CPU_COUNT="5", JULIA="8", **parent)
    assert [found[name] for name in (*parent, "LOKY_MAX_CPU_COUNT", "PYTHON_CPU_COUNT", "JULIA")] == [
        *("3", "LOKY_MAX_CPU_COUNT,JULIA"),
        *("3", "5", "3"),
    ]


@pytest.mark.parametrize(("options", "threads"), [([], None), (["--limit-threads"], "3"), (["--threads", "1"], "1")])
def test_threads_are_limited_only_on_request(options, threads):
    assert variables(*options, "--", SLURMKIT_CPUS="3").get("OMP_NUM_THREADS") == threads


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_nothing_of_python_leaks_into_the_command():
    plain = {"PATH": os.environ["PATH"], "ODD": "a\udcff=\nb"}
    argv = [sys.executable, "-m", "slurmkit", "exec", "--", "sh", "-c", 'printf %s "$LC_CTYPE$ODD"; kill -PIPE $$']
    done = subprocess.run(argv, env=plain, capture_output=True, timeout=60, check=False)
    assert (done.stdout, done.returncode) == (b"a\xff=\nb", -signal.SIGPIPE)


def test_it_becomes_the_command(tmp_path):
    argv = [sys.executable, "-m", "slurmkit", "exec", "sh", "-c", 'echo $$ "$@"; exit 9', "sh", "--threads", "--", "-h"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as process:
        assert (process.stdout.read(), process.wait()) == (f"{process.pid} --threads -- -h\n", 9)
    assert [run_slurmkit("exec", "--", *words).returncode for words in (["no-such"], [tmp_path])] == [127, 126]
    assert "Missing argument" in run_slurmkit("exec", "--").stderr
