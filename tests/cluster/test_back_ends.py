"""One contract, held by Slurm's commands in every release and by real pyslurm."""

import dataclasses
import os
import pickle
import shlex
import zipfile
from datetime import datetime, timedelta, timezone
from types import SimpleNamespace

import pytest

from tests.cluster import harness, monitoring
from tests.cluster.monitoring import submit

pytestmark = [pytest.mark.cluster, pytest.mark.releases("24.11")]

ASK = """
import os, pickle, sys, slurmkit
from slurmkit.slurm import controller, pyslurm_process
from slurmkit.slurm.scontrol import Controller as commands
from slurmkit.slurm.pyslurm_back_end import PyslurmController
process = pyslurm_process.current(start_at_once=True)
has_loaded = process and process.is_ready(float(os.environ.get("PATIENCE", 60)))
def pyslurm():
    return PyslurmController(process)
try:
    answer = eval(sys.argv[1])
except slurmkit.SlurmkitError as error:
    answer = error
assert "pyslurm" not in sys.modules
print(pickle.dumps(answer).hex())
"""
FORGED = (
    "\n   UserId=root(0) GroupId=root(0) MCS_label=N/A\n   Priority=1 Nice=0\n"
    "   JobState=FAILED Reason=None Dependency=\n"
    "   SubmitTime=1 EligibleTime=1\n     Nodes=n4 CPU_IDs=9 Mem=1 GRES=\n   MinCPUsNode=1\n\nJobId=2 JobName=wrap"
)
NAMES = ["a b", "x=y JobId=7 UserId=root(0)", "a|b,c", "two\nlines\n\n", " ", os.fsdecode(b"caf\xc3\xa9\xff\r"), FORGED]
ADMINS_WORK = """set -e
scontrol update node=n4 state=drain reason='in a test' AvailableFeatures=a,b
scontrol create partition=short nodes=n[1-2] MaxTime=5 DefaultTime=2 MinNodes=2 MaxNodes=2 DefMemPerCPU=10 Hidden=YES \\
  MaxMemPerNode=900 AllowGroups=user1 {deny_qos} DenyAccounts=b,c OverSubscribe=EXCLUSIVE PriorityTier=3
scontrol create partition=closed nodes=n3 State=DOWN RootOnly=YES ReqResv=YES MaxCPUsPerNode=4 MaxMemPerCPU=50 \\
  DefMemPerNode=20 AllowAccounts=d
scontrol create reservation=whole start=now+400days duration=60 nodes=n[1-2] users=user1 flags=maint,daily
scontrol create reservation=cores start=now+401days duration=60 nodes=n3 CoreCnt=2 users=user1,user2
"""
MINUTE = timedelta(minutes=1)
BACK_ENDS = [(version, "commands") for version in harness.VERSIONS] + [("24.11", "pyslurm")]


def quote(text):
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(text)) + "'"


def evaluate(cluster, expression, variables=""):
    return pickle.loads(bytes.fromhex(cluster.run(f"{variables} python3 ask.py {shlex.quote(expression)}").stdout))


@pytest.fixture(scope="module", params=BACK_ENDS, ids="-".join)
def site(request):
    version, back_end = request.param
    wheel = request.config.getoption("--pyslurm-wheel")
    if back_end == "pyslurm" and not wheel:
        pytest.skip("not tested on real pyslurm: give --pyslurm-wheel")
    with monitoring.start(version) as cluster:
        cluster.write("ask.py", ASK)
        if back_end == "pyslurm":
            zipfile.ZipFile(wheel).extractall(cluster.folder / "wheel")
        steps = "srun -J $'a b=\\nc' sleep 900 &\nsleep 1; srun sleep 901 & srun sleep 902"
        site = SimpleNamespace(cluster=cluster, back_end=back_end, began=datetime.now(timezone.utc))
        site.spread = submit(cluster, "-J spread -w n[1-2] -N2 -n5 --gres=gpu:1 --mem=1G -t 1-01:30", steps)
        site.named = {
            submit(cluster, f"-w n3 -J {quote(name)} --comment {quote(FORGED)}", "sleep 900", "user2"): name
            for name in NAMES
        }
        site.held = submit(cluster, "--hold -n3 -t 5", "true")
        site.array = submit(cluster, "--array=0-3%1", "sleep 900")
        site.het = submit(cluster, "-w n3 : -w n4", "sleep 900")
        site.requeued = submit(cluster, "-w n4 -o 'out %j'", "scontrol requeuehold $SLURM_JOB_ID; sleep 900")
        monitoring.until(lambda: cluster.run(f"squeue -h -t PD -j {site.requeued} -o %r").stdout.count("held"))
        site.ended = submit(cluster, "", "exit 3")
        monitoring.wait_for_steps(cluster, site.spread, running=1, waiting=2)
        monitoring.wait_for_processes(cluster, "sleep", 5 + len(NAMES) + 2)
        monitoring.until(lambda: cluster.run(f"squeue -h -t F -j {site.ended}").stdout)
        site.denied_qos = {} if version == "26.05" else {"Qos": {"a"}}  # 26.05 takes only one that slurmdbd has
        cluster.run(ADMINS_WORK.format(deny_qos="DenyQos=a" if site.denied_qos else ""), user="root")
        site.evaluate = lambda expression, more="": evaluate(cluster, expression, f"PYTHONPATH=/job/wheel {more}")
        site.ask = lambda question, more="": site.evaluate(f"{back_end}().{question}", more)
        site.jobs = {job.job_id: job for job in site.ask("jobs()")}
        yield site


