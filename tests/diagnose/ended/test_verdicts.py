"""Verdicts on ended jobs, from a record and an output."""

import os
from datetime import datetime, timezone

import pytest

from slurmkit.diagnose.ended.background import BASIS_OF_COMPLETED
from slurmkit.diagnose.ended.batch_script import BatchScript
from slurmkit.diagnose.ended.ending import Ceiling, Ending, add_output
from slurmkit.diagnose.ended.judge import judge_ended
from slurmkit.diagnose.on_cluster import judge_array
from slurmkit.diagnose.task_groups import Tasks, judge_tasks
from slurmkit.model.job import ExitCode, Job, Step
from slurmkit.model.next_steps import Next
from slurmkit.slurm import scontrol_jobs
from tests.diagnose.stand_ins import ClusterThatShows, job_with
from tests.model.test_failure_messages import CAUGHT, SCRIPT, UNCAUGHT

UNSURE = "is not certain"
NO_CEILING = Ceiling()
BATCH = Step("batch", state="COMPLETED")
IDLE_BATCH = Step("batch", nodes=("n1",), cpu_seconds=0.01, largest_peak_bytes=1 << 20)
FAILED_STEP = Step("0", "test", state="FAILED", exit_code=ExitCode(1))
SRUN_FAILED = "srun: error: n1: task 0: Exited with exit code 1\n"
R_WARNING = "Warning message:\nIn library(package,  :\n  there is no package called 'doMC'\n"


@pytest.fixture
def judge(tmp_path):
    def run(
        text, state="COMPLETED", stdout=None, stdout_age=0, script="#!/bin/bash\nwork", ceiling=NO_CEILING, **fields
    ):
        now, paths = datetime.now(timezone.utc), [tmp_path / "7.err", tmp_path / "7.out"]
        paths[0].write_text(text)
        paths[1].write_text(stdout or "")
        os.utime(paths[1], (now.timestamp() - stdout_age,) * 2)
        job = job_with("None", state, nodes=("n1",))
        job = job.changed(user_id=os.geteuid(), end_time=now, elapsed=job.time_limit, directory=str(tmp_path), **fields)
        add_output(
            ending := Ending(job, paths=[*map(str, paths)], script=BatchScript(script, job), ceiling=ceiling), None
        )
        return judge_ended(ending)

    return run


@pytest.mark.parametrize(
    "text",
    [
        R_WARNING,
        "Error in library(doMC) : there is no package called 'doMC'\n",
        f"{SCRIPT}: line 3:  12 Killed                  sleep 1000\n",
        f"{SCRIPT}: line 3:  12 Killed                  while true; do\n    date; sleep 1;\ndone\n",
        "24/01/01 WARN TaskSetManager: Lost task 3.0\njava.lang.OutOfMemoryError: Java heap space\n",
        SRUN_FAILED,
        CAUGHT.format("SyntaxError: invalid syntax"),
    ],
)
def test_what_the_text_or_the_record_rules_out(judge, text):
    verdict = judge(f"{text}done\n", steps=(BATCH,))
    assert (verdict.kind, verdict.causes, verdict.next_steps) == ("completed", [], [])


@pytest.mark.parametrize(
    ("text", "quoted"),
    [
        (UNCAUGHT.format("ZeroDivisionError: division by zero"), "ZeroDivisionError: division by zero"),
        ("Process Process-1:\n" + CAUGHT.format("KeyError: 1"), "KeyError: 1"),
        (f"{SCRIPT}: line 2: nvidia-smi: command not found\n", "nvidia-smi: command not found"),
        (f"{R_WARNING}Error in f(x) : \n  cannot open\nCalls: f\nExecution halted\n", "Error in f(x) : cannot open"),
        ("prterun noticed that process rank 1 with PID 6 on node n2 exited on\nsignal 11 (x).\n", "on signal 11 (x)."),
        ("ERROR: Lost atoms\nMPI_ABORT was invoked on rank 0 in communicator MPI_COMM_WORLD\n", "ERROR: Lost atoms"),
    ],
)
def test_output_alone_leaves_a_failure_behind_exit_0_unsure(judge, text, quoted):
    verdict = judge(f"{text}done\n")
    assert "may have failed" in verdict.summary and UNSURE in verdict.summary and f'{quoted}".' in verdict.summary
    assert (verdict.causes[0], verdict.next_steps[0]) == ("command_failed", Next.CHECK_RESULTS())


