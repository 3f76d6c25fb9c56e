"""Every shape on every Slurm version, replayed from what real jobs saw in the VM."""

import functools

import pytest

from tests import replay
from tests.cluster.harness import VERSIONS
from tests.facts import assert_right, facts_of
from tests.shapes import SHAPES

load = functools.cache(replay.load)
CASES = [
    pytest.param(version, site, shape, id=f"{version}-{site}-{shape.name}")
    for version in VERSIONS
    for shape in SHAPES
    for site in shape.sites
]


@pytest.mark.parametrize(("version", "site", "shape"), CASES)
def test_captured_shape(tmp_path, version, site, shape):
    places = [replay.place_of(tmp_path / str(i), c, None) for i, c in enumerate(load(version, site)[shape.name])]
    assert_right([facts_of(place) for place in places], shape.right_on(version, site))
    for place in places:
        twin = replay.FileHost(place.host.root, {}, 16, native=False)
        assert twin.cgroup_limits(0, 2) == place.host.cgroup_limits(0, 2)