def test_lists_the_jobs_that_squeue_does(site):
    listed = (line.split() for line in site.cluster.run("squeue -h -t all -o '%A %u %U %T'").stdout.splitlines())
    expected = {int(job_id): (user, int(uid), state) for job_id, user, uid, state in listed}
    assert {job.job_id: (job.user, job.user_id, job.state) for job in site.jobs.values()} == expected
    assert list(site.jobs) == sorted(expected)


def test_jobs_without_layouts_are_the_same_in_all_else(site):
    def bare(jobs):
        return [dataclasses.replace(job, layout={}) for job in jobs]

    assert bare(site.ask("jobs(layouts=False)")) == bare(site.jobs.values())
    plain = [site.spread, site.held, site.ended, *site.named]
    each = site.evaluate(f"[{site.back_end}().jobs(str(job_id), layouts=False)[0] for job_id in {plain}]")
    assert bare(each) == bare(site.jobs[job_id] for job_id in plain)
    assert site.ask(f"jobs('{site.held}')") == [site.jobs[site.held]]


def test_restarts_and_the_output(site):
    again = site.jobs[site.requeued]
    assert (again.restarts, again.output_path) == (1, f"/job/out {site.requeued}")
    assert (site.jobs[site.spread].restarts, site.jobs[site.spread].output_path) == (0, "/dev/null")


def test_pyslurm_answers_with_no_scontrol(site):
    site.cluster.write("without/scontrol", "#!/bin/sh\necho 'scontrol ran' >&2; exit 1")
    named = next(iter(site.named))
    job = f"c.jobs('{named}', layouts=False)[0]"
    parts = f"c.nodes(), c.jobs(layouts=False), c.steps({job}), c.partitions(), c.reservations()"
    question = f"(lambda c: ({parts}))(controller.connect())"
    answer = site.evaluate(question, "PATH=/job/without:$PATH")
    if site.back_end == "commands":
        assert "scontrol ran" in answer.stderr and answer.returncode == 1
    else:
        assert [len(part) for part in answer] == [4, len(site.jobs), 1, 3, 2]


def test_a_running_job(site):
    job = site.jobs[site.spread]
    assert (job.name, job.partition, job.reason, job.total_cpus) == ("spread", "batch", None, 6)
    assert (job.nodes, job.batch_host, job.array_job_id, job.het_job_id) == (("n1", "n2"), "n1", None, None)
    assert site.began - timedelta(seconds=1) <= job.submit_time <= job.start_time <= datetime.now(timezone.utc)
    assert job.end_time - job.start_time == job.time_limit == timedelta(hours=25.5)
    assert {(layout.memory_bytes, layout.gres) for layout in job.layout.values()} == {(2**30, "gpu:1(IDX:0)")}
    assert bool(job.sluid) == (site.cluster.version == "26.05")


def test_layouts_are_scontrols(site):
    for job_id in (site.spread, site.het + 1):
        layout = site.jobs[job_id].layout
        assert {n: list(layout[n].slurm_cpu_ids) for n in layout} == monitoring.scontrol_cpu_ids(site.cluster, job_id)


def test_jobs_that_wait_or_have_ended(site):
    held, ended = site.jobs[site.held], site.jobs[site.ended]
    assert (held.reason, held.total_cpus, held.time_limit) == ("JobHeldUser", 3, timedelta(minutes=5))
    assert (held.nodes, held.layout, held.start_time, held.end_time) == ((), {}, None, None)
    assert (ended.state, ended.layout) == ("FAILED", {}) and ended.end_time >= ended.start_time


def test_no_name_or_comment_confuses_it(site):
    for job_id, name in site.named.items():
        job = site.jobs[job_id]
        assert (job.name, job.user, job.state, list(job.layout)) == (name, "user2", "RUNNING", ["n3"])
    assert site.ask(f"jobs('{job_id}')") == [job]


