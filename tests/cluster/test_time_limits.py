"""Work that outlives its job, on real Slurm.

A time limit is at least a minute, so all the scenes of a release play side by side, and the tests read what they left.
Each scene has a folder, in which its job's output is `out`.
"""

import json
import random
import re

import pytest

from tests.cluster import harness

pytestmark = [pytest.mark.cluster, pytest.mark.slow, pytest.mark.releases("20.11", "26.05")]

SETUP = """
sed -i '/^PartitionName=/d' /etc/slurm/slurm.conf
cat >>/etc/slurm/slurm.conf <<END
AuthInfo=cred_expire=5
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=5
PartitionName=batch Nodes=n[1-2] Default=YES PreemptMode=OFF
PartitionName=low Nodes=n[3-4] PriorityTier=1
PartitionName=grace Nodes=n[3-4] PriorityTier=1 PreemptMode=CANCEL GraceTime=300
PartitionName=high Nodes=n[3-4] PriorityTier=2 PreemptMode=OFF
END
"""
# They run as root, which may suspend a job and extend its limit.
TOOLS = """
submit() { setpriv --reuid=user1 --regid=user1 --init-groups env HOME=/job/home USER=user1 \\
    sbatch --parsable -o out "$@"; }
await() { until eval "$1"; do sleep 0.3; done; }
"""
TWO_NODES = "-N2 --ntasks-per-node=1 -c1"
POOL = """import os, signal, sys, time, slurmkit
def note(text):
    with open("ran", "a") as file:
        print(text, file=file)
{task}
print("run", os.environ.get("SLURM_RESTART_COUNT", "0"), flush=True)
with slurmkit.Executor({options}, requeue=True) as pool:
    print("answer", sum(pool.map(task, {items})))
"""
SLEEPS = "def task(n):\n    time.sleep({})\n    note(n)\n    return n"
WAITS_IN_FIRST_RUN = """def task(n):
    time.sleep(600 if n >= 6 and "SLURM_RESTART_COUNT" not in os.environ else 0.2)
    note(n)
    return n"""
SAVES_ITS_STATE = """def task(n):
    def save(*_):
        note(f"warned {n}")
        sys.exit(75)
    signal.signal(signal.SIGUSR1, save)
    time.sleep(0 if os.path.exists("ran") else 600)
    return n"""
STEP = "[ -e began ] || srun --overlap -n1 sh -c 'touch began; exec sleep 600'"
RUNS_A_STEP = (
    f"import subprocess\ndef task(n):\n    n == 3 or subprocess.run({STEP!r}, shell=True, check=True)\n    return n"
)
IGNORES_ITS_STEP = f"def task(n):\n    return n if n == 3 or not os.system({STEP!r}) else 0"
WARN_THE_STEP = "await '[[ -e began ]]'; sleep 5; scancel --signal=USR1 $job"
CLOCK = """import os, time, slurmkit
def note(name):
    while not os.path.exists(name):
        slurmkit.time_left()
        time.sleep(0.01)
    print(name, time.time() + slurmkit.time_left().total_seconds(), flush=True)
for name in ("first", "resumed", "extended", "cut"):
    note(name)
"""


def pool(task, items, options="2", journal="'journal'"):
    return {"job.py": POOL.format(task=task, items=items, options=f"{options}, journal={journal}")}


