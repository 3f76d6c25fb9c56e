from hypothesis import given
from hypothesis import strategies as st

from slurmkit.diagnose.pending.dependencies import parse_dependencies
from slurmkit.diagnose.pending.judge import judge_pending
from slurmkit.model.job import Job
from tests.diagnose.stand_ins import ClusterThatShows, job_with


def waiting(job_id, dependency, reason="Dependency"):
    return Job(job_id, user="ann", state="PENDING", reason=reason, partition="p", dependency=dependency)


def verdict_on(job_id, *queue):
    return judge_pending(job_with("Dependency", job_id=job_id), [], ClusterThatShows(queue=list(queue)))


def test_a_chain_of_any_length_leads_to_the_job_that_failed():
    failed = Job(1, user="ann", state="TIMEOUT")
    chain = [waiting(2, "afterok:1(failed)"), *(waiting(n, f"afterok:{n - 1}(unfulfilled)") for n in range(3, 5001))]
    verdict = verdict_on(5000, failed, *chain)
    assert verdict.never_starts and "Job 1 ran out of time" in verdict.summary
    assert "JobId=2 Dependency=`" in verdict.next_steps[-1] and max(map(len, verdict.evidence)) < 200


def test_a_job_goes_on_waiting_for_an_array_whose_failed_tasks_run_again():
    states = {1: "FAILED", 2: "FAILED", 3: "RUNNING"}
    tasks = [Job(10 + n, user="ann", state=state, array_job_id=9, array_task_id=n) for n, state in states.items()]
    verdict = verdict_on(20, *tasks, waiting(20, "afterok:9_*(unfulfilled)"))
    assert "At least tasks 1-2 have failed" in verdict.summary
    assert "`slurmkit why 9`" in verdict.next_steps[1] and "may fail too" in verdict.next_steps[1]
    assert "JobId=20 Dependency=afterany:9,afterok:NEW_ID`" in verdict.next_steps[1]


def test_a_circle_ends():
    verdict = verdict_on(1, waiting(1, "afterok:2(unfulfilled)"), waiting(2, "afterok:1(unfulfilled)"))
    assert (verdict.kind, verdict.never_starts) == ("dependency", None)


def test_a_job_that_had_to_fail_and_did_not():
    verdict = verdict_on(2, Job(1, user="ann", state="COMPLETED"), waiting(2, "afternotok:1(failed)"))
    assert verdict.never_starts and "needs job 1 to fail. Job 1 completed" in verdict.summary
    assert verdict.next_steps[1] == "If job 2 was only meant to follow a failure, cancel it."
    assert "Submit" not in " ".join(verdict.next_steps)


@given(st.lists(st.tuples(st.sampled_from(["after", "afterok"]), st.integers(1, 10**9), st.booleans())), st.text())
def test_dependencies_are_read_back(items, noise):
    text = "?".join(f"{kind}:{job}_*({'failed' if failed else 'unfulfilled'})" for kind, job, failed in items)
    assert parse_dependencies(text) == [(kind, str(job), failed, True, 0) for kind, job, failed in items]
    assert len(parse_dependencies(noise)) <= len(noise)