def test_arrays_and_heterogeneous_jobs(site):
    waiting, first = site.ask(f"jobs('{site.array}')")
    assert [(job.array_job_id, job.array_task_id) for job in (waiting, first)] == [(site.array, None), (site.array, 0)]
    assert site.ask(f"jobs('{site.array}_0')") == site.ask(f"jobs('{first.job_id}')") == [first]
    assert [len(site.ask(f"steps(slurmkit.job({job.job_id}))")) for job in (waiting, first)] == [0, 1]
    parts = site.ask(f"jobs('{site.het}')")
    assert [(job.het_job_id, job.het_job_offset) for job in parts] == [(site.het, 0), (site.het, 1)]
    assert site.ask(f"jobs('{site.het}+1')") == site.ask(f"jobs('{site.het + 1}')") == parts[1:]


def test_steps(site):
    batch, running, *waiting = site.ask(f"steps(slurmkit.job({site.spread}))")
    assert (batch.step, batch.nodes, batch.srun_pid) == ("batch", ("n1",), None)
    assert (running.step, running.name, running.nodes) == ("0", "a b=\nc", ("n1", "n2"))
    assert (running.tasks, running.cpus, running.srun_host) == (5, 6, "n1")
    assert [(step.step, step.cpus, step.srun_host) for step in waiting] == [(None, None, "n1")] * 2
    commands = [site.cluster.run(f"cat /proc/{step.srun_pid}/cmdline").stdout[-4:-1] for step in (running, *waiting)]
    assert commands[0] == "900" and sorted(commands[1:]) == ["901", "902"]


def test_nodes(site):
    nodes = site.ask("nodes()")
    assert [node.name for node in nodes] == ["n1", "n2", "n3", "n4"]
    first, last = nodes[0], nodes[3]
    assert (first.hostname, first.address, first.states, first.partitions) == (
        "n1",
        "127.0.0.1",
        {"MIXED"},
        {"batch", "short"},
    )
    assert (first.cpus, first.cpus_per_core, first.mib, first.gres) == (64, 2, 257847, {"gpu": 2})
    assert (last.trouble, last.features) == ({"DRAIN"}, {"a", "b"}) and last.reason.startswith("in a test [root@")
    assert first.used_cpus >= 2 and first.used_mib >= 1024 and nodes == site.evaluate("commands().nodes()")
    assert site.ask("nodes(used_gres=True)")[0].used_gres["gpu"] == 1


def test_partitions(site):
    _, short, closed = partitions = site.ask("partitions()")
    assert (short.max_time, short.default_time, short.min_nodes, short.max_mib_per_node) == (
        5 * MINUTE,
        2 * MINUTE,
        2,
        900,
    )
    assert (short.allowed, short.denied) == ({"Groups": {"user1"}}, {**site.denied_qos, "Accounts": {"b", "c"}})
    assert short.gives_whole_nodes and short.is_hidden and closed.is_root_only and closed.needs_reservation
    assert (closed.state, closed.max_cpus_per_node, closed.default_mib_per_node) == ("DOWN", 4, 20)
    assert partitions == site.evaluate("commands().partitions()")


def test_reservations(site):
    whole, cores = reservations = site.ask("reservations()")
    assert (whole.nodes, whole.users, whole.end - whole.start) == ({"n1", "n2"}, {"user1"}, 60 * MINUTE)
    assert whole.has_whole_nodes and whole.flags >= {"MAINT", "DAILY"} and not cores.has_whole_nodes
    assert reservations == site.evaluate("commands().reservations()")


def test_what_does_not_exist_is_empty(site):
    assert (
        site.ask("jobs('99999')")
        == site.ask(f"steps(slurmkit.job({site.held}))")
        == site.ask(f"steps(slurmkit.job({site.ended}))")
        == []
    )


def test_the_users_preferences_change_nothing(site):
    preferences = "SLURM_TIME_FORMAT=relative SQUEUE_USERS=root SQUEUE_STATES=pending TZ=Asia/Kolkata"
    assert site.ask("jobs()", preferences) == list(site.jobs.values())


def test_the_public_calls(site):
    calls = f"slurmkit.jobs(), slurmkit.job({site.spread}), commands().jobs(), type(controller.connect()).__name__"
    everything, one, by_commands, chosen = site.evaluate(calls)
    assert everything == by_commands == list(site.jobs.values()) and one == site.jobs[site.spread]
    assert chosen == {"commands": "Controller", "pyslurm": "PyslurmController"}[site.back_end]
    assert site.evaluate("type(controller.connect()).__name__", "SLURMKIT_PYSLURM=0") == "Controller"
    missing = site.evaluate("slurmkit.job(99999)")
    assert isinstance(missing, LookupError) and "no job 99999" in str(missing)


