"""The public calls, on this machine."""

import os
import subprocess
import sys

import numpy
import pytest
import threadpoolctl

import slurmkit
from slurmkit.context.thread_variables import THREAD_VARIABLES


def test_every_public_name_loads():
    assert all(callable(getattr(slurmkit, name)) for name in slurmkit.__all__)


@pytest.mark.parametrize("code", ["slurmkit.cpus()", "import slurmkit.cli.cpus"])
def test_cpus_loads_nothing_heavy_and_starts_no_process(code):
    script = f"""
import os, sys
before, events = set(sys.modules), set()
sys.addaudithook(lambda event, _: events.add(event))
import slurmkit; {code}
print(*(set(sys.modules) - before))
print(*(event for event in events if event.startswith(("subprocess", "socket", "os.exec", "os.fork", "os.system"))))
"""
    # -S, so that what a .pth file has imported does not hide what slurmkit imports.
    job = {"SLURM_JOB_ID": "1", "SLURM_JOB_CPUS_PER_NODE": "4,2", "SLURM_JOB_NODELIST": "a,b", "SLURMD_NODENAME": "b"}
    path = os.pathsep.join([os.path.dirname(slurmkit.__path__[0]), *sys.path])
    loaded = subprocess.check_output([sys.executable, "-S", "-c", script], env=os.environ | job | {"PYTHONPATH": path})
    assert {name for name in loaded.decode().split() if "slurmkit" not in name} <= {"_cffi_backend"}


def test_cpus_reads_afresh_and_survives_a_fault(monkeypatch):
    os.environ["SLURMKIT_CPUS"] = "5"
    assert slurmkit.cpus() == 5
    os.environ["SLURMKIT_CPUS"] = "6"
    assert slurmkit.cpus(physical=True) == 6
    monkeypatch.setattr("slurmkit.context.Host", None)
    assert slurmkit.cpus() == 1


def test_the_twin_can_be_chosen():
    os.environ["SLURMKIT_NATIVE"] = "0"
    assert slurmkit.explain().native is False


@pytest.fixture
def job_of_8_cpus_and_1000_mib():
    os.environ.update(SLURMKIT_CPUS="8", SLURM_JOB_ID="1", SLURMD_NODENAME="n1", SLURM_MEM_PER_NODE="1000")


@pytest.mark.usefixtures("job_of_8_cpus_and_1000_mib")
class TestWorkers:
    @pytest.mark.parametrize(
        ("arguments", "count"),
        [
            ({}, 8),
            ({"threads_per_worker": numpy.int64(3)}, 2),
            ({"threads_per_worker": 2, "reserve_cpus": 1}, 3),
            ({"memory_per_worker": "300M"}, 3),
            ({"memory_per_worker": "1M", "reserve_cpus": 2}, 6),
        ],
    )
    def test_fit(self, arguments, count):
        assert slurmkit.workers(**arguments) == count

    @pytest.mark.parametrize("arguments", [{"threads_per_worker": 9}, {"reserve_cpus": 8}, {"memory_per_worker": "1G"}])
    def test_one_with_a_warning_if_none_fits(self, arguments):
        with pytest.warns(RuntimeWarning, match="no worker fits.*Ask Slurm for more"):
            assert slurmkit.workers(**arguments) == 1

    @pytest.mark.parametrize(
        ("name", "value"),
        [
            *(("threads_per_worker", value) for value in (0, 1.5, "2", True, None)),
            ("reserve_cpus", -1),
            *(("memory_per_worker", value) for value in ("2 bananas", 2048, 0)),
        ],
    )
    def test_a_bad_argument_is_named(self, name, value):
        with pytest.raises(slurmkit.SlurmkitError, match=f"^{name}="):
            slurmkit.workers(**{name: value})


@pytest.mark.usefixtures("job_of_8_cpus_and_1000_mib")
class TestLimitThreads:
    @pytest.fixture(autouse=True)
    def restore_libraries(self):
        with threadpoolctl.threadpool_limits(2):
            yield

    @staticmethod
    def loaded():
        return {library["num_threads"] for library in threadpoolctl.threadpool_info()}

    def test_a_block_limits_loaded_libraries_and_restores_everything(self):
        os.environ["OMP_NUM_THREADS"] = "3"
        before = dict(os.environ)
        with pytest.raises(KeyError), slurmkit.limit_threads(1):
            assert {os.environ[name] for name in THREAD_VARIABLES} == {"1"}
            assert self.loaded() == {1}
            raise KeyError
        assert dict(os.environ) == before and self.loaded() == {2}

    def test_the_users_lower_limits_are_kept_whole(self):
        os.environ.update(OMP_NUM_THREADS="4", OPENBLAS_NUM_THREADS="1", POLARS_MAX_THREADS="64")
        slurmkit.limit_threads()
        assert [os.environ[f"{name}_NUM_THREADS"] for name in ("OMP", "OPENBLAS", "MKL")] == ["4", "1", "4"]
        assert os.environ["POLARS_MAX_THREADS"] == "4"

    def test_our_own_limit_does_not_bind_the_next_job(self):
        slurmkit.limit_threads(2)
        assert not set(THREAD_VARIABLES) & set(slurmkit.clean_env())
        slurmkit.limit_threads()
        assert os.environ["OMP_NUM_THREADS"] == "8"

    def test_a_bad_count_changes_nothing(self):
        with pytest.raises(slurmkit.SlurmkitError, match=r"^n=0"):
            slurmkit.limit_threads(0)
        assert "OMP_NUM_THREADS" not in os.environ
