"""A controller that has no room for as many jobs as the pool wants."""

import pytest

from tests.cluster import harness
from tests.cluster.test_pool import TIMEOUT

pytestmark = pytest.mark.cluster
SETUP = r"printf 'MaxJobCount=4\nMinJobAge=2\n' >>/etc/slurm/slurm.conf"
DRIVER = """import logging, os, subprocess, slurmkit

class MakeRoom(logging.Handler):
    def emit(self, record):
        print(record.getMessage())
        subprocess.run(["scancel", "--name=filler"])

logging.getLogger("slurmkit").addHandler(MakeRoom())
with slurmkit.Executor(16, where="jobs") as pool:
    print(sum(pool.map(abs, range(100))))
"""


def run_driver(version, before=""):
    with harness.start(version, "wide", SETUP) as cluster:
        return cluster.run(f"{before}\npython {cluster.write('driver.py', DRIVER)}", timeout=TIMEOUT).stdout


@pytest.mark.parametrize("version", ["20.11", "22.05", "26.05"])
def test_the_pool_makes_do_with_fewer_workers(version):
    assert run_driver(version) == "4950\n"


def test_a_full_queue_is_waited_out():
    """On one release only: the controller makes room just once a minute."""
    fill = "sbatch -Q -J filler --array=0-2 -o /dev/null --wrap 'sleep 900'"
    warning, total = run_driver("24.11", fill).splitlines()
    assert "waiting until Slurm accepts" in warning and "temporarily unable" in warning
    assert total == "4950"
