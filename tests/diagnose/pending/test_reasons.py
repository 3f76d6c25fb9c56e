import re

import pytest

from slurmkit.diagnose.ended.judge import judge_ended
from slurmkit.diagnose.ended.records import ending_of
from slurmkit.diagnose.pending.judge import judge_pending, kind_of
from slurmkit.slurm.assoc_mgr import parse_limits
from tests.diagnose.pending import reasons
from tests.diagnose.stand_ins import ClusterThatShows, job_with

TRES = "cpu mem energy node billing fs/disk gres/gpu license/x bb/lua".split()
TRES_OF_WORD = dict(zip("cpu mem energy node billing unknown gres license bb".split(), TRES))


def limits_of_one(*fields):
    """As scontrol prints them, with a limit of 1 on everything."""
    each = ",".join(f"{tres}=1(1)" for tres in TRES)
    return " ".join(f"{field}={each if 'TRES' in field else '1(1)'}" for field in fields)


GROUP = limits_of_one(*"GrpJobs GrpSubmitJobs GrpWall GrpTRES GrpTRESMins GrpTRESRunMins".split())
PER_JOB = limits_of_one(*"MaxWallPJ MaxTRESPJ MaxTRESPN MaxTRESMinsPJ".split())
PER = {s: limits_of_one(*(f"Max{m}{s}" for m in ("Jobs", "SubmitJobs", "TRES", "TRESRunMins"))) for s in ("PA", "PU")}
OF_ASSOCIATION = (
    "ClusterName=c Account=lab UserName=ann(1000) Partition= Priority=0 ID=5 ParentAccount= Lft=3 "
    f"{GROUP} {limits_of_one('MaxJobs', 'MaxSubmitJobs')} {PER_JOB}\n"
    "ClusterName=c Account=lab UserName= Partition= Priority=0 ID=4 ParentAccount= Lft=2"
)
OF_QOS = (
    f"QOS=q(1) UsageRaw=0 {GROUP} {PER_JOB} {limits_of_one('MinTRESPJ')} "
    f"Account Limits= lab={{{PER['PA']}}} User Limits= ann(1000)={{{PER['PU']}}}"
)


@pytest.mark.parametrize("kind", reasons.PENDING)
def test_each_reason_has_its_kind_even_when_nothing_else_can_be_read(kind):
    verdicts = {reason: judge_pending(job_with(reason), [], ClusterThatShows()) for reason in reasons.PENDING[kind]}
    assert {reason: verdict.kind for reason, verdict in verdicts.items()} == dict.fromkeys(verdicts, kind)
    assert {kind_of(job_with(reason).reason) for reason in verdicts} == {kind}


def test_each_reason_for_an_end_has_its_kind():
    for reason, (state, code, kind) in reasons.ENDED.items():
        assert judge_ended(ending_of(job_with(reason, state, nodes=("n1",), ExitCode=code), None)).kind == kind, reason


def test_each_limit_is_found_by_its_reason():
    request = ",".join(f"{tres}=4" for tres in TRES)
    for reason in reasons.NAMED_LIMITS:
        is_of_association = reason.startswith("Assoc")
        cluster = ClusterThatShows(limits=parse_limits(OF_ASSOCIATION if is_of_association else OF_QOS))
        limit = judge_pending(job_with(reason, ReqTRES=request), [], cluster).limit
        word = re.search("(?:grp|max|min)(" + "|".join(TRES_OF_WORD) + ")", reason.lower())
        assert (limit.owner, limit.allowed) == ("ann" if is_of_association else "q", 1), reason
        assert limit.resource == (word and TRES_OF_WORD[word[1]]), reason
        for part in ("Grp", "Run", "Wall", "Submit", "PerNode", "PerUser", "PerAccount"):
            assert (part in reason) == (part in limit.name), reason
        assert bool(re.search("Minutes|Mins", reason)) == ("Mins" in limit.name), reason


def test_a_reason_that_we_do_not_know_is_quoted():
    verdict = judge_pending(job_with("PhaseOfTheMoon"), [], ClusterThatShows())
    assert (verdict.kind, verdict.never_starts) == ("unknown", None) and "PhaseOfTheMoon" in verdict.summary


def test_a_limit_on_one_of_several_qos_is_not_final():
    cluster = ClusterThatShows(limits=parse_limits(OF_QOS))
    outlooks = [
        judge_pending(job_with("QOSMaxWallDurationPerJobLimit", QOS=qos), [], cluster).never_starts
        for qos in ("q", "q,long")
    ]
    assert outlooks == [True, None]


@pytest.mark.parametrize(("used", "never_starts"), [(0, True), (2, None), (3, False)])
def test_whole_cores_are_blamed_only_where_they_may_have_two_threads(used, never_starts):
    limits = parse_limits(f"QOS=q(1) GrpTRES=cpu=3({used}) Account Limits=No Accounts User Limits=No Users")
    verdict = judge_pending(job_with("QOSGrpCpuLimit", ReqTRES="cpu=3"), [], ClusterThatShows(limits=limits))
    assert verdict.never_starts is never_starts
