import os
import re

import pytest
from hypothesis import HealthCheck, settings

from slurmkit.context import here
from slurmkit.context.clean_env import job_variables
from slurmkit.context.thread_variables import THREAD_VARIABLES
from slurmkit.notation.srun_variables import OPTION_OF_VARIABLE
from tests.cluster.harness import why_no_lab

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=200, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--pyslurm-wheel", metavar="FILE", help="a pyslurm wheel built for the lab's Slurm 24.11")
    parser.addoption("--full-vm", action="store_true", help="run every VM test on every Slurm version")
    parser.addoption("--record", action="store_true", help="rewrite tests/fixtures from real jobs")


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    for item in items:
        # Tests that share a cluster stay in one process.
        version = re.search(r"\d\d\.\d\d", item.name) if item.get_closest_marker("cluster") else None
        item.add_marker(pytest.mark.xdist_group(item.module.__name__ + (f"-{version[0]}" if version else "")))
    slow = [item for item in items if any(not mark.kwargs.get("quick") for mark in item.iter_markers("vm"))]
    if not config.getoption("--full-vm"):
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]


def pytest_runtest_setup(item):
    if item.get_closest_marker("cluster") and (reason := why_no_lab()):
        if os.environ.get("CI") == "true":
            pytest.fail(f"CI must test on real Slurm, but {reason}", pytrace=False)
        pytest.skip(f"not tested on real Slurm: {reason}")


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    """Each test starts outside any job, and leaves the environment as it found it."""
    saved = dict(os.environ)
    for name in (*job_variables(here()), *OPTION_OF_VARIABLE, *THREAD_VARIABLES):
        os.environ.pop(name, None)
    yield
    monkeypatch.undo()
    os.environ.clear()
    os.environ.update(saved)
