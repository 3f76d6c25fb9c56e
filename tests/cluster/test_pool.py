"""The pool on real Slurm. The lab's nodes claim more CPUs than this machine has, so tasks wait rather than work."""

import json
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from slurmkit.notation.releases import Release
from tests.cluster import harness
from tests.pool import behaviour
from tests.pool.programs import PROGRAMS

pytestmark = [pytest.mark.cluster, pytest.mark.releases("26.05"), pytest.mark.slow]
DRIVERS = Path(__file__).parent / "pool_drivers"
SETUP = """
sed -i 's/^DefMemPerCPU=.*/DefMemPerCPU=400/' /etc/slurm/slurm.conf
cat >>/etc/slurm/slurm.conf <<CONF
MaxArraySize=4
Licenses=a:1,b:1,c:1,d:1
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherFrequency=2
JobAcctGatherParams=OverMemoryKill
PartitionName=urgent Nodes=ALL PriorityTier=9
PartitionName=brief Nodes=ALL MaxTime=5
CONF
# The firewall between the nodes and 127.0.0.9.
ip rule add pref 9 table local
ip rule del pref 0
ip rule add pref 1 to 127.0.0.9 prohibit
"""
UNEVEN = "-w n1,n2 -N2 -n3 -c2 -m plane=2"  # 4 CPUs on n1 and 2 on n2
TIMEOUT = 400
REFUSED = """import slurmkit
for options in {options}:
    with slurmkit.Executor(1, where="jobs", **options) as pool:
        print(repr(pool.submit(int).exception()))"""


def copy_drivers(cluster):
    for program in (*DRIVERS.glob("*.py"), behaviour.__file__):
        shutil.copy(program, cluster.folder)


@pytest.fixture(scope="module", params=harness.VERSIONS)
def cluster(request):
    with harness.start(request.param, "wide", SETUP) as cluster:
        copy_drivers(cluster)
        # This is mostly waiting, so it runs beside the tests, as another user.
        program = "import slurmkit.pool.transport.driver as driver; driver.CONNECT_SECONDS = 3\n"
        program += REFUSED.format(options=[{"address": "127.0.0.9", "sbatch": ["-w", "n2"]}])
        cluster.run(f"python {cluster.write('unreachable.py', program)} &>unreachable.out &", user="user2")
        yield cluster


@pytest.fixture(autouse=True)
def nothing_is_left(cluster):
    """However a driver ended, its jobs leave the queue, its processes end and its files are deleted."""
    yield
    left = "squeue -h --me; pgrep -a -u user1 'python|srun'; find ~/.cache/slurmkit /tmp -mindepth 1 -user user1 2>&-"
    done = cluster.run(f"for _ in $(seq 300); do [[ $({left}) ]] || exit 0; sleep 0.2; done; {left}; scancel -u user1")
    assert not done.stdout


def python(cluster, program, before="", **options):
    script = (
        f"{before} python - <<'END'\nimport os, subprocess, time, slurmkit\nfrom behaviour import *\n{program}\nEND"
    )
    return cluster.run(script, timeout=TIMEOUT, **options)


def together(*actions):
    """For scenarios that mostly wait on Slurm's timers."""
    with ThreadPoolExecutor(len(actions)) as threads:
        return list(threads.map(lambda action: action(), actions))


def test_an_uneven_job_uses_both_nodes_in_proportion_and_loses_no_line(cluster):
    program = """import os, time, slurmkit
def work(item):
    time.sleep(0.01)
    print(item, os.environ["SLURMD_NODENAME"], os.getpid(), os.environ["SLURM_STEP_ID"])
slurmkit.Executor().map(work, range(256))  # neither read nor shut down
"""
    script, tasks = cluster.write("lines.py", program), Counter()
    for _ in range(10):
        rows = [
            line.split() for line in cluster.job(f"sbatch {UNEVEN}", f"python {script}", timeout=TIMEOUT).splitlines()
        ]
        assert sorted(row[0] for row in rows) == sorted(map(str, range(256)))
        assert Counter(node for node, _ in {(row[1], row[2]) for row in rows}) == {"n1": 4, "n2": 2}
        assert {row[3] for row in rows} == {"0", "1"}
        tasks.update(row[1] for row in rows)
    print(tasks)
    assert tasks["n1"] / 2560 == pytest.approx(4 / 6, abs=0.1)


def test_every_placement_behaves_alike(cluster):
    for done in together(
        lambda: cluster.run("salloc -Q -N2 python behaviour.py auto", timeout=TIMEOUT),
        lambda: cluster.run("python behaviour.py jobs", timeout=TIMEOUT),
    ):
        assert done.stdout.splitlines() == [f"passed {check.__name__}" for check in behaviour.CHECKS]
        assert not done.stderr


