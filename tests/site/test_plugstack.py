from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmkit.site import PolicyError
from slurmkit.site.config.settings import PluginSettings, Rollout, Settings
from slurmkit.site.plugin import plugstack
from slurmkit.slurm.conf import SlurmConf

names = st.lists(st.text("aé%=@\\$.", min_size=1, max_size=4), min_size=1, max_size=2, unique=True).map(tuple)
variables = st.lists(st.sampled_from(["A", "B_1"]), unique=True).map(tuple)


@given(
    st.builds(PluginSettings, variables, variables, st.integers(1, 9), st.booleans()),
    st.none() | st.builds(Rollout, names, names | st.just(())),
    st.none() | st.text("/a #é%\n\udcff", min_size=1),
)
def test_the_line_carries_the_settings(tmp_path, spank, rollout, origin):
    settings, conf = Settings(spank=spank, rollout=rollout, origin=origin), SlurmConf(tmp_path)
    line = plugstack.line_for("/lib/slurmkit-spank.so", settings, None)
    (tmp_path / "plugstack.conf").write_text(f"\ufeff# theirs\r\n\r\n{line}\r\n", encoding="utf-8")
    carried = plugstack.registered(conf).settings()
    assert (carried, carried.origin) == (settings, origin)


def test_an_id_survives_where_its_name_is_unknown_and_a_line_has_a_limit():
    settings = Settings(rollout=Rollout(("root",), ("no-such-group",)))
    before = plugstack.Line("", False, "", {"groups": "no-such-group:77"})
    assert plugstack.line_for("p", settings, before) == "optional p users=root:0 groups=no-such-group:77"
    with pytest.raises(PolicyError, match="name a group"):
        plugstack.line_for("p", replace(settings, rollout=Rollout(tuple(f"u{n}" for n in range(900)), ())), None)
