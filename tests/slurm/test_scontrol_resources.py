from hypothesis import given
from hypothesis import strategies as st

from slurmkit.slurm.scontrol_resources import parse_licenses, parse_limits, parse_nodes, parse_reservations

AMOUNTS = st.tuples(st.none() | st.integers(0, 2**63), st.integers(0, 2**63))


@given(
    AMOUNTS,
    AMOUNTS,
    st.sampled_from(["1000", "ann(1000)"]),
    st.text(st.characters(min_codepoint=32, max_codepoint=126)),
)
def test_limits_are_read_back(jobs, gpus, user, comment):
    shown = [f"{'N' if allowed is None else allowed}({used})" for allowed, used in (jobs, gpus)]
    limits = parse_limits(
        "ClusterName=c Account=my lab UserName= Partition= Priority=0 ID=4 ParentAccount=the dept(3) Lft=1 "
        f"GrpJobs={shown[0]} MaxJobs= MaxWallPJ=5 Comment={comment} GrpJobs=1(1)\n"
        f"QOS=q(1) GrpWall=N(0.50) Account Limits=No Accounts User Limits= {user}={{MaxTRESPU=gres/gpu:a={shown[1]}}}"
    )
    assert limits.associations == [
        ("my lab", "", "", "the dept", {("GrpJobs", ""): jobs, ("MaxWallPJ", ""): (5, None)})
    ]
    assert limits.qos["q"].by_user_id == {1000: {("MaxTRESPU", "gres/gpu:a"): gpus}}


@given(st.text())
def test_other_text_has_no_records(text):
    assert not any((*parse_limits(text), parse_nodes(text), parse_licenses(text), parse_reservations(text)))