PYTHON = "--wrap 'python job.py'"
RUN = "--wrap 'echo run ${SLURM_RESTART_COUNT-0}; slurmkit run --requeue todo; echo status $?'"
WAITING_LINES = "".join(
    f'[ {n} -lt 6 -o -n "$SLURM_RESTART_COUNT" ] || sleep 600 && echo {n} | tee -a ran\n' for n in range(12)
)
# By name: the scene's files, and what root does in its folder.
SCENES = {
    "pool_example": ({}, "cp ../examples/long_sweep.* .; submit long_sweep.sbatch"),
    "run_example": (
        {},
        """submit ../examples/long_commands.sbatch
        await 'grep -qs requeuing out'; slurmkit run --status --json long_commands.txt >status""",
    ),
    "preempted_pool": (pool(WAITS_IN_FIRST_RUN, "range(12)"), f"submit -p low {TWO_NODES} {PYTHON}"),
    "preempted_run": ({"todo": WAITING_LINES}, f"submit -p low {TWO_NODES} {RUN}"),
    "grace": (pool(WAITS_IN_FIRST_RUN, "range(12)", "retries=0"), f"submit -p grace {TWO_NODES} {PYTHON}"),
    "preemptor": (
        {},
        """await '[[ $(cat ../preempted_*/ran ../grace/ran 2>/dev/null | wc -l) == 18 ]]'; sleep 3
        submit -p high -N2 --exclusive --wrap true""",
    ),
    "array": (
        pool(SLEEPS.format(6), "range(int(sys.argv[1]))", "1", "'journal' + sys.argv[1]"),
        "submit -t1 --array=1,10 -o out%a --wrap 'python job.py $SLURM_ARRAY_TASK_ID'",
    ),
    "worker_jobs": (pool(SAVES_ITS_STATE, "[7]", "1, where='jobs'"), f"submit -t1 {PYTHON}"),
    "cut": (
        pool(SLEEPS.format(6), "range(12)", "1"),
        f"job=$(submit -t60 {PYTHON}); await '[[ -s ran ]]'; scontrol update job=$job TimeLimit=1",
    ),
    "extended": (
        pool(SLEEPS.format(6), "range(12)", "1"),
        f"job=$(submit -t1 {PYTHON}); await '[[ -s ran ]]'; scontrol update job=$job TimeLimit=5",
    ),
    "too_long": (pool(SLEEPS.format(600), "[1]", "1"), f"submit -t1 {PYTHON}"),
    "fresh_seeds": (pool(SLEEPS.format(6), "[time.time() + n for n in range(99)]", "1"), f"submit -t1 {PYTHON}"),
    "unfinished": (
        {"todo": "trap 'echo warned; exit 75' USR1; [ -n \"$SLURM_RESTART_COUNT\" ] || { sleep 600 & wait; }\n"},
        f"submit -t1 {RUN}",
    ),
    "warned_step": (pool(RUNS_A_STEP, "[3, 4]", "1"), f"job=$(submit -n2 {PYTHON}); {WARN_THE_STEP}"),
    "ignored_step": (pool(IGNORES_ITS_STEP, "[3, 4]", "1"), f"job=$(submit -n2 {PYTHON}); {WARN_THE_STEP}"),
    "warned_line": ({"todo": f"true\n{STEP}\n"}, f"job=$(submit -n2 {RUN}); {WARN_THE_STEP}"),
    "never_finished": ({"todo": "exit 75\n"}, f"submit {RUN}"),
    "forbidden": ({"todo": "touch ran\n"}, f"submit --no-requeue {RUN}"),
    "salloc": ({"todo": "echo ran\n"}, "salloc -Q sh -c 'slurmkit run --requeue todo; slurmkit requeue' >out 2>&1"),
    "clock": (
        {"job.py": CLOCK},
        """job=$(submit -t4 --wrap 'exec python job.py')
        note() {
            date -d "$(squeue -hj $job -o %e)" "+$1 %s" >>truth; touch $1; await "grep -qs $1 out"
        }
        await '[[ -e out ]]'; note first
        scontrol suspend $job; sleep 6; scontrol resume $job; note resumed
        scontrol update job=$job TimeLimit=5; sleep 17; note extended
        scontrol update job=$job TimeLimit=3; sleep 17; note cut""",
    ),
    "by_hand": (
        {
            "job.sh": """#!/bin/bash
            run=${SLURM_RESTART_COUNT-0}
            [[ -z $1 ]] || { trap "echo TERM >>traps" TERM; trap "echo EXIT >>traps" EXIT; }
            echo run $run; echo error $run >&2
            slurmkit time-left >>left$SLURM_ARRAY_TASK_ID
            if ((run < 2 && ${SLURM_ARRAY_TASK_ID-2} == 2)); then slurmkit requeue; echo returned; fi
            """
        },
        """submit -t5 -o out%a -e 'err%3a' --array=1-2 job.sh
        submit -t5 -o appended --open-mode=append --array=2 job.sh trap
        submit -t9 -o het : -t5 job.sh""",
    ),
    "late_signal": (
        {
            "scontrol": """#!/bin/bash
            [[ $1 == requeue ]] || exec /usr/bin/scontrol "$@"
            (sleep 6; /usr/bin/scontrol "$@") &>/dev/null &
            """,
            "job.sh": """#!/bin/bash
            [[ -z $SLURM_RESTART_COUNT ]] || exit
            trap "echo TERM >>traps" TERM; trap "echo EXIT >>traps" EXIT
            PATH=$PWD:$PATH slurmkit requeue; echo returned >>traps
            """,
        },
        "submit job.sh",
    ),
    "in_a_step": (
        {
            "job.py": "import os, slurmkit\nprint('saved')\n"
            "slurmkit.time_left() if 'SLURM_RESTART_COUNT' in os.environ else slurmkit.requeue()"
        },
        "submit -t5 --wrap 'srun python job.py'",
    ),
    "survivor": (
        {
            "job.sh": """#!/bin/sh
            [ -z "$SLURM_RESTART_COUNT" ] || exit
            trap "echo TERM" TERM
            slurmkit requeue; echo status $?
            """
        },
        "submit --open-mode=append job.sh",
    ),
    "cancelled": (
        {"job.sh": "#!/bin/bash\ntrap 'slurmkit requeue' TERM\nslurmkit time-left; echo status $?; sleep 600 & wait\n"},
        "job=$(submit job.sh); await 'grep -qs status out'; scancel $job",
    ),
}


