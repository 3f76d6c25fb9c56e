"""Verdicts and advice from logs alone."""

import itertools
import json
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmkit.diagnose.logs.events import classify
from slurmkit.diagnose.logs.lines import parse_record
from slurmkit.diagnose.requeue.from_logs import ALWAYS
from slurmkit.diagnose.why import explain_from_logs
from tests.command import run_slurmkit
from tests.diagnose.requeue.test_why import LAUNCH, MISSING, REQUEUING, START, log

CASES = Path(__file__).parents[1] / "fixtures/why"
LOST = "requeue job JobId=412 due to failure of node n1"
NO_LOGIN = "error: _get_user_env: Unable to get user's local environment"


def why(job, *logs):
    arguments = ["why", job, *(f"--log={path}" for path in logs)]
    return json.loads(run_slurmkit(*arguments, "--json").stdout), " ".join(run_slurmkit(*arguments).stdout.split())


def test_a_lost_node_and_then_no_node_that_fits():
    report, text = why(41, CASES / "lost-then-stuck.log")
    assert (report["verdict"]["kind"], report["verdict"]["never_starts"]) == ("node_failure", True)
    assert 'reason "Scheduler health check failed". It can never start again' in report["verdict"]["summary"]
    assert [one["cause"] for one in report["requeues"]] == ["node_failure"]
    assert "SlurmdTimeout" not in text and report["unrecognized"] == []


@pytest.mark.parametrize(("folder", "job"), [("login-environment-26.05", 3), ("login-environment-24.11", 4)])
def test_a_login_environment_that_did_not_load(folder, job):
    report, text = why(job, *(CASES / folder).iterdir())
    assert [(one["cause"], one["node"], one["script_ran"]) for one in report["requeues"]] == [
        ("login_environment", "n3", False)
    ]
    assert "login environment" in report["verdict"]["summary"] and "profile" in text and "home" in text
    assert "A prolog failed" not in text and "No line from the node" not in text


def test_without_the_nodes_log_the_prolog_is_not_blamed_alone():
    _, text = why(4, CASES / "login-environment-24.11/slurmctld.log")
    assert "or slurmd could not load the user's login environment" in text


def test_a_step_that_could_not_be_killed():
    report, _ = why(7002, CASES / "unkillable-slurmd-n6.log")
    assert (report["state"], report["verdict"]["kind"]) == ("CANCELLED", "cancelled")
    assert "Step 7002.0 could not be killed, which drains node n6" in report["verdict"]["summary"]


@pytest.fixture
def answer(tmp_path):
    def run(controller, **nodes):
        logs = {"slurmctld": controller, **{f"slurmd-{name}": lines for name, lines in nodes.items()}}
        for name, lines in logs.items():
            (tmp_path / f"{name}.log").write_text(lines if isinstance(lines, str) else log(lines))
        return explain_from_logs("412", [str(tmp_path / f"{name}.log") for name in logs], ALWAYS, lambda *_: None)

    return run


@pytest.mark.parametrize(
    ("about_node", "said", "advised"),
    [
        ("error: Nodes n[1-9] not responding, setting DOWN", "stopped answering", "SlurmdTimeout"),
        ("error: Nodes n[2-9] not responding, setting DOWN", "took n1 for failed", None),
        ("node n1 not resumed by ResumeTimeout(60) - marking down and power_save", "did not boot", "ResumeTimeout"),
        ("update_node: node n1 reason set to: no capacity for job 9", '"no capacity for job 9"', None),
        ("validate_node_specs: Node n1 unexpectedly rebooted boot_time=2 last response=1", "rebooted", None),
    ],
)
def test_a_timeout_is_advised_only_if_it_ran_out(answer, about_node, said, advised):
    (requeue,) = answer([(0, START), (99, about_node), (99, LOST), (99, REQUEUING)]).history.requeues
    timeouts = [name for name in ("SlurmdTimeout", "ResumeTimeout") if name in " ".join(requeue.next_steps)]
    assert said in requeue.summary and timeouts == ([advised] if advised else [])


@pytest.mark.parametrize(("node", "advised"), [([(0.002, LAUNCH)], False), ([], False), ([(130, LAUNCH)], True)])
def test_batch_start_timeout_is_advised_only_for_a_late_launch(answer, node, advised):
    (requeue,) = answer(MISSING, n1=[(-9, "slurmd started"), *node]).history.requeues
    assert ("BatchStartTimeout" in " ".join(requeue.next_steps)) == advised


@pytest.mark.parametrize(
    ("node", "at", "cause"), [("n1", 1, "login_environment"), ("n2", 1, "not_logged"), ("n1", -30, "not_logged")]
)
def test_a_line_that_names_nothing_is_joined_by_node_and_time(answer, node, at, cause):
    filler = log([(-99, "slurmd has nothing to say about any of this, and says so at some length")]) * 40_000
    logs = {node: filler + log([(at, NO_LOGIN)]) + filler}
    assert answer([(0, START), (1.1, REQUEUING)], **logs).history.requeues[0].cause == cause


