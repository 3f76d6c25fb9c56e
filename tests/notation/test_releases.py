import re
from pathlib import Path

import pytest

from slurmkit import SlurmkitError
from slurmkit.notation.releases import NEWEST, RELEASES, parse_release, release_of_protocol

TOP = Path(__file__).parents[2]


def test_a_quirk_holds_from_its_first_release_to_before_its_last():
    assert [release for release in RELEASES if release.srun_ignores_job_cpus_per_task] == ["22.05", "23.02"]
    assert parse_release("27.11.1-rc2").quirks() == NEWEST.quirks()


@pytest.mark.parametrize("text", ["", "24", "24.13", "24.1", "19.05", "v24.11", "٢٤.11"])
def test_what_is_no_release_is_refused(text):
    with pytest.raises(SlurmkitError, match="write it like"):
        parse_release(text)


def test_protocol_versions():
    assert [release_of_protocol(version) for version in (8960, 9216, 9728, 9984)] == [
        "20.11",
        "20.11",
        "22.05",
        "23.02",
    ]


def test_every_quirk_that_lua_names_exists():
    """Lua would read a misspelt one as false."""
    named = {name for path in TOP.glob("lua/**/*.lua") for name in re.findall(r"quirks\.(\w+)", path.read_text())}
    assert named and named <= set(NEWEST.quirks())


def test_only_controllers_that_survive_it_shrink_jobs():
    versions = [("23.02", 8), ("23.11", 7), ("23.11", 8), ("24.05", 0), ("26.05", 0)]
    assert [parse_release(name).shrinks_safely(patch) for name, patch in versions] == [0, 0, 1, 1, 1]
