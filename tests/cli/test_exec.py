"""slurmkit exec outside Slurm. tests/cluster/test_usage.py runs it in jobs, on four releases of Python."""

import os
import signal
import subprocess
import sys

import pytest

from slurmkit.context.thread_variables import CPU_COUNTS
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
        *("3", ",".join(["LOKY_MAX_CPU_COUNT", *CPU_COUNTS, "JULIA"])),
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


def test_only_counts_that_can_but_lower_are_set_by_default():
    added = variables("--", SLURMKIT_CPUS="3").items() - variables("--", SLURMKIT_CPUS="4").items()
    assert {name for name, _ in added if not name.startswith("SLURMKIT")} == {
        *("PYTHON_CPU_COUNT", "LOKY_MAX_CPU_COUNT", "GOMAXPROCS", "RAYON_NUM_THREADS"),
        *("JULIA_CPU_THREADS", "R_PARALLELLY_AVAILABLECORES_MAX"),
    }


def test_a_runtimes_option_joins_the_users_and_a_child_gets_its_own():
    users = {"JAVA_TOOL_OPTIONS": "-Xmx1g -Da=b,c", "MC_CORES": "9", "GNUMAKEFLAGS": "--jobs=2"}
    parent = variables("--runtime=java,R", "--runtime=make", "--", SLURMKIT_CPUS="8", **users)
    child = variables("--", **parent | {"SLURMKIT_CPUS": "2"})
    assert [child[name] for name in (*users, "R_DATATABLE_NUM_THREADS")] == [
        *("-XX:ActiveProcessorCount=2 -Xmx1g -Da=b,c", "9", "-j2 --jobs=2", "2")
    ]
    assert "export JAVA_TOOL_OPTIONS='-Xmx1g -Da=b,c'\n" in run_slurmkit("env", "--clean", env=child).stdout
    assert "none of cargo" in run_slurmkit("exec", "--runtime=perl", "true").stderr


def test_a_limit_for_the_whole_script_does_not_outlast_a_smaller_task():
    found = variables("--", SLURMKIT_CPUS="2", SLURMKIT_THREADS_SET="8", GOMAXPROCS="8")
    assert found["GOMAXPROCS"] == "2"
    assert variables("--limit-threads", "--", SLURMKIT_CPUS="3", OMP_NUM_THREADS="1")["GOMAXPROCS"] == "3"


@pytest.mark.parametrize(
    ("users", "options"), [("-kj1", "-j8 -kj1"), ("-- A=1", "-j8 -- A=1"), ("-I /x-j", "-j8 -I /x-j"), ("k", "k")]
)
def test_the_users_options_for_make_have_the_last_word(users, options):
    assert variables("--runtime=make", "--", SLURMKIT_CPUS="8", GNUMAKEFLAGS=users)["GNUMAKEFLAGS"] == options


def test_a_child_gets_its_own_count_among_options_that_were_added_and_in_place_of_a_higher_limit():
    parent = variables("--runtime=make", "--limit-threads", "--", SLURMKIT_CPUS="8")
    child = variables("--", **parent | {"SLURMKIT_CPUS": "2", "GNUMAKEFLAGS": "-s -j8 -k"})
    assert (child["GNUMAKEFLAGS"], child["OMP_NUM_THREADS"]) == ("-j2 -s -k", "2")