@pytest.mark.parametrize("skew", [0, 1000])
def test_each_of_many_requeues_gets_its_own_lines(answer, skew):
    starts = [400 * number + number * number % 97 for number in range(600)]
    lines = (START, 0), (LOST, 60), (REQUEUING, 61)
    controller = [(start + after, text) for start in starts for text, after in lines]
    node = log([(start + 0.5, LAUNCH) for start in starts], skew=skew)
    history = answer(controller, n1=node).history
    assert len(history.attempts) == 600
    assert {(one.cause, one.launch_lag_seconds <= 0.5) for one in history.requeues} == {("node_failure", True)}


@pytest.mark.parametrize(
    ("controller", "node", "state", "kind"),
    [
        ([], [], "RUNNING", "running"),
        (["_slurm_rpc_kill_job: REQUEST_KILL_JOB JobId=412 uid 0"], [], "CANCELLED", "cancelled"),
        (["REQUEST_KILL_JOB JobId=412 uid 0", "_job_complete: JobId=412 WEXITSTATUS 0"], [], "COMPLETED", "completed"),
        (["error: Security violation, REQUEST_KILL_JOB RPC for JobId=412 from uid 5"], [], "RUNNING", "running"),
        (["Killing JobId=412 StepId=0 on failed node n2"], [], "RUNNING", "running"),
        (["_job_complete: JobId=412 OOM failure"], [], "OUT_OF_MEMORY", "out_of_memory"),
        ([], ["[412.0] error: *** STEP 412.0 ON n1 CANCELLED AT 2026-01-01T00:00:00 ***"], "RUNNING", "running"),
        ([], ["[412.batch] sending REQUEST_COMPLETE_BATCH_SCRIPT, error:0 status:32512"], "FAILED", "exit_code"),
        ([REQUEUING, "_job_complete: JobId=412 WTERMSIG 15"], [], "REQUEUED", "unknown"),
        ([REQUEUING, "_slurm_rpc_kill_job: REQUEST_KILL_JOB JobId=412 uid 0"], [], "CANCELLED", "cancelled"),
    ],
)
def test_the_last_thing_that_the_logs_show(answer, controller, node, state, kind):
    found = answer([(0, START), *enumerate(controller, 5)], n1=[(0, LAUNCH), *enumerate(node, 5)])
    assert (found.state, found.verdict.kind) == (state, kind)


# The wordings of Slurm 20.11 to 26.05. From 25.11, slurmd names a job as the controller does.
WORDINGS = {
    "submit": ["sched: _slurm_rpc_allocate_resources JobId=5 NodeList=(null) usec=9"],
    "start": [
        "sched: Allocate JobId=5 NodeList=n1 #CPUs=2 Partition=p",
        "sched/backfill: _start_job: Started JobId=5 in p on n1",
        "sched: _slurm_rpc_allocate_resources JobId=5 NodeList=n1 usec=9",
    ],
    "configured": ["job_time_limit: Configuration for JobId=5 complete", "x: Configuration for JobId=5 is complete"],
    "node_failure": [
        "requeue JobId=5 due to failure of node n1",
        "Requeue job JobId=5 due to node failure",
        "Requeue het job leader JobId=5+0(5) due to node failure on JobId=5+1(6)",
    ],
    "prolog_failed": [
        "error: [job 5] prolog failed status=1:0",
        "error: JobId=5 SLUID=s1 prolog failed status=1:0",
        "error: prolog_slurmctld JobId=5 failed due to timing out",
        "error: prolog_slurmctld JobId=5 prolog exit status 1:0",
    ],
    "launch_failed": [
        "slurmd error running JobId=5 from Node(s)=n1: Unspecified error",
        "error: Slurmd error running JobId=5 SLUID=s1 on Node(s)=n1: No space left on device",
        "error: batch script setup failed for JobId=5 SLUID=s1 on n1: Unspecified error",
        "Could not launch JobId=5 SLUID=s1 and not able to requeue it, cancelling job",
        "Killing non-startable batch JobId=5 SLUID=s1: Invalid job credential",
    ],
    "killed_with_node": ["Killing JobId=5 on failed node n1", "Killing JobId=5 on DOWN node n1"],
    "killed_by_preemption": [
        "preempted JobId=5 has been killed",
        "preempted JobId=5 has been killed to reclaim resources for JobId=6",
        "x: preempted JobId=5 had to be killed",
    ],
    "timed_out": [
        "Time limit exhausted for JobId=5",
        "job_time_limit: inactivity time limit reached for JobId=5",
        "JobId=5 timed out, assoc 3 is at or exceeds group wall limit 1 with 2 for account a",
    ],
    "missed_deadline": ["x: JobId=5 with time_min 9 exceeded deadline 2026-01-01T00:00:00 and cancelled"],
    "killed_for_dependency": ["_kill_dependent: Job dependency can't be satisfied, cancelling JobId=5"],
    "never_runnable": ["_pick_best_nodes: JobId=5 never runnable", "x: job JobId=5 never runnable"],
    "launch": ["Launching batch job 5 for UID 1", "Launching batch JobId=5 SLUID=s1 for UID 1"],
    "prolog_ran": ["prolog for job 5 ran for 3 seconds", "prolog for JobId=5 SLUID=s1 ran for 3 seconds"],
    "refused": [
        "error: JobId=5 SLUID=s1 already running, do not launch second copy",
        "Job 5 killed while launch was in progress",
    ],
    "stopped": [
        "[5.batch] error: *** JOB 5 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE to SIGNAL Terminated ***",
        "[5.batch] error: *** JOB 5 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TASK FAILURE ***",
    ],
    "unkillable": [
        "error: *** JOB 5 STEPD TERMINATED ON n1 AT 2026-01-01T00:00:00 DUE TO JOB NOT ENDING WITH SIGNALS ***"
    ],
    "oom_kill": [
        "[5.0] error: Detected 1 oom-kill event(s) in StepId=5.0 cgroup. Some of your processes may have been killed",
        "[5.batch] error: Detected 2 oom_kill events in StepId=5.batch. Some of the step tasks have been OOM Killed.",
    ],
    "over_memory": [
        "error: StepId=5.0 exceeded virtual memory limit (9 > 8), being killed",
        "Job 5 exceeded memory limit (9>8), cancelling it",
    ],
    "cannot_open": [
        "[5.batch] error: Could not open stdout file /x/y: No such file or directory",
        "[5.batch] error: _init_task_stdio_fds: Could not open stderr file '/x/y': 'Permission denied'.",
    ],
    "ended": [
        "[5.batch] done with job",
        "[5.batch] stepd_cleanup: done with step (rc[0x100]:Unknown error 256, cleanup_rc[0x0]:No error)",
        "[5.batch] stepd_cleanup: done with step (step_rc: 9, slurm_rc: 0 - No error)",
    ],
    "step": ["launch task 5+0.1 (StepId=5.1) request from UID:1", "launch task StepId=5.0 request from UID:1"],
}