@pytest.mark.parametrize(  # the oldest and the newest Python
    "half", [pytest.param(at, marks=pytest.mark.releases(release)) for at, release in enumerate(("20.11", "26.05"))]
)
def test_programs_get_what_plain_python_gives_on_two_nodes(cluster, half):
    shutil.copytree(PROGRAMS[0].parent, cluster.folder / "programs", dirs_exist_ok=True)
    runs = [f"salloc -Q -N2 python programs/{program.name} allocation" for program in PROGRAMS[half::2]]
    # Each release of Slurm comes with another Python, which a local pool must meet too.
    runs.append("python programs/multiprocessing_objects.py local")
    for run in runs:
        done = cluster.run(run, timeout=TIMEOUT)
        assert (done.stdout, done.stderr) == ("passed\n", ""), run


def test_a_journal_serves_every_placement_and_follows_the_files_that_other_nodes_read(cluster):
    program = """import os, pathlib, sys, slurmkit
def shout(source):
    return os.popen(f"cat {source}").read().upper()
with slurmkit.Executor(2, where=sys.argv[1], journal="shouts") as pool:
    print(*pool.map(shout, sorted(pathlib.Path().glob("*.in"))), pool.summary().reused)"""
    script = f"python {cluster.write('shouts.py', program)}"
    first = f"printf a >1.in; printf b >2.in; salloc -Q -N2 {script} allocation"
    done = cluster.run(f"{first}; printf c >2.in; {script} jobs; {script} local", timeout=TIMEOUT)
    assert done.stdout.splitlines() == ["A B 0", "A C 1", "A C 2"] and "as 2.in changed" in done.stderr


def test_steps_are_sized_by_memory_let_tasks_call_srun_and_are_replaced(cluster):
    program = """
def look(_):
    time.sleep(0.1)
    return os.environ["SLURMD_NODENAME"], os.getpid(), slurmkit.memory() >> 20
def lose_step(path):
    if count_run(path) == 1:
        subprocess.run(["scancel", f"{os.environ['SLURM_JOB_ID']}.{os.environ['SLURM_STEP_ID']}"])
        time.sleep(300)
with slurmkit.Executor(memory_per_worker="700M") as pool:
    print(sorted((node, mib) for node, _, mib in set(pool.map(look, range(9)))))
    shell = lambda command: sorted(subprocess.check_output(command, shell=True, text=True).split())
    print(*pool.map(shell, [f"{SRUN} -N2 -n2 hostname", f"{SRUN} -N1 -n1 -w n1 -c2 slurmkit cpus"]))
    pool.submit(lose_step, "step-attempts").result()
    wait_until(lambda: len(set(pool.map(look, range(9)))) == 3)
print(pool.summary().retries)"""
    srun = "srun --overlap" if Release(cluster.version).overlap_shares_only_cpus else "srun"
    program, cpus = f"SRUN = {srun!r}{program}", min(2, behaviour.slurmkit.cpus())
    assert python(cluster, program, f"salloc -Q {UNEVEN} --mem-per-cpu=400").stdout.splitlines() == [
        "[('n1', 700), ('n1', 700), ('n2', 700)]",
        f"['n1', 'n2'] ['{cpus}']",
        "1",
    ]


def test_a_heterogeneous_job_is_used_whole(cluster):
    program = """with slurmkit.Executor(threads_per_worker=2) as pool:
    print(*sorted(pool.map(lambda _: os.environ["SLURMD_NODENAME"], range(3))))"""
    assert python(cluster, program, "salloc -Q -w n1 -c4 : -w n2 -c2").stdout == "n1 n1 n2\n"


def test_idle_workers_leave_while_a_long_task_runs_and_the_pool_grows_again(cluster):
    # Five workers are also more than MaxArraySize.
    report = json.loads(cluster.run("python tail.py 5 9 1 2", timeout=TIMEOUT).stdout)
    print(report)
    assert (report["jobs"], report["still_running"], report["retries"]) == (5, 1, 0)
    assert len(report["idle_seconds"]) == 4 and min(report["idle_seconds"]) >= 2
    assert report["total"] == sum(item * item for item in range(9))
    assert report["new_jobs"] >= 2


def test_workers_that_have_not_started_are_cancelled_and_the_controller_is_asked_little(cluster):
    log = '#!/bin/sh\necho ${0##*/} >>/job/calls\nexec /usr/bin/${0##*/} "$@"\n'
    for command in ("squeue", "sbatch", "scancel"):
        cluster.write(f"logged/{command}", log)
    program = """queue = lambda: sorted(subprocess.getoutput("/usr/bin/squeue -h --me -r -o %t").split())
with slurmkit.Executor(4, where="jobs", linger=600, sbatch=["--licenses=a"]) as pool:
    results = pool.map(lambda _: wait_until(lambda: os.path.exists("seen")), range(200))
    wait_until(lambda: queue() == ["PD", "PD", "PD", "R"])
    open("seen", "w").close()
    assert len(list(results)) == 200
    wait_until(lambda: queue() == ["R"])"""
    python(cluster, program, "PATH=/job/logged:$PATH")
    calls = Counter((cluster.folder / "calls").read_text().split())
    assert (calls["sbatch"], calls["scancel"]) == (1, 2) and calls["squeue"] <= 8


