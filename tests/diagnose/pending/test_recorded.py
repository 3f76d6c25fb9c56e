"""The verdicts on pending jobs, from what each release printed in tests/cluster/test_why_verdicts.py."""

import functools

import pytest

from tests.cluster.asking_why import check_verdict
from tests.cluster.harness import VERSIONS
from tests.cluster.test_why_verdicts import PENDING, VERDICTS
from tests.diagnose.pending.recorded import verdict_of
from tests.slurm import captures

load = functools.cache(captures.load)


@pytest.mark.parametrize("name", PENDING)
@pytest.mark.parametrize("version", VERSIONS)
def test_verdict(monkeypatch, version, name):
    recorded = load(version, "pending")
    ids, scene = recorded["ids"], recorded["scenes"][name]
    check_verdict(verdict_of(monkeypatch, ids[name], scene["printed"].__getitem__, scene["time"]), ids, *VERDICTS[name])
