import re

import pytest

from slurmkit.diagnose.ended.ending import ending_of
from slurmkit.diagnose.ended.judge import judge_ended
from slurmkit.diagnose.pending.judge import judge_pending, kind_of
from slurmkit.model.resources import Node
from slurmkit.slurm.scontrol_resources import parse_limits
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
    assert {kind_of(job_with(reason).why) for reason in verdicts} == {kind}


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


def test_why_and_the_pool_agree_on_which_reasons_last():
    jobs = {reason: job_with(reason) for kind in reasons.PENDING.values() for reason in kind}
    hopeless = {reason for reason, job in jobs.items() if judge_pending(job, [], ClusterThatShows()).never_starts}
    assert hopeless == {reason for reason, job in jobs.items() if job.why.is_lasting or job.why.family == "held"}


def verdict_on_three_cpus(used, threads=None):
    limits = parse_limits(f"QOS=q(1) GrpTRES=cpu=3({used}) Account Limits=No Accounts User Limits=No Users")
    nodes = [Node("n", "n", "n", set(), "", {"p"}, set(), 8, 0, threads, 1, 1, 0, {}, "")] if threads else []
    cluster = ClusterThatShows(limits=limits, nodes=nodes, settings={"SelectTypeParameters": "CR_Core_Memory"})
    return judge_pending(job_with("QOSGrpCpuLimit", ReqTRES="cpu=3"), [], cluster)


@pytest.mark.parametrize(
    ("used", "threads", "never_starts"),
    [(0, 2, True), (0, 4, True), (2, 2, True), (2, 1, False), (3, None, False), (2, None, None), (0, None, None)],
)
def test_whole_cores_are_blamed_only_where_the_nodes_have_them(used, threads, never_starts):
    assert verdict_on_three_cpus(used, threads).never_starts is never_starts


@pytest.mark.parametrize(("threads", "advice"), [(2, ["at most 2 CPUs"]), (4, [])])
def test_advice_is_in_the_nodes_own_cores(threads, advice):
    assert re.findall(r"at most \d+ CPUs?", " ".join(verdict_on_three_cpus(0, threads).next_steps)) == advice