def test_a_failed_step_is_sure_unless_a_later_one_may_have_made_up_for_it(judge):
    assert UNSURE not in judge(SRUN_FAILED, steps=(BATCH, FAILED_STEP)).summary
    assert UNSURE in judge(SRUN_FAILED, steps=(BATCH, FAILED_STEP, Step("1", "test", state="COMPLETED"))).summary


def test_a_step_that_the_script_stopped_may_end_with_a_shells_status(judge):
    text = "srun: forcing job termination\nKilled\nsrun: error: n1: task 0: Exited with exit code 137\n"
    assert judge(text).causes == judge(text, steps_exit_code=ExitCode(137)).causes == []


def test_a_line_far_above_the_end_may_not_be_what_ended_the_job(judge):
    missing = UNCAUGHT.format("ModuleNotFoundError: No module named 'apex'")
    early = judge(missing + "1\n" * 100 + "3 columns, expected 4\n", "FAILED", exit_code=ExitCode(2))
    assert UNSURE in early.summary and early.next_steps[0] == Next.READ_OUTPUT()
    last = judge(missing, "FAILED", exit_code=ExitCode(1))
    assert UNSURE not in last.summary and last.next_steps == [Next.ACTIVATE()]


@pytest.mark.parametrize(
    ("file", "missing", "place"),
    [
        ("tools.py", "'tools'", ""),
        ("src/tools/io.py", "'tools'", "/src"),
        ("lib/tools/io.py", "'tools.io'", "/lib"),
        ("tools/run.log", "'tools'", None),
        ("other.py", "'tools'", None),
    ],
)
def test_a_missing_module_may_be_the_users_own_file(judge, tmp_path, file, missing, place):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).touch()
    text = UNCAUGHT.format(f"ModuleNotFoundError: No module named {missing}")
    (step,) = judge(text, "FAILED", exit_code=ExitCode(1)).next_steps
    assert step == Next.ACTIVATE() if place is None else f"`export PYTHONPATH={tmp_path}{place}:$PYTHONPATH`" in step


@pytest.mark.parametrize(
    ("line", "step"),
    [
        ("numpy._core._exceptions._ArrayMemoryError: Unable to allocate 728. TiB for an array", Next.MEND_SIZE),
        ("MemoryError: Unable to allocate 6.94 EiB for an array", Next.MEND_SIZE),
        ("Error: cannot allocate vector of size 74505.8 Gb\nExecution halted", Next.MEND_SIZE),
        (
            UNCAUGHT.format("RuntimeError: can't allocate memory: you tried to allocate 4000000000000 bytes"),
            Next.MEND_SIZE,
        ),
        ("MemoryError: Unable to allocate 74.5 GiB for an array", Next.LARGER_NODES),
        ("MemoryError: Unable to allocate 7.45 GiB for an array", Next.RAISE_HEAP),
        ("MemoryError", Next.RAISE_HEAP),
    ],
)
def test_more_memory_is_advised_only_if_a_node_has_it(judge, line, step):
    verdict = judge(f"{line}\n", "FAILED", ceiling=Ceiling(None, 64 << 10, 512 << 10), exit_code=ExitCode(1))
    assert verdict.next_steps == [step(largest="512 GiB")]


def test_a_trap_is_advised_only_if_the_signal_killed_the_script(judge):
    line, handle = "srun: error: n1: task 0: User defined signal 1\n", Next.HANDLE_SIGNAL(signal="USR1")
    assert judge("", "FAILED", exit_code=ExitCode(signal=10)).next_steps == [Next.TRAP_SIGNAL(signal="USR1")]
    assert judge(line, "FAILED", exit_code=ExitCode(138)).next_steps == [handle]
    for text in (line, ""):
        steps = judge(text, steps_exit_code=ExitCode(signal=10)).next_steps
        assert steps == [Next.CHECK_RESULTS(), handle, Next.STOP_AT_FAILURE()]


def test_chmod_is_advised_only_for_a_command(judge):
    line = f"{SCRIPT}: line 2: /etc/result: Permission denied\n"
    assert judge(line, "FAILED", exit_code=ExitCode(1)).next_steps == [Next.CHECK_PERMISSION()]
    assert judge(line, "FAILED", exit_code=ExitCode(126)).next_steps == [Next.MAKE_EXECUTABLE()]


