import os
import re

import pytest
from hypothesis import HealthCheck, settings

from slurmkit.context import here
from slurmkit.context.clean_env import job_variables
from slurmkit.context.thread_variables import THREAD_VARIABLES
from slurmkit.notation.srun_variables import OPTION_OF_VARIABLE
from tests.cluster.harness import VERSIONS, why_no_lab

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=200, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--pyslurm-wheel", metavar="FILE", help="a pyslurm wheel built for the lab's Slurm 24.11")
    parser.addoption("--full-vm", action="store_true", help="run every VM test on every Slurm version")
    parser.addoption("--named-releases", action="store_true", help="run a test only on the releases that it names")
    parser.addoption("--record", action="store_true", help="rewrite tests/fixtures from real jobs")


def release_of(item):
    found = re.search(r"\d\d\.\d\d", item.name) if item.get_closest_marker("cluster") else None
    return found[0] if found else ""


def on_other_releases(items):
    """The tests that also run on a release which their `releases` mark names."""
    names = {item.nodeid for item in items}
    for item in items:
        if (release := release_of(item)) not in VERSIONS or item.get_closest_marker("vm"):
            continue
        if not (mark := item.get_closest_marker("releases")):
            raise pytest.UsageError(f"{item.nodeid} runs on several releases, so it needs pytest.mark.releases")
        if release not in mark.args and any(item.nodeid.replace(release, named) in names for named in mark.args):
            yield item


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    left_out = set(on_other_releases(items)) if config.getoption("--named-releases") else set()
    for item in items:
        # Tests that share a cluster stay in one process.
        item.add_marker(pytest.mark.xdist_group(f"{item.module.__name__}-{release_of(item)}"))
        if not config.getoption("--full-vm") and any(not mark.kwargs.get("quick") for mark in item.iter_markers("vm")):
            left_out.add(item)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
    items.sort(key=lambda item: (not item.get_closest_marker("slow"), not item.get_closest_marker("cluster")))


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
