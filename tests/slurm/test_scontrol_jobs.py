import pytest
from hypothesis import given
from hypothesis import strategies as st

import slurmkit
from slurmkit.model.job import Job
from slurmkit.notation.times import from_epoch
from slurmkit.slurm.scontrol_jobs import parse_jobs

RECORD = (
    "JobId={0} JobName={1}\n   UserId=user1(1000) GroupId=user1(1000) MCS_label=N/A\n   Priority=1 Nice=0\n"
    "   JobState=RUNNING Reason=None Dependency=(null)\n   RunTime=00:00:03 TimeLimit=01:00:00 TimeMin=N/A\n"
    "   SubmitTime={0}{3} EligibleTime=5{3}\n   Partition=batch AllocNode:Sid=login:1\n   NodeList=n{0}\n"
    "     Nodes=n{0} CPU_IDs={0} Mem=1 GRES=\n   MinCPUsNode=1\n   Comment={2}\n\n"
)
lines_of_a_record = RECORD.format(2, "x", "y", "@guess").splitlines(keepends=True)
hostile = st.lists(st.sampled_from(["\n", "\n\n", *lines_of_a_record]) | st.text(max_size=3)).map("".join)


@given(st.lists(st.tuples(hostile, hostile), min_size=1, max_size=3))
def test_no_text_of_a_users_changes_what_is_read_of_a_job(texts):
    printed = "".join(RECORD.format(i, name, comment, "@mark") for i, (name, comment) in enumerate(texts, 1))
    known = {i: Job(i, name, user_id=1000, submit_time=from_epoch(i)) for i, (name, _) in enumerate(texts, 1)}
    found = [(j.job_id, j.name, j.nodes, *j.layout) for j in parse_jobs(printed, "@mark", lambda: known)]
    assert found == [(i, job.name, (f"n{i}",), f"n{i}") for i, job in known.items()]


def test_output_without_the_mark_is_an_error_and_not_an_empty_queue():
    with pytest.raises(slurmkit.SlurmkitError, match="SLURM_TIME_FORMAT"):
        parse_jobs(RECORD.format(1, "x", "y", ""), "@mark", dict)


@pytest.mark.parametrize(
    ("line", "state", "reason"),
    [
        ("JobState=EXPEDITING Reason=None Dependency=(null)", "EXPEDITING", None),
        ("JobState=PENDING Reason=Nodes are down FailedNode=n1 Dependency=(null)", "PENDING", "Nodes_are_down"),
        ("JobState=NEW Flags=x Reason=Later New=1", "NEW", "Later"),
        ("JobState=NEW Reason=Later", "NEW", "Later"),
        ("JobState=NEW", "NEW", None),
    ],
)
def test_a_state_that_we_do_not_know_is_passed_on(line, state, reason):
    printed = RECORD.format(1, "x", "y", "@mark").replace("JobState=RUNNING Reason=None Dependency=(null)", line)
    (job,) = parse_jobs(printed, "@mark", dict)
    assert (job.state, job.reason, job.layout) == (state, reason, {})


@given(st.integers(0, len(RECORD)), st.integers(0, 60), st.text("=\n (x1", max_size=3))
def test_a_damaged_record_gives_a_job_or_slurmkits_own_error(start, length, replacement):
    printed = RECORD.format(1, "x", "y", "@mark")
    try:
        jobs = parse_jobs(printed[:start] + replacement + printed[start + length :], "@mark", dict)
    except slurmkit.SlurmkitError as error:
        assert "scontrol" in str(error) or "hostlist" in str(error)
    else:
        assert len(jobs) <= 1


def test_a_record_without_a_state_is_named():
    with pytest.raises(slurmkit.SlurmkitError, match="a form that slurmkit does not know"):
        parse_jobs(RECORD.format(1, "x", "y", "@mark").replace("JobState", "Phase"), "@mark", dict)


def test_the_next_jobs_name_cannot_give_this_one_an_output():
    first = RECORD.format(1, "x", "y\n   StdOut=/mine", "@mark")
    second = RECORD.format(2, "x\n   StdOut=/theirs", "y", "@mark")
    assert [job.output_path for job in parse_jobs(first + second, "@mark", dict)] == ["/mine", None]
