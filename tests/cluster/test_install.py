"""Every way of installing, outside the checkout, on the oldest and newest Python."""

import json
import subprocess

import pytest

from tests.cluster import harness

pytestmark = pytest.mark.cluster
OLDEST, NEWEST = "20.11", "26.05"
PYTHON = {OLDEST: "3.9", NEWEST: "3.14"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A git repository of the sources, their sdist, and the wheel that Python 3.9 builds from that sdist."""
    folder = tmp_path_factory.mktemp("install")
    harness.copy_sources(folder / "source")
    commit = "git init -q && git add . && git -c user.name=test -c user.email=test@example.org commit -qm sources"
    subprocess.run(commit, shell=True, cwd=folder / "source", check=True)
    harness.prepare(OLDEST)
    build = """set -e
        cp -r source /tmp/source && cd /tmp/source
        /opt/venv/bin/python -c 'import setuptools.build_meta as backend; backend.build_sdist("/job/dist")'
        /opt/venv/bin/pip wheel -q --no-deps -w /job/dist /job/dist/*.tar.gz"""
    harness.run_without_cluster(OLDEST, folder, build)
    return folder


@pytest.mark.parametrize(
    ("version", "before", "what", "native"),
    [
        pytest.param(OLDEST, "", "dist/*-abi3-*.whl", True, id="wheel-3.9"),
        pytest.param(NEWEST, "", "dist/*-abi3-*.whl", True, id="same-wheel-3.14"),
        pytest.param(NEWEST, "", "dist/*.tar.gz", True, id="sdist-3.14"),
        pytest.param(NEWEST, "", "git+file:///job/source", True, id="git-3.14"),
        pytest.param(OLDEST, "rm /usr/bin/*gcc* /usr/bin/cc", "dist/*.tar.gz", False, id="no-compiler-3.9"),
    ],
)
def test_installs_and_runs(folder, version, before, what, native):
    harness.prepare(version)
    script = f"""set -e
        {before}
        python3 -m venv /tmp/venv
        /tmp/venv/bin/pip install -q {what} >&2
        cd / && /tmp/venv/bin/python -V && /tmp/venv/bin/slurmkit cpus && /tmp/venv/bin/slurmkit explain --json"""
    python, cpus, explained = harness.run_without_cluster(version, folder, script).split("\n", 2)
    assert python.startswith(f"Python {PYTHON[version]}.")
    assert int(cpus) == json.loads(explained)["cpus"] >= 1
    assert json.loads(explained)["native"] is native