def test_a_silent_kill_has_something_to_try(judge):
    assert judge("", "FAILED", exit_code=ExitCode(signal=9)).next_steps == [Next.SUSPECT_MEMORY()]


@pytest.mark.parametrize("prefix", ["slurmstepd-n1: ", "[2026-01-01T00:00:00.000] "])
def test_an_idle_job_that_may_have_printed_to_its_end_is_not_said_to_hang(judge, prefix):
    stop = f"{prefix}error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***\n"
    idle = {"state": "TIMEOUT", "steps": (IDLE_BATCH,)}
    for verdict in (judge(f"file 30\n{stop}", **idle), judge(stop, stdout="file 30\n", **idle)):
        assert UNSURE in verdict.summary
        assert verdict.next_steps == [Next.FIND_THE_HANG_IF_STUCK(), Next.MORE_TIME_IF_BUSY(options="--time=0:20:00")]
    for verdict in (judge(stop, **idle), judge(stop, stdout="file 1\n", stdout_age=500, **idle)):
        assert UNSURE not in verdict.summary and verdict.next_steps == [Next.FIND_THE_HANG()]


def test_a_rerun_names_the_tasks_in_doubt_and_the_old_size(judge):
    tasks = [
        Tasks([0, 6], "COMPLETED", judge(""), None),
        Tasks([2], "FAILED", judge("", "FAILED", exit_code=ExitCode(1)), None),
        Tasks([4], "COMPLETED", judge(UNCAUGHT.format("KeyError")), None),
    ]
    _, verdict = judge_tasks("5", tasks)
    assert verdict.summary.startswith("Of 4 tasks in array 5, 1 failed, 1 may have failed and 2 completed.")
    old = "SLURM_ARRAY_TASK_COUNT=4 SLURM_ARRAY_TASK_MIN=0 SLURM_ARRAY_TASK_MAX=6 SLURM_ARRAY_TASK_STEP=2"
    assert verdict.next_steps[-3:] == [
        Next.RERUN(options="--array=2,4"),
        Next.CHECK_TASKS_FIRST(tasks="task 4"),
        Next.KEEP_ARRAY_SIZE(values=old),
    ]


def test_a_job_whose_work_may_be_on_a_node_with_no_step_is_not_idle(judge):
    assert judge("", "TIMEOUT", steps=(IDLE_BATCH,)).causes == ["idle"]
    assert judge("", "TIMEOUT", steps=(IDLE_BATCH,), nodes=("n1", "n2")).causes == []


def test_an_errors_reason_chooses_the_next_step(judge):
    verdict = judge(UNCAUGHT.format("OSError: [Errno 116] Stale file handle"), "FAILED", exit_code=ExitCode(1))
    assert (verdict.causes, verdict.next_steps) == (["file_system"], [Next.SUBMIT_AND_TELL()])


def test_only_a_job_that_failed_has_its_last_error_quoted(judge):
    text = "reading\nsolver: invalid mesh at cell 4\n" + "summary\n" * 30
    verdict = judge(text, "FAILED", exit_code=ExitCode(1))
    assert verdict.summary.endswith('may have the cause: "solver: invalid mesh at cell 4".')
    assert (verdict.causes, verdict.next_steps) == ([], [Next.MEND_IF_CAUSE()])
    assert judge(text).next_steps == []


