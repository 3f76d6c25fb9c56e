"""The pool's decisions, which are pure functions."""

import signal
import time
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

import slurmkit
from slurmkit.errors import BadValueError, SlurmCommandError, SlurmTimeoutError
from slurmkit.host.signal_masks import handles
from slurmkit.model.job import Job
from slurmkit.pool.agent.output import OutputBuffer
from slurmkit.pool.causes import Cause, Kind
from slurmkit.pool.driver.batching import BATCH_BYTES, next_batch_size
from slurmkit.pool.groups import WorkerGroup
from slurmkit.pool.placements import losses, sbatch_options, worker_jobs
from slurmkit.pool.placements.address import given_address
from slurmkit.pool.placements.job_sizes import divide_workers
from slurmkit.pool.placements.scaling import Linger, workers_per_node
from slurmkit.pool.signals import WARNING_SIGNALS
from slurmkit.slurm.columns import iter_rows


def linger_after(arrivals, is_busy, given=None):
    linger = Linger(given)
    for seconds in arrivals:
        linger.note_arrival(seconds)
    linger.note_load(0, is_busy, is_short=False)
    return linger


def test_linger_follows_arrivals_within_its_range_and_is_short_in_a_tail():
    arrivals = ([], [0.2], [19, 20, 900], [3600])
    assert [linger_after(seen, is_busy=False).seconds for seen in arrivals] == [1, 1, 20, 60]
    assert [linger_after(seen, is_busy=True).seconds for seen in arrivals] == [0.1, 0.1, 2, 6]
    assert [linger_after([20], is_busy, given=0).seconds for is_busy in (False, True)] == [0, 0]


@pytest.mark.parametrize(("tail_ends", "work_comes", "seconds"), [(104, 109, 8), (115, 116, 20), (104, 130, 2)])
def test_linger_grows_if_a_released_worker_was_soon_missed(tail_ends, work_comes, seconds):
    linger = linger_after([20], is_busy=True)
    linger.note_release(idle_since=100)
    linger.note_load(tail_ends, is_busy=True, is_short=False)
    linger.note_load(work_comes, is_busy=True, is_short=True)
    assert linger.seconds == seconds


@pytest.mark.parametrize(
    ("wanted", "per_job", "jobs"),
    [
        ([120], [1], [70]),
        ([120], [4], [17]),
        ([5, 9], [1, 2], [5, 9]),
        ([500, 3, 500], [1, 1, 1], [34, 3, 33]),
        ([500, 500], [1, 4], [14, 14]),
        ([1] * 72, [1] * 72, [1] * 70 + [0] * 2),
    ],
)
def test_sizes_share_the_workers(wanted, per_job, jobs):
    assert list(divide_workers(dict(enumerate(wanted)), dict(enumerate(per_job)), 70).values()) == jobs


