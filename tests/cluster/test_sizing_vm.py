"""Every shape on a real kernel with 16 CPUs, at a site that confines jobs and at one that does not."""

import contextlib

import pytest

from tests import replay
from tests.cluster import harness
from tests.cluster.probing import SSH_INTO_JOBS, run_probes, start_probed
from tests.facts import assert_right
from tests.shapes import CONFINED, SHAPES, UNCONFINED

pytestmark = pytest.mark.cluster

QUICK = {
    ("26.05", CONFINED): {"batch-c4", "batch-cleaned-env", "ssh-into-job", "step-own-memory", "open-mpi-bound"},
    ("20.11", CONFINED): {"batch-cleaned-env", "step-own-memory"},
}


@pytest.fixture(scope="module")
def site(request):
    """Boots the VM for (version, site), after it has stopped the one before."""
    with contextlib.ExitStack() as stack:
        running = {}

        def switch_to(version, name):
            if (version, name) not in running:
                stack.close()
                running.clear()
                setup = SSH_INTO_JOBS if name == CONFINED else harness.UNCONFINED
                running[version, name] = stack.enter_context(start_probed(version, harness.VM_KIND[version], setup))
            return running[version, name]

        yield switch_to


def cases():
    for version in reversed(harness.VERSIONS):
        for name in (CONFINED, UNCONFINED):
            for shape in (shape for shape in SHAPES if name in shape.sites):
                quick = pytest.mark.vm(quick=shape.name in QUICK.get((version, name), ()))
                yield pytest.param(version, name, shape, marks=quick, id=f"{version}-{name}-{shape.name}")


@pytest.mark.parametrize(("version", "name", "shape"), list(cases()))
def test_shape(site, request, version, name, shape):
    results = run_probes(site(version, name), shape.submission, shape.body)
    if request.config.getoption("--record"):
        replay.store(version, name, shape.name, [result["capture"] for result in results])
    reports = [result["facts"] for result in results]
    assert_right(reports, shape.right_on(version, name) | {"native": True})
    if name == CONFINED and "mib" in shape.right and shape.name != "batch-container":
        assert all(report["sources"]["memory_bytes.cgroup"] == report["mib"] * 2**20 for report in reports)