@pytest.mark.parametrize(
    ("body", "causes", "is_in_doubt"),
    [
        ("for n in 1 2; do work $n & done\necho done", ["background"], True),
        ("first &\nsecond", [], True),
        ("srun ray start --head --block &\nwork", [], False),
        ("work &\nwait", [], False),
        ("seq 3 | while read n; do work $n & done\nwait", ["background"], True),
        ("seq 3 | { while read n; do work $n & done; wait; }", [], False),
        ("(cd a; work &)\nwait", ["background"], True),
        ("(first & second & wait) &\n(cd a; work) | tee log &\nwait", [], False),
        ("for n in 1 2 3; do work $n &\n((n % 2)) || wait; done", [], True),
        ("for n in 1 2 3; do work $n &\nif ((n == 2)); then wait; fi; done\nwait", [], False),
        ("cd a && for n in 1 2; do work $n &\nwait $!; done", [], False),
        ("first &\nsecond &\nwait $!", [], True),
        ("first &\nwait $!\nsecond &\nwait $!", [], False),
        ("for n in 1 2; do work $n & done\nwait -n", [], True),
        ('for n in 1 2; do work $n & pids="$pids $!"; done\nwait $pids', [], False),
        ("first &\nwork\nkill $!", [], False),
        ("nvidia-smi -l 5 &\nwork", [], False),
        ("work 2>&1 && echo 'a & b' &>log", [], False),
        ("trap 'rm -r $tmp' EXIT\nwork &", ["background"], True),
        ("work &\ntrap 'kill $!; wait' TERM", ["background"], True),
        ("trap wait EXIT\nwork &", [], False),
        ("trap wait EXIT\nwork &\ntrap - EXIT", ["background"], True),
        ("end() { wait; }\ntrap -- 'echo $(date); end' 0\nwork &", [], False),
        ("trap 'kill $(jobs -p)' EXIT\nhelper &\nwork", [], False),
        ("trap 'kill $(jobs -p)' EXIT\nwork &", ["background"], True),
        ("finish() { wait; }\nwork &\nfinish", [], False),
        ("finish() { wait; }\nwork &", ["background"], True),
        ("finish() { wait; }\nfirst &\nfinish\nsecond &", ["background"], True),
        ("start() { work $1 & }\nstart 1\nstart 2", ["background"], True),
        ("start() { work $1 & }\nstart 1\nstart 2\nwait", [], False),
        ("start() { work $1 & }\nstart 1 &\nwait", ["background"], True),
        ("both() { first & second & wait; }\nboth &\nwait", [], False),
        ("again() { again; again; }\nwork &\nagain\nwait", [], False),
        ("die() { kill 0; exit 1; }\nwork &\n[ -d a ] || die", ["background"], True),
        ("(first & second & wait) &", ["background"], True),
        ("(helper & work) &\nwait", [], True),
        ("first &\nnvidia-smi -l 5 &\nsecond", [], True),
        ("while :; do ps; sleep 60; done &\nwork", [], False),
        ("first & a=$!\nsecond & b=$!\nwait $a", [], True),
        ('first & a=$!\nsecond & b=$!\nwait "$a"\nwait ${b}', [], False),
        ('for n in 1 2; do work $n & all[n]=$!; done\nfor one in "${all[@]}"; do wait $one; done', [], False),
        ('first & all+=($!)\nsecond & all+=($!)\nwait "${all[@]}"', [], False),
        ("if test -e a; then first & else second & fi\nwait $!", [], False),
        ('first & a=$!\nsecond & b=$!\na="$a $b"\nwait $a', [], False),
        ("start() { first & }\nsecond & b=$!\nstart; a=$!\nwait $a $b", [], False),
        ('first & a=$!; all=$a\nsecond & all="$all $!"\nfor a in $all; do wait $a; done', [], False),
        ("helper & a=$!\nwork &\nkill $a", ["background"], True),
        ("work & a=$!\nwhile kill -0 $a; do sleep 1; done", [], False),
        ("for n in 1 2; do work $n & done\nwait -n && wait -n", [], False),
        ("for n in 1 2 3; do work $n &\nwhile [ $(jobs | wc -l) = 2 ]; do wait -n; done; done", [], True),
        ("bash -c 'work &'\nwait", ["background"], True),
        ('bash -c "work \\"a & b\\""', [], False),
        ('eval "$command &"', ["background"], True),
        ('eval "$command &"\nwait', [], False),
        ("screen -dmS name work", ["background"], True),
    ],
)
def test_a_script_that_does_not_wait(judge, body, causes, is_in_doubt):
    verdict = judge("", script=f"#!/bin/bash\n{body}\n")
    assert (verdict.causes, UNSURE in verdict.summary) == (causes, is_in_doubt)
    assert verdict.next_steps == [Next.WAIT_FOR_BACKGROUND()] * is_in_doubt