@given(st.lists(st.integers(1, 64), min_size=1, max_size=6), st.integers(1, 8), st.none() | st.integers(1, 200))
def test_workers_fit_each_node_and_are_as_many_as_allowed(counts, threads, most):
    cpus = {f"n{index}": count for index, count in enumerate(counts)}
    plan, fit = workers_per_node(cpus, threads, most), sum(count // threads for count in counts)
    assert all(0 < workers * threads <= cpus[node] for node, workers in plan.items())
    assert sum(plan.values()) == min(fit, most or fit)


def test_fewer_workers_are_spread_in_proportion():
    assert workers_per_node({"a": 48, "b": 16}, 1, 8) == {"a": 6, "b": 2}


def test_batches_grow_for_short_tasks_only():
    assert next_batch_size(1, 1e-6, 10, 0.1) > 10
    assert next_batch_size(100, 1.0, 10, 0.1) == 10
    assert next_batch_size(1, 0.2, 10, 0.1) == next_batch_size(1, 1e-6, BATCH_BYTES, 0.1) == 1


def test_a_job_near_its_time_limit_takes_no_task_as_long_as_its_last():
    group = WorkerGroup("1_0", "job 1_0", workers=1, cpus=1, began=0, ends=time.monotonic() + 600)
    assert group.has_time()
    group.last_task_seconds = 700
    assert not group.has_time()


@given(st.lists(st.text("ab\n", max_size=5).map(str.encode)))
def test_output_is_cut_at_line_ends_and_nothing_is_lost(pieces):
    lines, taken = OutputBuffer(), []
    for piece in pieces:
        lines.add(piece)
        taken.append(lines.take(finished=False))
    taken.append(lines.take(finished=True))
    assert all(part.endswith(b"\n") for part in taken if part)
    assert b"".join(taken).removesuffix(b"\n") == b"".join(pieces).removesuffix(b"\n")


POLICY = (
    "Batch job submission failed: Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"
)


@pytest.mark.parametrize(
    ("message", "count", "kind"),
    [
        (f"QOSMaxSubmitJobPerUserLimit; {POLICY}", 1, worker_jobs.LIMIT),
        (f"AssocMaxSubmitJobLimit; {POLICY}", 9, worker_jobs.LIMIT),
        (f"AssocGrpSubmitJobsLimit; {POLICY}", 9, worker_jobs.LIMIT),
        (f"QOSMaxWallDurationPerJobLimit; {POLICY}", 9, worker_jobs.WRONG),
        ("Invalid job array specification", 2000, worker_jobs.LIMIT),
        ("Invalid job array specification", 1, worker_jobs.WRONG),
        ("Unable to contact slurm controller (connect failure)", 9, worker_jobs.UNANSWERED),
        ("Invalid partition name specified", 9, worker_jobs.WRONG),
        (POLICY, 1, worker_jobs.LIMIT),
        (f"MaxSubmitJobsPerAccount; {POLICY}", 1, worker_jobs.LIMIT),
        (f"MaxCpuPerAccount; {POLICY}", 9, worker_jobs.WRONG),
        (f"MaxGRESRunMinsPerUser; {POLICY}", 9, worker_jobs.WRONG),
        (f"QOSMaxCpuPerUserLimit; {POLICY}", 9, worker_jobs.WRONG),
        (f"AssocGrpBillingMinutes; {POLICY}", 9, worker_jobs.WRONG),
        ("Slurm job queue full, sleeping and retrying", 9, worker_jobs.LIMIT),
        ("Job creation temporarily disabled, retrying", 9, worker_jobs.LIMIT),
        ("Unable to create job record, try again", 9, worker_jobs.LIMIT),
        ("Slurm backup controller in standby mode", 9, worker_jobs.UNANSWERED),
        ("Controller is in standby mode, try a different controller", 9, worker_jobs.UNANSWERED),
        ("Rate limit exceeded, please retry momentarily", 9, worker_jobs.UNANSWERED),
        ("Rate limit exceeded, please retry later", 9, worker_jobs.UNANSWERED),
        ("Unexpected missing socket error", 9, worker_jobs.UNANSWERED),
        ("Unexpected message received", 9, worker_jobs.UNANSWERED),
        ("System submissions disabled", 9, worker_jobs.UNANSWERED),
        ("failed to connect to any sack sockets", 9, worker_jobs.UNANSWERED),
        ("Batch job submission failed: Protocol authentication error", 9, worker_jobs.UNANSWERED),
        ("quota check timed out\nBatch job submission failed: Invalid qos specification", 9, worker_jobs.WRONG),
    ],
)
def test_refusals(message, count, kind):
    assert worker_jobs.classify_refusal(SlurmCommandError("reworded", stderr=message), count) == kind


def test_a_silent_sbatch_has_not_refused():
    assert worker_jobs.classify_refusal(SlurmTimeoutError("reworded"), 1) == worker_jobs.UNANSWERED


@given(st.text())
def test_any_reply_from_squeue_can_be_read(noise):
    assert list(iter_rows([f"7_0@mark@{noise}@mark@\n7_1@mark@a|b@mark@\r\n"], "@mark@", 2)) == [
        ["7_0", noise],
        ["7_1", "a|b"],
    ]


@pytest.mark.parametrize(
    "options",
    [
        ["-c4"],
        ["-c", "4"],
        ["--cpus-per-task=4"],
        ["-p", "x", "--cpus-per-task", "4"],
        ["-Hc4"],
        ["--cpus-per-t=4"],
        ["--container-image", "x", "-c4"],
    ],
)
def test_cpus_among_sbatch_options_are_the_workers_threads(options):
    assert sbatch_options.check_options(options) == 4


@pytest.mark.parametrize(
    "word", ["--wra=x", "--test", "-QW", "-HW", "-Q", "--cluster=x", "-Ha1-9", "--req", "--out=x", "-Mother"]
)
def test_no_spelling_of_an_option_that_the_pool_sets_gets_through(word):
    with pytest.raises(BadValueError, match="cannot be used"):
        sbatch_options.check_options(["--time=5", word])


def test_a_value_that_looks_like_such_an_option_is_a_value():
    assert sbatch_options.check_options(["--comment", "--wait", "--wait-all-nodes=1", "--no-requeue"]) is None


@pytest.mark.parametrize(
    ("words", "variable", "added"),
    [
        (["--signal=USR1@30"], "", ["--signal=B:USR1@30"]),
        (["--sig", "R:sigusr2"], "HUP", ["--signal=BR:SIGUSR2"]),
        ([], f"{signal.SIGHUP:d}@5", [f"--signal=B:{signal.SIGHUP:d}@5"]),
        (["--signal=B:USR1"], "USR2", []),
        (["--signal=TERM@60"], "", []),
        ([], "", []),
    ],
)
def test_a_worker_jobs_warning_signal_goes_to_its_agent(words, variable, added):
    assert sbatch_options.signal_options(words, {"SBATCH_SIGNAL": variable}) == added


@pytest.mark.parametrize(
    ("state", "minutes", "late_seconds", "life_seconds", "kind"),
    [
        ("TIMEOUT", 1, 0.1, 60, Kind.TOO_LONG),
        ("TIMEOUT", 600, 300, 36000, Kind.TOO_LONG),
        ("TIMEOUT", 10, 60, 600, Kind.TIME_LIMIT),
        ("TIMEOUT", 10, 0.1, 300, Kind.TIME_LIMIT),
        ("TIMEOUT", None, 0.1, 60, Kind.TIME_LIMIT),
        ("PREEMPTED", 1, 0.1, 60, Kind.PREEMPTED),
        ("OUT_OF_MEMORY", None, 0.1, 60, Kind.OUT_OF_MEMORY),
    ],
)
def test_a_task_is_too_long_only_if_it_had_its_whole_job(state, minutes, late_seconds, life_seconds, kind):
    time_limit = minutes and timedelta(minutes=minutes)
    assert losses.of_working_job(Job(1, state=state), time_limit, late_seconds, life_seconds).kind is kind


@pytest.mark.parametrize(
    ("before", "log", "after"),
    [
        (Kind.KILLED, "srun: error: n1: task 0: Killed", Kind.KILLED),
        (Kind.EXITED, "srun: error: n1: task 0: Out Of Memory", Kind.OUT_OF_MEMORY),
        (Kind.CANCELLED, "error: StepId=7.batch exceeded memory limit (9 > 8), being killed", Kind.OUT_OF_MEMORY),
        (Kind.KILLED, "*** STEP 7.0 ON n1 CANCELLED AT 2027-01-01T05:55:09 ***", Kind.CANCELLED),
        (Kind.KILLED, "*** STEP 7.0 ON n1 CANCELLED AT 2027-01-01T05:55:09 DUE TO PREEMPTION ***", Kind.PREEMPTED),
        (Kind.TOO_LONG, "*** JOB 7 ON n1 CANCELLED AT 2027-01-01T05:55:09 DUE TO TIME LIMIT ***", Kind.TOO_LONG),
    ],
)
def test_slurms_words_in_a_log_make_a_vague_cause_exact(before, log, after):
    assert losses.with_log(Cause(before, "ended: "), log) == (after, f"ended: {log}")


def test_outside_a_job_a_pool_leaves_the_drivers_signals_alone():
    before = [signal.getsignal(number) for number in WARNING_SIGNALS]
    with slurmkit.Executor(1):
        assert [signal.getsignal(number) for number in WARNING_SIGNALS] == before
        assert signal.set_wakeup_fd(-1) == -1


def test_an_address_must_be_one_of_this_machines():
    assert given_address("localhost") == given_address("127.0.0.1") == "127.0.0.1"
    for address in ("192.0.2.1", "0.0.0.0"):
        with pytest.raises(BadValueError, match="not an address of this machine"):
            given_address(address)


@pytest.mark.parametrize(
    ("caught", "blocked", "is_sent"),
    [
        ([], [], False),
        (["USR1"], [], True),
        (["USR2"], ["USR2"], False),
        ([], ["USR1"], True),
        ([], ["USR1", "SEGV"], False),
    ],
)
def test_a_warning_goes_to_a_program_that_catches_it_or_waits_for_it(caught, blocked, is_sent):
    masks = [sum(1 << signal.Signals[f"SIG{name}"] - 1 for name in names) for names in (blocked, caught)]
    assert handles("SigBlk:\t{:016x}\nSigIgn:\tffff\nSigCgt:\t{:016x}\n".format(*masks), signal.SIGUSR1) == is_sent
