"""One grammar for the values of options: lint's. The filter's patterns take a part of it."""

import pytest

from slurmkit.notation.releases import NEWEST, RELEASES, Release
from slurmkit.notation.values import is_valid
from slurmkit.site import PolicyError
from slurmkit.site.config.settable import may_be_computed, may_be_set
from slurmkit.site.config.settings import parse_settings
from slurmkit.site.filters.render import render
from slurmkit.site.simulator import Simulator, Submission
from tests.site import values


@pytest.mark.parametrize("release", RELEASES)
def test_the_filter_computes_no_value_that_lint_refuses(release):
    taken = [case for case in (*values.computed(1, 20), *values.typed(1)) if may_be_computed(*case, release)]
    assert len(taken) > 3000
    assert [case for case in taken if not (is_valid(*case, release) and may_be_set(*case, release))] == []


@pytest.mark.parametrize(
    ("name", "value", "computed"),
    [("mem", "4GB", "{2 * 2}GB"), ("signal", "B:USR1", "B:USR{1}"), ("time", "00:120:00", "00:{120}:00")],
)
def test_what_lint_accepts_a_site_may_set(name, value, computed):
    for settings in (
        f'[[defaults]]\ncommand = "sbatch"\noptions.{name} = "{value}"',
        f'[[rules]]\nname = "a"\nset.{name} = "{value}"',
        f'[[rules]]\nname = "a"\nset.{name} = "{computed}"',
    ):
        simulator = Simulator(render(parse_settings(settings), NEWEST).encode(), NEWEST)
        assert simulator.submit(Submission(["sbatch", "job.sh"])).added == [{name: value}]


def test_a_value_of_a_later_release_is_refused_as_the_filter_is_rendered():
    settings = parse_settings('[[defaults]]\noptions.exclusive = "topo"')
    render(settings, Release("24.11"))
    with pytest.raises(PolicyError, match=r"defaults\[1\]: Slurm 22.05 refuses 'topo' for --exclusive"):
        render(settings, Release("22.05"))