@pytest.fixture
def with_scripts(judge, tmp_path):
    (tmp_path / "sub").mkdir()
    for name, body in {
        "leaves.sh": "work &",
        "sub/plain": "#!/bin/sh\nwork &",
        "sub/outer.sh": "bash sub/plain",
        "waits.sh": "work &\nwait",
        "ends.sh": "wait",
        "itself.sh": "work\n[ -e done ] || ./itself.sh",
        "setup.sh": "agent &",
        "program": "#!/usr/bin/python\na & b",
        "endless.sh": "./endless.sh\n" * 2000,
        "long.sh": "work\n" * 30_000,
    }.items():
        (tmp_path / name).write_text(f"{body}\n")
    os.mkfifo(tmp_path / "fifo.sh")
    return lambda body, **fields: judge("", script=f"#!/bin/bash\n{body}\n", **fields)


@pytest.mark.parametrize(
    "body",
    [
        "./leaves.sh",
        "bash -eo pipefail leaves.sh\nwait",
        ". leaves.sh",
        "./leaves.sh &\nwait",
        "cd sub\n./plain",
        "(cd sub; ls)\nsh sub/outer.sh",
        'code=$SLURM_SUBMIT_DIR/sub\n"${code}/plain"',
        "source setup.sh",
    ],
)
def test_another_script_that_does_not_wait(with_scripts, body):
    verdict = with_scripts(body)
    assert verdict.causes == ["background"] and '", which starts "' in verdict.summary


@pytest.mark.parametrize("body", ["srun -n2 ./leaves.sh", "./leaves.sh\nmore_work"])
def test_other_work_may_outlast_what_another_script_left(with_scripts, body):
    verdict = with_scripts(body)
    assert 'runs "./leaves.sh", which starts "work"' in verdict.summary and UNSURE in verdict.summary


@pytest.mark.parametrize(
    "body",
    [
        "./waits.sh",
        "source leaves.sh\nwait",
        "work &\n. ./ends.sh",
        "./program ./leaves.sh",
        "cp leaves.sh copy.sh\nsbatch leaves.sh",
        "source setup.sh\nsource $VENV/bin/activate\n$BIN/solver",
        'eval "$(conda shell.bash hook)"\n/usr/bin/srun /bin/true',
    ],
)
def test_other_scripts_that_leave_nothing(with_scripts, body):
    assert with_scripts(body).summary.endswith("with exit status 0.")


@pytest.mark.parametrize(
    "body",
    [
        "./gone.sh",
        "bash $WHERE/waits.sh",
        "cd $WHERE\n./waits.sh",
        "bash fifo.sh",
        "./long.sh",
        "./endless.sh",
        "./itself.sh",
        "cat commands | bash",
        "work & if then",
    ],
)
def test_a_script_that_cannot_be_followed_is_doubted_and_not_blamed(with_scripts, body):
    verdict = with_scripts(body)
    assert verdict.summary.endswith("whether it left commands running is not known.") and not verdict.causes


def test_a_script_that_changed_after_the_job_is_not_believed(with_scripts, tmp_path):
    os.utime(tmp_path / "leaves.sh", (datetime.now().timestamp() + 60,) * 2)
    verdict = with_scripts("./leaves.sh")
    assert "could not be read as it was then" in verdict.summary and not verdict.causes


def test_a_script_of_another_user_is_not_quoted(with_scripts, tmp_path):
    job = job_with("None", "COMPLETED").changed(user_id=os.geteuid() + 1, directory=str(tmp_path))
    found = BatchScript("#!/bin/sh\n./leaves.sh\n", job).background
    assert not found.unawaited and "could not be read" in found.unread


def test_an_earlier_exception_does_not_hide_the_last(judge):
    text = UNCAUGHT.format("ModuleNotFoundError: No module named 'tqdm'") + UNCAUGHT.format("KeyError: 'lr'")
    verdict = judge(text, "FAILED", exit_code=ExitCode(1))
    assert "KeyError: 'lr'" in verdict.summary and "not certain that the first led to the last" in verdict.summary


@pytest.mark.parametrize(("status", "is_in_doubt"), [(127, False), (2, True)])
def test_a_failure_that_gives_another_status_is_doubted(judge, status, is_in_doubt):
    text = f"{SCRIPT}: line 2: nvidia-smi: command not found\nnot converged\n"
    assert ("another exit status" in judge(text, "FAILED", exit_code=ExitCode(status)).summary) == is_in_doubt


