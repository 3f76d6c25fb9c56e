"""The oldest Slurm comes with Python 3.9, where the pool is local only."""

import shutil

import pytest

from tests.cluster import harness
from tests.pool import behaviour

pytestmark = pytest.mark.cluster


def test_a_local_pool_works_in_a_job_and_the_others_say_what_they_need():
    with harness.start("20.11") as cluster:
        shutil.copy(behaviour.__file__, cluster.folder)
        printed = cluster.job("sbatch -c2", "python behaviour.py auto", timeout=400)
        refused = cluster.run("echo true | slurmkit run --where jobs -", check=False)
    assert printed.splitlines() == [f"passed {check.__name__}" for check in behaviour.CHECKS]
    assert refused.returncode == 2 and "Python 3.10 or later and the `cluster` extra" in refused.stderr