CAUSES = {
    "cancelled": "was cancelled",
    "killed": "failed",
    "out_of_memory": "memory",
    "out_of_time": "reached its time limit",
    "preempted": "was preempted",
}


def test_every_fault_ends_in_one_result_or_one_named_error(cluster):
    def faults(retries, node, *names):
        return lambda: json.loads(
            cluster.run(f"python faults.py {retries} {node} {' '.join(names)}", timeout=TIMEOUT).stdout
        )

    def refused(*options):
        program = REFUSED.format(options=options)
        return lambda: python(cluster, program).stdout.strip().split("\n")

    others = [fault for fault in CAUSES if fault != "preempted"]
    unstarted, *outcomes = together(
        refused(
            {"sbatch": ["--partition=nowhere"]},
            {"sbatch": ["--partition=brief", "--time=10"]},
            {"sbatch": ["-w", "n1", "--export=PYTHONHOME=/nowhere"]},
        ),
        faults(0, "n1", *others),
        faults(0, "n3", "preempted"),
        faults(1, "n2", *others),
        faults(1, "n4", "preempted"),
    )
    for fault, (attempts, error) in (outcomes[0] | outcomes[1]).items():
        assert attempts == 1 and error.startswith("WorkerLostError") and CAUSES[fault] in error, (fault, error)
    assert outcomes[2] | outcomes[3] == {fault: [2, "survived"] for fault in CAUSES}
    messages = ["invalid partition", "PartitionTimeLimit", "encodings"]
    for error, message in zip(unstarted, messages):
        assert error.startswith("WorkerStartError") and message in error
    assert len(unstarted) == len(messages)


def test_a_step_that_cannot_start_gives_its_log(cluster):
    program = """os.environ["PYTHONHOME"] = "/nowhere"
import slurmkit.pool.placements.allocation as steps
environment = slurmkit.clean_env()
del os.environ["PYTHONHOME"]
steps.clean_env = lambda: environment  # for the workers alone
with slurmkit.Executor() as pool:
    print(repr(pool.submit(int).exception()))"""
    printed = python(cluster, program, "salloc -Q -N2").stdout
    assert printed.startswith("WorkerStartError") and "encodings" in printed


def test_nothing_stays_in_the_queue_after_ctrl_c_an_exception_or_kill_9(cluster):
    program = """signal.signal(signal.SIGINT, signal.default_int_handler)
pool = slurmkit.Executor(2, where="jobs", sbatch=["--licenses={licence}"])  # so one runs and one waits
futures = [pool.submit(time.sleep, 900) for _ in range(2)]
wait_until(futures[0].running)
{ending}"""
    endings = {
        "a": "with pool: os.kill(os.getpid(), signal.SIGINT); futures[0].result()",
        "b": "raise KeyError",
        "c": "os.kill(os.getpid(), signal.SIGKILL)",
    }
    drivers = [(program.format(licence=licence, ending=ending), "") for licence, ending in endings.items()]
    # When a driver's own job ends, every process that it left behind is killed too.
    drivers.append((program.format(licence="d", ending=endings["c"]), "srun"))
    ended = together(*(lambda driver=driver: python(cluster, *driver, check=False) for driver in drivers))
    assert [done.returncode for done in ended] == [130, 1, 137, 137]
    # The job of an salloc shell goes on after its driver is killed, but the pool's steps must not.
    killed = "import os, slurmkit; pool = slurmkit.Executor(1); pool.submit(int).result(); os.kill(os.getpid(), 9)"
    steps = "squeue -h -s -o %j | grep -q slurmkit"
    cluster.run(f"salloc -Q -N2 bash -c \"python -c '{killed}'; while {steps}; do sleep 0.2; done\"", timeout=100)


def test_workers_that_cannot_reach_the_driver_give_their_log(cluster):
    printed = behaviour.wait_until((cluster.folder / "unreachable.out").read_text, TIMEOUT)
    assert printed.startswith("WorkerStartError") and "Cannot reach the driver at 127.0.0.9" in printed


def test_run_and_the_example_from_inside_a_job(cluster):
    cluster.write("todo", "echo $SLURM_JOB_NAME $(slurmkit cpus) ${SLURM_NTASKS_PER_NODE-clean}\r\nexit 3\r\n")
    body = """slurmkit run --where jobs --sbatch=--job-name=child todo; echo "exit $?"
        python examples/pipeline.py jobs 2>/dev/null"""
    printed = cluster.job("sbatch --ntasks-per-node=3", body, timeout=TIMEOUT).splitlines()
    example = [sys.executable, harness.CHECKOUT / "examples/pipeline.py"]
    here = subprocess.run(example, capture_output=True, text=True, timeout=TIMEOUT, check=True).stdout.strip()
    assert printed[0] == "child 1 clean" and "1 of 2 lines failed" in printed[1]
    assert printed[-2:] == ["exit 1", here] and here.endswith("outliers among 160000 readings")