def test_a_refused_connection_to_this_node_is_not_blamed_on_the_internet(judge):
    text = UNCAUGHT.format("urllib.error.URLError: <urlopen error [Errno 111] Connection refused>")
    assert judge(text, "FAILED", exit_code=ExitCode(1)).next_steps == [Next.MEND_ERROR()]


def test_a_traceback_that_it_may_have_survived_is_told_and_not_blamed(judge):
    verdict = judge(CAUGHT.format("MemoryError"))
    assert 'may have survived: "MemoryError"' in verdict.summary and not verdict.causes


def test_a_killed_step_shows_that_other_work_did_not_outlast_it(judge):
    verdict = judge(
        "", script="#!/bin/sh\nsrun first &\nsecond\n", steps=(BATCH, Step("0", "first", state="CANCELLED"))
    )
    assert verdict.causes == ["background"] and "likely to be unfinished" in verdict.summary


def test_without_the_script_only_a_killed_step_raises_doubt(judge):
    assert judge("", script="", steps=(BATCH,)).next_steps == []
    killed = Step("0", "work", state="CANCELLED")
    assert judge("", script="", steps=(BATCH, killed)).next_steps == [Next.WAIT_FOR_BACKGROUND()]


def test_an_array_keeps_the_doubt_about_one_task(judge):
    verdicts = [judge("fine\n"), judge(CAUGHT.format("MemoryError")), judge("fine\n")]
    _, verdict = judge_tasks("5", [Tasks([at], "COMPLETED", one, None) for at, one in enumerate(verdicts)])
    assert "may have survived" in verdict.summary and [group.tasks for group in verdict.tasks] == ["1", "0,2"]


def test_an_array_says_what_was_not_read(judge):
    _, verdict = judge_tasks("5", [Tasks([at], "COMPLETED", judge("", script=""), None) for at in (1, 2)])
    line, _ = verdict.evidence
    assert "2 tasks that completed, such as task 1. Its script could not be read" in line


def test_a_crash_in_a_shared_output_may_be_any_tasks(judge):
    verdict = judge(UNCAUGHT.format("KeyError: 1"), job_id=99, array_job_id=98, array_task_id=987654)
    assert verdict.summary.endswith('may be this task\'s: "KeyError: 1".') and not verdict.causes


@pytest.mark.parametrize(("paths", "words"), [((), "no longer has the path"), ((os.devnull,), "went to /dev/null")])
def test_an_output_that_was_not_searched_is_named(paths, words):
    add_output(ending := Ending(job_with("None", "COMPLETED").changed(steps=(BATCH,)), paths=paths), None)
    assert words in " ".join(judge_ended(ending).unread)


@pytest.mark.parametrize(("state", "status", "kind"), [("COMPLETED", 0, "completed"), ("FAILED", 143, "exit_code")])
def test_a_step_that_was_stopped_with_no_line_may_have_run_out_of_time(judge, state, status, kind):
    text = "srun: error: n1: task 0: Terminated\n"
    verdict = judge(text, state, exit_code=ExitCode(status), steps_exit_code=ExitCode(signal=15))
    assert verdict.kind == kind and "own time limit" in " ".join(verdict.evidence)


def test_a_job_that_fell_idle_has_its_last_error_quoted(judge):
    text = "[2026-01-01 10:00:00] [error] The model is for another sample rate\n"
    assert "another sample rate" in judge(text, "TIMEOUT", steps=(IDLE_BATCH,)).summary
    assert "another sample rate" not in judge(text, "TIMEOUT").summary


def test_an_interrupt_may_be_the_warning_of_the_time_limit(judge):
    verdict = judge(UNCAUGHT.format("KeyboardInterrupt"), "FAILED", exit_code=ExitCode(signal=2))
    assert verdict.next_steps == [Next.SUSPECT_WARNING()]


def test_the_record_that_cancelled_tasks_leave_behind_is_no_task():
    left = Job(6, state="CANCELLED", **scontrol_jobs._ids("ArrayJobId=6 ArrayTaskId=4294967294"))
    first = Job(8, state="CANCELLED", array_job_id=6, array_task_id=1)
    recorded = [first, left.changed(waiting_tasks="3-4")]
    _, verdict = judge_array("6", [left, first], recorded, ClusterThatShows(), "python")
    assert (verdict.rerun, left.display_id) == ("--array=1,3-4", "6")
    assert verdict.summary.startswith("Of 3 tasks") and "no record of waiting tasks" in verdict.evidence[-1]