@pytest.mark.parametrize("kind", WORDINGS)
def test_each_wording_is_understood(kind):
    events = [classify(parse_record("log", 1, f"[2026-01-01T00:00:00] {text}", 0)) for text in WORDINGS[kind]]
    assert [(event.kind, event.job.first) for event in events] == [(kind, 5)] * len(events)


OTHER_LINES = ["Requeuing JobId=5", "Requeuing JobId=5_1(6)", "_job_complete: JobId=5_2(5) WEXITSTATUS 1", NO_LOGIN]


@given(
    st.lists(
        st.tuples(st.integers(0, 200), st.sampled_from([*OTHER_LINES, *itertools.chain(*WORDINGS.values())])),
        min_size=1,
        max_size=8,
    )
)
def test_any_lines_give_a_verdict(tmp_path_factory, lines):
    path = tmp_path_factory.getbasetemp() / "drawn.log"
    path.write_text(log([(0, "Launching batch job 5 for UID 1"), *lines]))
    verdict = explain_from_logs("5", [str(path)], ALWAYS, lambda *_: None).verdict
    assert verdict.summary.endswith(".") and "None" not in verdict.summary


@pytest.mark.parametrize("logs", [["slurmctld.log"], ["slurmctld.log", "slurmd-n2.log"]])
def test_nodes_whose_addresses_are_crossed(logs):
    report, text = why(1, *(CASES / "crossed" / name for name in logs))
    assert "sent the job to n1, but it reached n2" in report["verdict"]["summary"]
    assert "NodeAddr" in text and "what killed slurmstepd" not in text


CARRIERS = [
    "_update_job: setting comment to {} for JobId=6",
    "sched: _update_job: setting name to {} for JobId=6",
    "_get_job_parts: invalid partition specified: {}",
    "[6.batch] error: Could not open stdout file /{}: No such file or directory",
    "[6.batch] error: {}",
]


@pytest.mark.parametrize("carrier", CARRIERS)
def test_one_users_text_says_nothing_of_another_job(answer, carrier):
    texts = [*OTHER_LINES, *itertools.chain(*WORDINGS.values()), "requeue job 5 due to node failure"]
    own = [(0, START), (9, "_job_complete: JobId=412 WEXITSTATUS 0")]
    found = answer([*own, *((5, carrier.format(text.replace("5", "412"))) for text in texts)])
    assert (found.verdict, found.history.attempts) == (answer(own).verdict, answer(own).history.attempts)


def test_a_hostlist_in_a_log_is_not_spelled_out(answer):
    huge = [(98, f"error: Nodes a{number}x[1-999]b[1-999],n1 not responding, setting DOWN") for number in range(300)]
    tracemalloc.start()
    (requeue,) = answer([(0, START), *huge, (99, LOST), (99, REQUEUING)]).history.requeues
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "n1 stopped answering" in requeue.summary and peak_bytes < 50e6
