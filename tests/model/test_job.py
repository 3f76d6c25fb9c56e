"""Telling apart the jobs that have had one id. tests/cluster/test_identity.py does it on real slurmdbd."""

from datetime import datetime, timedelta, timezone

from hypothesis import given
from hypothesis import strategies as st

from slurmkit.model.job import Job, join_runs, latest_submission, parse_display_id

START = datetime(2026, 1, 1, tzinfo=timezone.utc)
MINUTE = timedelta(minutes=1)
# The ids of each kind of submission that can get the id 5, each with the job's own.
KINDS = {
    "plain": {"5": 5},
    "array": {"5_1": 6, "5_2": 7, "5_3": 5},
    "waiting": {"5_1": 6, "5_[2-9%2]": 5},
    "heterogeneous": {"5+0": 5, "5+1": 6},
    "task": {"3_1": 5},
}
submissions = st.tuples(st.sampled_from(list(KINDS)), st.integers(1000, 1001), st.integers(0, 3))


def runs_of(kind, user_id, requeues, submitted):
    for index, (name, job_id) in enumerate(KINDS[kind].items()):
        states = ["REQUEUED"] * (requeues if index != 1 else 0) + ["FAILED"]
        for number, state in enumerate(states):
            times = {"submit_time": submitted + number * MINUTE, "end_time": submitted + (number + 1) * MINUTE}
            yield Job(job_id, kind, user_id=user_id, state=state, **times, **parse_display_id(name))


@given(st.lists(submissions, min_size=1, max_size=4), st.randoms())
def test_an_id_names_its_latest_submission_with_all_its_runs(history, random):
    runs = [run for index, one in enumerate(history) for run in runs_of(*one, START + index * 10 * MINUTE)]
    expected = list(runs_of(*history[-1], START + (len(history) - 1) * 10 * MINUTE))
    random.shuffle(runs)
    found = [run for job in latest_submission(join_runs(runs), "5") for run in job.runs]
    assert sorted(found, key=repr) == sorted(expected, key=repr)


def test_a_job_that_lost_its_node_long_ago_is_not_an_earlier_run():
    old = Job(5, user_id=1, state="NODE_FAIL", submit_time=START, end_time=START + MINUTE)
    later = Job(5, user_id=1, state="FAILED", submit_time=START + timedelta(days=90))
    anothers = Job(5, user_id=2, state="FAILED", submit_time=START + MINUTE)
    assert [len(join_runs([old, new])) for new in (later, anothers, anothers.changed(user_id=1))] == [2, 2, 1]


@given(st.from_regex(r"[1-9][0-9]{0,5}(_(0|[1-9][0-9]?)|_\[[1-9]-[1-9][0-9]\]|\+[0-9])", fullmatch=True))
def test_an_id_is_read_back(text):
    assert Job(1, **parse_display_id(text)).display_id == text