@pytest.mark.parametrize(
    "body",
    [
        "python starts_workers.py",
        "ssh n2 'work &'",
        "source activate\nwork",
        "trap 'echo saved' USR1\nwork &\nwait\necho done",
        "work &\nwait $(cat other.pid)",
    ],
)
def test_completed_says_what_it_rests_on_and_adds_no_doubt(judge, body):
    verdict = judge("", script=f"#!/bin/bash\n{body}\n")
    assert BASIS_OF_COMPLETED in verdict.evidence and not (verdict.has_doubt or verdict.unread or verdict.next_steps)
    _, of_array = judge_tasks("5", [Tasks([at], "COMPLETED", verdict, None) for at in (1, 2)])
    assert of_array.evidence == [BASIS_OF_COMPLETED]


def test_a_librarys_complaint_does_not_replace_the_programs_exception(judge):
    noise = "E cuda_driver.cc:271] failed call to cuInit: CUDA_ERROR_NO_DEVICE: no CUDA-capable device is detected\n"
    verdict = judge(noise + UNCAUGHT.format("KeyError: 'x'"), "FAILED", exit_code=ExitCode(1))
    assert (verdict.causes, verdict.next_steps) == (["program_error"], [Next.MEND_ERROR()])
    assert "may be harmless" in verdict.summary
    launcher = UNCAUGHT.format("subprocess.CalledProcessError: Command 'a' returned non-zero exit status 1.")
    assert judge(noise + launcher, "FAILED", exit_code=ExitCode(1)).next_steps == [Next.ASK_FOR_GPU()]


@pytest.mark.parametrize("logged", ["INFO:root:saving", "WARNING:root:slow disk", "retrying with batch 16"])
def test_the_exception_at_the_end_of_a_failed_job_counts_whatever_was_logged_before(judge, logged):
    text = f"RuntimeError: CUDA out of memory.\n{logged}\n" + UNCAUGHT.format("KeyError: 'x'")
    verdict = judge(text, "FAILED", exit_code=ExitCode(1))
    assert "KeyError: 'x'" in verdict.summary and Next.MEND_ERROR() in verdict.next_steps
    assert "not certain that the first led to the last" in verdict.summary


def test_a_crash_after_a_line_of_progress_is_a_crash(judge):
    assert "command_failed" in judge("INFO:root:epoch 3\n" + UNCAUGHT.format("KeyError: 'x'") + "done\n").causes


def test_a_wait_that_a_trap_cut_short_is_told_to_wait_again(judge):
    verdict = judge("checkpointing\n", "FAILED", exit_code=ExitCode(138))
    assert "a trap cuts short" in verdict.summary and verdict.next_steps[0] == Next.TRAP_SIGNAL(signal="USR1")
    of_a_step = judge("", "FAILED", exit_code=ExitCode(138), steps_exit_code=ExitCode(signal=10))
    assert of_a_step.next_steps == [Next.HANDLE_SIGNAL(signal="USR1")]


@pytest.mark.parametrize(
    ("line", "is_told"),
    [
        ("cp: cannot stat 'results.h5': No such file or directory", True),
        ("cp: cannot create regular file '/project/a': Permission denied", True),
        ("rsync error: error in file IO (code 11) at main.c(791)", True),
        ("tar: Exiting with failure status due to previous errors", True),
        ("cp: cannot stat '*.chk': No such file or directory", False),
        ("rm: cannot remove 'tmp': No such file or directory", False),
    ],
)
def test_a_copy_that_failed_at_the_end_is_told_and_not_blamed(judge, line, is_told):
    verdict = judge(f"{line}\nfinished\n")
    assert (line in verdict.summary, verdict.causes) == (is_told, [])


def test_a_task_that_ran_is_not_among_those_cancelled_before_they_started():
    ran = Job(8, state="COMPLETED", array_job_id=6, array_task_id=1)
    stale = Job(6, state="CANCELLED", array_job_id=6, waiting_tasks="1-3")
    _, verdict = judge_array("6", [], [ran, stale], ClusterThatShows(), "python")
    assert verdict.rerun == "--array=2-3" and "2 failed and 1 completed. Job 6_[2-3] was" in verdict.summary