@pytest.fixture(scope="module", params=harness.VERSIONS)
def played(request):
    """Play every scene until the queue is empty. Returns a function that reads a scene's file."""
    with harness.start(request.param, "wide", SETUP) as cluster:
        script = f"{TOOLS}mkdir -m 777 home\n"
        for name, (files, actions) in SCENES.items():
            (cluster.folder / name).mkdir()
            (cluster.folder / name).chmod(0o777)
            for file, text in files.items():
                cluster.write(f"{name}/{file}", text)
            script += f"(cd {name}\n{actions}\n) &\nsleep 0.5\n"
        script += "wait; while [[ $(squeue -h) ]]; do sleep 2; done"
        ending = cluster.run(script, user="root", timeout=330, check=False)
        assert ending.returncode == 0, ending.stderr + cluster.run("squeue; tail */out*", user="root").stdout
        yield Played(cluster.folder)


class Played:
    def __init__(self, folder):
        self.folder = folder

    def read(self, name):
        return (self.folder / name).read_text()

    def found(self, pattern, name):
        return re.findall(pattern, self.read(name), re.M)

    def numbers(self, pattern, name):
        return sorted(map(int, self.found(pattern, name)))


@pytest.mark.parametrize("scene", ["pool_example", "run_example"])
def test_work_of_three_time_limits_ends_from_one_sbatch(played, scene):
    out, mean = f"{scene}/out", sum(random.Random(seed).random() for seed in range(96)) / 96
    answer = f"the mean of 96 seeds is {mean:.6f}" if scene == "pool_example" else "every seed is done"
    assert played.read(out).splitlines()[-1] == answer, played.read(out)
    assert played.numbers(r"^seed (\d+) is done", out) == list(range(96))
    assert played.numbers(r"requeuing job \d+ after its run (\d+)", out)[:2] == [1, 2]
    assert played.found(r"^slurmkit: at [\d:]+, \d+ done, \d+ left, 4 workers$", out)
    assert "TIME LIMIT" not in played.read(out) and not list((played.folder / scene).glob("out.*"))


def test_status_tells_another_shell_what_the_run_has_done(played):
    (status,) = json.loads(played.read("run_example/status"))["journals"]
    done, left = played.found(r"lines done: (\d+), left: (\d+)", "run_example/out")[0]
    assert (status["succeeded"], status["left"]) == (int(done), int(left))


@pytest.mark.parametrize("scene", ["preempted_pool", "preempted_run", "grace"])
def test_work_goes_on_after_a_preemption(played, scene):
    out = f"{scene}/out"
    assert played.found(r"^(?:run|answer|status) (\d+)$", out) == ["0", "1", "0" if "run" in scene else "66"]
    assert played.numbers(r"^(\d+)$", f"{scene}/ran") == list(range(12))
    assert scene != "preempted_run" or played.numbers(r"^(\d+)$", out) == list(range(12))
    assert ("as it is being preempted" in played.read(out)) == (scene == "grace")


def test_only_the_task_of_an_array_that_needs_it_is_requeued(played):
    assert played.found(r"^(?:run|answer) (\d+)", "array/out1") == ["0", "0"]
    assert played.found(r"^(?:run|answer) (\d+)", "array/out10") == ["0", "1", "45"]
    assert played.numbers(r"^(\d+)$", "array/ran") == [0, *range(10)]
    assert "no further task can finish" in played.read("array/out10")


