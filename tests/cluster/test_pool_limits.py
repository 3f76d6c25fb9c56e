"""A controller that has no room for more jobs."""

import pytest

from tests.cluster import harness
from tests.cluster.test_pool import TIMEOUT, VERSIONS

pytestmark = pytest.mark.cluster
SETUP = r"printf 'MaxJobCount=4\nMinJobAge=2\n' >>/etc/slurm/slurm.conf"
DRIVER = """import logging, os, subprocess, slurmkit

class MakeRoom(logging.Handler):
    def emit(self, record):
        print(record.getMessage())
        subprocess.run(["scancel", "--name=filler"])

logging.getLogger("slurmkit").addHandler(MakeRoom())
subprocess.run("sbatch -Q -J filler --array=0-2 -o /dev/null --wrap 'sleep 900'", shell=True, check=True)
with slurmkit.Executor(16, where="jobs") as pool:
    print(sum(pool.map(abs, range(100))))
"""


@pytest.mark.parametrize("version", VERSIONS)
def test_a_full_queue_is_waited_out_with_fewer_workers(version):
    with harness.start(version, "wide", SETUP) as cluster:
        done = cluster.run(f"python {cluster.write('driver.py', DRIVER)}", timeout=TIMEOUT)
    warning, total = done.stdout.splitlines()
    assert "waiting until Slurm accepts" in warning and "temporarily unable" in warning
    assert total == "4950"