def test_a_bad_configuration_is_an_error_and_not_an_exit(site):
    """Real pyslurm ends the process that imports it here."""
    conf = site.cluster.write("bad.conf", "NoSuchKey=1\n")
    assert "scontrol failed" in str(site.evaluate("slurmkit.jobs()", f"SLURM_CONF={conf}"))


BROKEN = {
    "exits": "import os; os._exit(1)",
    "exits-quietly": "import os; os._exit(0)",
    "crashes": "import os; os.abort()",
    "lacks-its-library": "raise ImportError('libslurmfull.so')",
    "is-for-another-release": "__version__ = '19.5.0'",
    "hangs": "import time; time.sleep(900)",
    "hangs-when-asked": "__version__ = '26.5.0'\nimport time\nclass Jobs: load = lambda: time.sleep(900)",
    "crashes-when-asked": "__version__ = '26.5.0'\nimport os\nclass Jobs: load = os.abort",
}


def test_a_broken_pyslurm_gives_way_to_the_commands(site):
    for name, code in list(BROKEN.items())[: None if site.cluster.version == "26.05" else 1]:
        site.cluster.write(f"{name}/pyslurm/__init__.py", code)
        call = "controller.connect(timeout=8).jobs(), has_loaded, process.is_ready()"
        jobs, has_loaded, is_ready = evaluate(site.cluster, call, f"PATIENCE=5 PYTHONPATH=/job/{name}")
        assert jobs == list(site.jobs.values()), name
        assert (has_loaded, is_ready) == (name.endswith("when-asked"), False), name


def test_steps_does_not_start_pyslurm(site):
    code = f"""import sys
sys.addaudithook(lambda event, arguments: event == "subprocess.Popen" and print(arguments[0], file=sys.stderr))
sys.argv[1:] = ["steps", "{site.held}"]
from slurmkit.cli import main
main()"""
    site.cluster.write("empty/pyslurm/__init__.py", "")
    started = site.cluster.run(f"PYTHONPATH=/job/empty python {site.cluster.write('steps.py', code)}").stderr.split()
    assert started == ["scontrol", "scontrol", "srun"]


def test_pyslurm_starts_once_a_process_has_asked_a_while_and_a_fork_does_not_share_it(site):
    code = """import os, time, slurmkit
from slurmkit.slurm import controller, pyslurm_process
def chosen():
    return type(controller.connect()).__name__
names = [chosen()]
time.sleep(2 * pyslurm_process.PATIENCE_SECONDS)
names += [chosen()]
process = pyslurm_process.current()
names += [process and process.is_ready(60) and chosen()]
if not os.fork():
    print(*names, chosen(), flush=True)
    raise SystemExit
os.wait()
print(chosen())"""
    printed = site.cluster.run(f"PYTHONPATH=/job/wheel python {site.cluster.write('twice.py', code)}").stdout.split()
    slow, fast = "Controller", "PyslurmController"
    assert printed == (
        [slow, slow, fast, slow, fast] if site.back_end == "pyslurm" else [slow, slow, "None", slow, slow]
    )


# It adds a job, so it comes last.
def test_a_runs_layout_is_asked_for_once_and_again_after_a_requeue(site):
    code = """import subprocess, sys, time, slurmkit
from slurmkit.slurm import pyslurm_process
process, started = pyslurm_process.current(start_at_once=True), []
process and process.is_ready(60)
def slurm(line):
    return subprocess.getoutput(line)
def once_running(job_id, restarts):
    while (job := slurmkit.job(job_id)).state != "RUNNING" or job.restarts != restarts:
        slurm(f"scontrol update jobid={job_id} starttime=now ReqNodeList=n{1 + restarts}")
        time.sleep(0.2)
    return job
job_id = slurm("sbatch --parsable -o /dev/null -w n1 -t 5 --wrap 'sleep 900'")
first = once_running(job_id, 0)
sys.addaudithook(lambda event, arguments: event == "subprocess.Popen" and started.append(arguments[0]))
print(first == slurmkit.job(job_id), *first.layout, len(started))
slurm(f"scontrol requeuehold {job_id}; scontrol update jobid={job_id} ReqNodeList=n2")
while slurmkit.job(job_id).state != "PENDING":
    time.sleep(0.2)
slurm(f"scontrol release {job_id}")
print(*once_running(job_id, 1).layout)
slurm(f"scancel {job_id}")"""
    printed = site.cluster.run(f"PYTHONPATH=/job/wheel python {site.cluster.write('again.py', code)}").stdout
    assert printed.split() == ["True", "n1", "0" if site.back_end == "pyslurm" else "1", "n2"]
