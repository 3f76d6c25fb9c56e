import pytest

from slurmkit.slurm.step_gres import gres_option, parse_granted

MIXED = "gpu:a:1(IDX:0),gpu:1g.5gb:2(IDX:1,3)"


@pytest.mark.parametrize(
    ("granted", "asked", "option"),
    [
        ("", "", "none"),
        ("gpu:2(IDX:0,3)", "", "gpu:2"),
        ("gpu:2080:1(IDX:0),gpu:b:0(IDX:)", "", "gpu:1"),
        ("gpu:1(IDX:0),bw:lustre(CNT:1073741824),fast(CNT:0)", "", "gpu:1,bw:1073741824"),
        ("gpu:2(IDX:0-1),shard:8(4/4,4/4),mps:200(IDX:0-1)", "", "gpu:2"),
        (MIXED, "gres:gpu:3", "gpu:3"),
        (MIXED, "cpu=2,gres/gpu=1", "gpu:3"),
        (MIXED, "gpu:a:1,gpu:1g.5gb:2", "gpu:a:1,gpu:1g.5gb:2"),
        (MIXED, "", "gpu:a:1,gpu:1g.5gb:2"),
    ],
)
def test_a_step_asks_for_what_was_granted_in_the_jobs_own_terms(granted, asked, option):
    assert gres_option(parse_granted(granted), asked) == f"--gres={option}"