def test_a_task_in_a_worker_job_is_warned_and_its_exit_does_not_end_the_script(played):
    assert played.found(r"^(?:run|answer) (\d+)", "worker_jobs/out") == ["0", "1", "7"]
    assert played.read("worker_jobs/ran") == "warned 7\n"


def test_a_changed_limit_counts(played):
    assert played.found(r"^(?:run|answer) (\d+)", "extended/out") == ["0", "66"]
    assert played.found(r"^answer (\d+)", "cut/out") == ["66"] and played.found("^run 1", "cut/out")
    assert played.numbers(r"^(\d+)$", "cut/ran") == list(range(12))


@pytest.mark.parametrize(
    ("scene", "runs", "cause"),
    [
        ("too_long", 1, "no task finished in this run"),
        ("fresh_seeds", 2, "this run reused 0 of the"),
        ("never_finished", 6, "no line has finished in 6 runs in a row"),
    ],
)
def test_a_job_that_makes_no_progress_fails_and_says_why(played, scene, runs, cause):
    assert played.numbers(r"^run (\d+)", f"{scene}/out") == list(range(runs))
    assert f"is not requeued: {cause}" in played.read(f"{scene}/out")
    assert not played.found("^answer|^status 0", f"{scene}/out")


def test_a_line_that_exits_with_75_when_it_is_warned_goes_on_in_the_next_run(played):
    assert played.found(r"^(?:run \d|warned|status \d+)$", "unfinished/out") == ["run 0", "warned", "run 1", "status 0"]


def test_where_a_requeue_is_impossible_the_start_says_so(played):
    assert "submit it with sbatch --requeue\nstatus 2" in played.read("forbidden/out")
    assert not (played.folder / "forbidden/ran").exists()
    warning, ran, error = played.read("salloc/out").splitlines()
    assert "--requeue has no effect" in warning and ran == "ran" and "only batch jobs" in error


def test_time_left_follows_a_suspension_an_extension_and_a_cut(played):
    ours, slurms = (dict(played.found(r"^(\w+) ([\d.]+)$", f"clock/{name}")) for name in ("out", "truth"))
    assert len(set(slurms.values())) == 4
    assert {name: float(end) for name, end in ours.items()} == pytest.approx(
        {name: float(end) for name, end in slurms.items()}, abs=1
    )


@pytest.mark.parametrize(
    ("file", "words"), [("out2", "run"), ("err002", "error"), ("appended", "run error"), ("het", "run error")]
)
def test_requeue_keeps_the_earlier_output_once(played, file, words):
    expected = [f"{word} {run}" for run in range(3) for word in words.split()]
    assert played.found(r"^(?:run \d|error \d|returned)$", f"by_hand/{file}") == expected, played.read(
        f"by_hand/{file}"
    )
    assert not list((played.folder / "by_hand").glob(f"{file}.*"))


def test_requeue_lets_a_scripts_traps_run(played):
    assert played.read("by_hand/traps").split() == ["TERM", "EXIT", "TERM", "EXIT", "EXIT"]
    assert played.read("late_signal/traps").split() == ["TERM", "EXIT"]


def test_requeue_keeps_the_last_line_that_a_step_printed(played):
    assert played.found("^saved$", "in_a_step/out") == ["saved"] * 2


def test_a_script_that_chooses_to_survive_sigterm_runs_its_trap_and_is_told(played):
    said = played.found(r"^TERM$|^status \d+$|goes on unless", "survivor/out")
    assert said == ["goes on unless", "TERM", "status 75"]


def test_a_task_or_line_whose_step_a_warning_has_killed_runs_again(played):
    assert played.found(r"^(?:answer|status) \d+", "warned_step/out") == ["answer 7"]
    assert played.found(r"^(?:answer|status) \d+", "ignored_step/out") == ["answer 7"]
    assert played.found(r"^(?:answer|status) \d+", "warned_line/out") == ["status 0"]


def test_time_left_and_requeue_are_of_one_task_and_of_a_whole_heterogeneous_job(played):
    assert played.read("by_hand/out1") == "run 0\n"
    for file in ("left", "left1", "left2"):
        assert all(240 < left <= 300 for left in played.numbers(r"^(\d+)$", f"by_hand/{file}") or [0]), file


def test_a_job_that_is_cancelled_cannot_requeue_itself(played):
    assert played.found(r"^status \d", "cancelled/out") == ["status 1"]
    assert "has been cancelled or requeued already" in played.read("cancelled/out")
