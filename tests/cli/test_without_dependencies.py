"""slurmkit as `pip install --no-deps` leaves it."""

import os
import shutil
import subprocess
import sys

import pytest

import slurmkit
from tests.sizing.test_ranks import task

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, psutil counts the cores")
FOR_JOB_SCRIPTS = """cpus() memory() gpus() workers() allocation() explain() limit_threads(1) clean_env() ranks()
    time_left() superseded() expand_hostlist('n[1-2]') parse_cpus_per_node('2(x2)') cpus(physical=True) requeue"""


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    shutil.copytree(slurmkit.__path__[0], folder / "slurmkit")

    def run(*words, **variables):
        argv, env = [sys.executable, "-S", *words], os.environ | {"PYTHONPATH": ""} | variables
        return subprocess.run(argv, cwd=folder, env=env, capture_output=True, text=True, timeout=120, check=False)

    return run


def test_the_functions_for_job_scripts(bare):
    calls = ", ".join(f"slurmkit.{call}" for call in FOR_JOB_SCRIPTS.split())
    done = bare("-c", f"import slurmkit; print([{calls}][0])")
    assert (done.stdout, done.stderr) == (f"{slurmkit.cpus()}\n", "")


@pytest.mark.parametrize(
    ("words", "printed"),
    [
        ("cpus", "7"),
        ("exec printenv GOMAXPROCS", "7"),
        ("exec --threads=3 --runtime make,R --runtime=java -- printenv GNUMAKEFLAGS", "-j3"),
        ("exec --distributed --check --check-timeout 9 printenv WORLD_SIZE", "1"),
    ],
)
def test_cpus_and_exec(bare, words, printed):
    done = bare("-m", "slurmkit", *words.split(), SLURMKIT_CPUS="7")
    assert (done.stdout, done.stderr) == (f"{printed}\n", "")


def test_exec_says_what_is_wrong(bare):
    assert "rank 9 does not fit" in bare("-m", "slurmkit", "exec", "--distributed", "true", **task(RANK=9)).stderr
    assert bare("-m", "slurmkit", "exec", "no-such-program").returncode == 127


def test_anything_else_says_what_to_install(bare):
    done = bare("-m", "slurmkit", "lint", "job.sh")
    assert done.returncode == 2 and done.stderr.count("\n") == 1 and "needs the package click" in done.stderr
    assert "`pip install .`" in bare("-c", "import slurmkit; slurmkit.Executor()").stderr.splitlines()[-1]


def test_a_library_that_cannot_be_resized_is_named():
    program = "import sys, numpy, slurmkit; sys.modules['threadpoolctl'] = None; slurmkit.limit_threads(1)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "blas" in done.stderr and "keeps its threads" in done.stderr
