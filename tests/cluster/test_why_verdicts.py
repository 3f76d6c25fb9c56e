"""Each kind of verdict, made to happen, and asked for by a user who has no logs and no accounting."""

import json
import time

import pytest

from slurmkit.model.next_steps import Next
from tests.cluster import harness, monitoring
from tests.cluster.asking_why import SLEEP, Scenes, check_verdict, commands_in, follows
from tests.diagnose.pending.recorded import PENDING_KINDS, verdict_of
from tests.slurm import captures

pytestmark = [pytest.mark.cluster, pytest.mark.releases("26.05"), pytest.mark.slow]

# n1 is full, n2 runs the jobs that end, n3 is lost, and n4 has maintenance ahead.
SETUP = rf"""{harness.VM_HARDWARE}
sed -i /ReturnToService/d /etc/slurm/slurm.conf
cat >>/etc/slurm/slurm.conf <<CONF
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
KillWait=1
MinJobAge=900
Licenses=matlab:2
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherFrequency=1
JobAcctGatherParams=OverMemoryKill
PartitionName=short Nodes=n[1-2] MaxTime=10 MaxNodes=1 MaxMemPerNode=2000
PartitionName=closed Nodes=n2 State=DOWN
PartitionName=busy Nodes=n1
PartitionName=staff Nodes=n2
PartitionName=urgent Nodes=n4 PriorityTier=10 Hidden=YES
CONF"""
GROW = "python3 -c 'import time; data = bytes([1]) * 200_000_000; time.sleep(60)'"
UNTIL_BEGUN = "until [ -e begun ]; do sleep 0.1; done"
ARRAY = "case $SLURM_ARRAY_TASK_ID in 2|3|7) exit 4;; 5) kill -SEGV $$;; esac"


def stage_ends(scenes):
    scenes.submit("slow", "-w n2 -t 1", f"echo still working; {SLEEP}")
    scenes.submit("slow_step", "-w n2 -t 5", f"srun -t 1 {SLEEP}")
    scenes.submit("slow_step_then_more", "-w n2 -t 5", f"srun -t 1 {SLEEP}; true")
    scenes.cluster.write("misspelt", "#!/bin/bashh\ntrue\n")
    scenes.ids["no_interpreter"] = scenes.cluster.run("sbatch --parsable -w n2 -t 5 misspelt").stdout.strip()
    scenes.submit("no_input", "-w n2 -t 5 -i /no/such/input")
    scenes.submit("sound", "-w n2 -t 5")
    scenes.submit("failed", "-w n2 -t 5 -e 'err %x-%4j'", r"printf '1%%\r99%%\nbad \033[2J input\n' >&2; exit 3")
    scenes.submit("not_found", "-w n2 -t 5", "no-such-program")
    scenes.submit("not_executable", "-w n2 -t 5", "/etc/passwd")
    scenes.submit("crashed", "-w n2 -t 5", "kill -SEGV $$")
    scenes.submit("step_failed", "-w n2 -t 5", "srun false; true")
    scenes.submit("no_folder", "-w n2 -t 5 -o /no/such/folder/%j.out")
    scenes.submit("not_mine", "-w n2 -t 5 -e /etc/%j.err")
    scenes.submit("too_big", "-w n2 -t 5 --mem=50M", GROW)
    scenes.submit("step_too_big", "-w n2 -t 5 --mem=60M", f"srun {GROW}; true")
    scenes.submit("array", "-w n2 -t 5 -a 1-8%4 -o %A_%3a.txt", ARRAY)
    scenes.submit("cancelled", "-w n2 -t 5", SLEEP)
    scenes.submit("lost", "-w n3 -t 5 --no-requeue", SLEEP)
    scenes.submit("preempted", "-w n4 -t 5 --exclusive", SLEEP)
    scenes.submit("hanging", "-w n2 -t 15", f"srun sh -c 'touch begun; {SLEEP}' & {UNTIL_BEGUN}; srun hostname")
    for name in ("cancelled", "lost", "preempted", "hanging"):
        scenes.wait_until(name, "RUNNING")
    scenes.submit("urgent", "-p urgent -t 5")
    scenes.as_root("scancel {cancelled}; scontrol update nodename=n3 state=down reason='bad DIMM'")
    scenes.wait_until("urgent", "COMPLETED")
    scenes.wait_until("array", r"\A((COMPLETED|FAILED) .*\n){8}")


def stage_waits(scenes):
    scenes.submit("full", "-w n1 -t 30 --exclusive -L matlab:2", SLEEP, user="user2")
    scenes.submit("throttled", "-w n2 -t 20 -a 1-3%1", SLEEP)
    scenes.submit("half_failed", "-w n2 -t 20 -a 1-2", f"[ $SLURM_ARRAY_TASK_ID = 2 ] && {SLEEP}")
    scenes.wait_until("half_failed", "FAILED")
    scenes.wait_until("full", "RUNNING")
    scenes.as_root("scontrol update nodename=n3 AvailableFeatures=rare ActiveFeatures=rare")
    scenes.as_root("""create() {{ scontrol create reservation duration=60 "$@"; }}
        create reservationname=repair starttime=now+60minutes nodes=n4 users=root flags=maint
        create reservationname=course starttime=now+300minutes nodes=n2 users=user1""")
    scenes.submit("held", "-w n2 -t 5 --hold")
    scenes.submit("held_by_admin", "-t 5 --begin=now+1hour")
    scenes.submit("later", "-w n2 -t 5 --begin=now+1hour")
    scenes.submit("doomed", "-w n2 -t 5 -d afterok:{failed}")
    scenes.submit("behind_doomed", "-t 5 -d afterany:{doomed}")
    scenes.submit("far_behind", "-t 5 -d afterany:{full},afterok:{behind_doomed}")
    scenes.submit("either", "-t 5 -d 'afterok:{doomed}?afterok:{full}'")
    scenes.submit("after_array", "-t 5 -d afterok:{array}")
    scenes.submit("behind_held", "-t 5 -d afterok:{held_by_admin}")
    scenes.submit("held_or_failed", "-t 5 -d 'afterok:{failed}?afterok:{held}'")
    scenes.submit("one_of_two", "-t 5 -d afterok:{full}:{failed}")
    scenes.submit("after_half", "-t 5 -d afterok:{half_failed}")
    scenes.submit("delayed", "-t 5 -d after:{full}+90")
    scenes.submit("then_too_long", "-p short -t 20 -d afterok:{full}")
    scenes.submit("dropped", "-t 5 -d afterok:{failed} --kill-on-invalid-dep=yes")
    scenes.submit("counted", "-t 5 -N2 -C '[rare*1]'")
    scenes.submit("in_neither", "-p short,closed -t 20")
    scenes.submit("too_long", "-p short -t 20")
    scenes.submit("too_wide", "-p short -t 5 -N2")
    scenes.submit("too_much_memory", "-p short -t 5 --mem=2100")
    refuses_five = scenes.cluster.version == "24.11"  # at submission, while older releases refuse the update
    scenes.submit("too_many_nodes", "-t 5 -N4 --begin=now+1hour" if refuses_five else "-t 5 -N5")
    scenes.submit("closed", "-p closed -t 5")
    scenes.submit("license", "-t 5 -L matlab")
    scenes.submit("dead_node", "-w n3 -t 5")
    scenes.submit("maintenance", "-w n4 -t 120")
    scenes.submit("reserved", "-w n2 -t 600")
    scenes.submit("in_reservation", "-t 5 --reservation=course")
    scenes.submit("first", "-p busy -t 5 -c4", user="user2")
    scenes.submit("second", "-p busy -t 5 -c4")
    scenes.submit("shut_out", "-p staff -t 5 --begin=now+3")
    if refuses_five:
        scenes.as_root("scontrol update jobid={too_many_nodes} NumNodes=5 StartTime=now")
    scenes.as_root("scontrol hold {held_by_admin}; scontrol update partition=staff AllowGroups=user2")
    scenes.wait_until("second", "Priority")
    scenes.wait_until("doomed", "Never")
    scenes.wait_until("shut_out", "PENDING (?!None|BeginTime)")
    scenes.wait_until("throttled", "JobArrayTaskLimit")


@pytest.fixture(scope="module", params=harness.VERSIONS)
def scenes(request):
    with harness.start(request.param, "wide", SETUP) as cluster:
        scenes = Scenes(cluster)
        stage_ends(scenes)
        stage_waits(scenes)
        monitoring.wait_for_steps(cluster, int(scenes.ids["hanging"]), running=1, waiting=1)
        yield scenes


# The kind, never_starts, and what the verdict must say.
VERDICTS = {
    "sound": ("completed", None, "exit status 0"),
    "step_failed": ("completed", None, "one of its steps exited with status 1|a task of an srun failed"),
    "failed": ("exit_code", None, "status 3", "\n99%\nbad .\\[2J input$"),
    "not_found": ("exit_code", None, "127.*command was not found", "no-such-program"),
    "not_executable": ("exit_code", None, "126.*could not be run", "chmod"),
    "no_interpreter": ("exit_code", None, "never ran", "Check that its #! line"),
    "crashed": ("signal", None, "SIGSEGV, a segmentation fault"),
    "no_folder": ("output_path", None, "/no/such/folder/{no_folder}.out", "you may not make it"),
    "not_mine": ("output_path", None, "may not write to /etc"),
    "too_big": ("out_of_memory", None, r"batch script: it used [\d.]+ MiB, against the 50 MiB", r"--mem=\d+M"),
    "step_too_big": ("out_of_memory", None, r"step {step_too_big}\.0: it used .* 60 MiB", "exited with 0"),
    "cancelled": ("cancelled", None, "Nothing that can be read here says who"),
    "lost": ("node_failure", None, "node n3 failed", "bad DIMM"),
    "preempted": ("preempted", None),
    "hanging": ("blocked_step", None, "step 0 holds the CPUs", "--overlap", "srun hostname"),
    "full": ("running", None, "on n1"),
    "held": ("held", True, "scontrol release {held}`"),
    "held_by_admin": ("held", True, "Only they can release it"),
    "later": ("begin_time", False, r"in (5\d min|1 h)"),
    "doomed": ("dependency", True, "Job {failed} exited with status 3"),
    "far_behind": ("dependency", True, "{behind_doomed} -> {doomed} -> {failed}", "JobId={doomed} Dependency="),
    "either": ("dependency", False, "Job {full} is running"),
    "after_array": ("dependency", True, "Job {array}_[2357] (exited|was killed)"),
    "behind_held": ("dependency", True, "Job {held_by_admin} is held"),
    "held_or_failed": ("dependency", True, "Job {held} is held"),
    "one_of_two": ("dependency", True, "Job {failed} exited"),
    "after_half": ("dependency", True, "every task of array {half_failed} to succeed. Job {half_failed}_1 exited"),
    "delayed": ("dependency", False, "to have started 1 h 30 min before it"),
    "then_too_long": ("dependency", True, "But partition short allows a job 10 min"),
    "counted": ("unavailable_nodes", None, "bad DIMM"),
    "in_neither": ("partition", None, "closed is DOWN", "Also, partition short allows a job 10 min"),
    "dropped": ("cancelled", None, "depended on"),
    "no_input": ("output_path", None, "Give --input"),
    "throttled": ("limit", False, "only 1 task at once", "{throttled}_1"),
    "too_long": (
        "partition",
        True,
        "allows a job 10 min, and it asks for 20 min",
        "batch has enough free.*--partition=batch",
    ),
    "too_wide": ("partition", True, "--nodes=1"),
    "too_much_memory": ("partition", True, "2000 MiB"),
    "too_many_nodes": ("partition", True, "5 nodes", "is 4 nodes", "--nodes=4"),
    "closed": ("partition", None, "closed is DOWN"),
    "shut_out": ("partition", True, "only for group user2"),
    "license": ("licenses", False, "has 2, with 2 in use", "Job {full} of user2 uses 2"),
    "dead_node": ("unavailable_nodes", None, "n3 is DOWN: bad DIMM", "without --nodelist"),
    "maintenance": ("unavailable_nodes", False, "time limit of 2 h runs into the maintenance reservation repair"),
    "reserved": ("reservation", False, "runs into reservation course"),
    "in_reservation": ("reservation", False, "asked for reservation course, which starts"),
    "first": ("resources", False, "4 CPUs on a node"),
    "second": ("priority", False, "Job {first} of user2 is ahead"),
}
PENDING = [name for name, (kind, *_) in VERDICTS.items() if kind in PENDING_KINDS.split()]


@pytest.mark.parametrize("name", VERDICTS)
def test_verdict(scenes, name):
    scenes.check(name, *VERDICTS[name])


def test_pending_verdicts_need_only_what_the_commands_print(monkeypatch, request, scenes):
    """--record keeps that for tests/diagnose/pending/test_recorded.py."""
    recorded = {name: {"printed": {}} for name in PENDING}
    for name, scene in recorded.items():

        def answer(line, printed=scene["printed"]):
            done = scenes.cluster.run(line, check=False)
            return printed.setdefault(line, (done.returncode, done.stdout, done.stderr))

        scene["time"] = time.time()
        check_verdict(verdict_of(monkeypatch, scenes.ids[name], answer, scene["time"]), scenes.ids, *VERDICTS[name])
    if request.config.getoption("--record"):
        captures.store(scenes.cluster.version, "pending", {"ids": scenes.ids, "scenes": recorded})


def test_an_array_is_grouped_by_verdict(scenes):
    verdict = scenes.verdict("array")
    groups = [(group["tasks"], group["kind"]) for group in verdict["tasks"]]
    assert groups == [("2-3,7", "exit_code"), ("5", "signal"), ("1,4,6,8", "completed")]
    assert (verdict["kind"], verdict["rerun"]) == ("exit_code", "--array=2-3,5,7%4")
    scenes.check(f"{scenes.ids['array']}_5", "signal", None, r"{array}_005\.txt, is empty")
    scenes.check(f"{scenes.ids['throttled']}_3", "limit", False)


def test_a_heterogeneous_job_waits_for_its_worst_component(scenes):
    scenes.submit("two_parts", "-t 5 -w n2 --wrap true : -t 5 -w n3")
    scenes.wait_until("two_parts", "Avail|Resources|DOWN")
    scenes.check("two_parts", "unavailable_nodes", None, r"Job {two_parts}\+1 waits.*bad DIMM", "start together")
    scenes.as_root("scancel {two_parts}")  # backfill keeps nodes free for it


def test_the_text_leads_with_the_verdict_and_obeys_no_escape_code(scenes):
    printed = scenes.cluster.run(f"slurmkit why {scenes.ids['failed']}").stdout
    assert printed.startswith(f"Job {scenes.ids['failed']} exited with status 3")
    assert "\x1b" not in printed and r"bad \x1b[2J input" in printed


def test_the_logs_say_more(scenes):
    for name, phrase in {
        "cancelled": "cancelled by root",
        "preempted": f"preempted by job {scenes.ids['urgent']}",
        "lost": 'with the reason "bad DIMM"',
    }.items():
        printed = scenes.cluster.run(f"slurmkit why {scenes.ids[name]}", user="root").stdout
        assert phrase in " ".join(printed.partition("Evidence")[0].split())


@follows(Next.MORE_TIME_IF_BUSY)
def test_time_limit(scenes):
    scenes.wait_until("slow", "TIMEOUT", 120)
    scenes.check("slow", "time_limit", None, "time limit of 1 min", "--time=0:05:00", "still working")
    scenes.submit("slow_again", f"-p urgent {scenes.printed('slow', Next.MORE_TIME_IF_BUSY)['options']}")
    scenes.wait_until("slow_again", "COMPLETED")
    for name, state, kind_without_line, phrase in [
        ("slow_step", "FAILED", "exit_code", r"step {slow_step}\.0 had reached its own time limit"),
        ("slow_step_then_more", "COMPLETED", "completed", r"\.0 reached its own time limit.*exited with 0"),
    ]:
        scenes.wait_until(name, state, 60)
        # Without accounting only slurmstepd's line tells the cause, and under load 20.11 has left it out.
        if "DUE TO TIME LIMIT" in scenes.output(name):
            scenes.check(name, "time_limit", None, phrase)
            scenes.cluster.run(f"sed -i '/DUE TO TIME LIMIT/d' slurm-{scenes.ids[name]}.out")
            verdict = scenes.ask(name)["verdict"]
            assert verdict["kind"] == kind_without_line and "own time limit" in " ".join(verdict["evidence"])
        else:
            scenes.check(name, kind_without_line, None, "own time limit ends it with SIGTERM")


@pytest.mark.parametrize(
    "name",
    "sound failed crashed no_folder too_big step_too_big cancelled lost preempted slow full array dropped".split(),
)
def test_the_logs_alone_give_the_same_kind(scenes, name):
    logs = "$(printf ' --log %s' /var/log/slurm/*.log)"
    printed = scenes.cluster.run(f"slurmkit why --json {scenes.ids[name]} {logs}", user="root").stdout
    assert json.loads(printed)["verdict"]["kind"] == scenes.verdict(name)["kind"]


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("held", "release"),
        ("later", "StartTime"),
        ("doomed", "Dependency=`"),
        ("too_long", "TimeLimit"),
        ("too_much_memory", "MinMemory"),
        ("maintenance", "TimeLimit"),
        ("reserved", "TimeLimit"),
        ("in_reservation", "Reservation"),
    ],
)
def test_the_advice_starts_the_job(scenes, name, advice):
    scenes.follow_advice(name, advice)
    scenes.wait_until(name, "COMPLETED")


def test_going_on_without_one_dependency_keeps_the_others(scenes):
    scenes.follow_advice("one_of_two", f"afterok:{scenes.ids['full']}`")
    assert scenes.as_root("squeue -h -j {one_of_two} -o %E").strip() == f"afterok:{scenes.ids['full']}(unfulfilled)"


def test_going_on_without_a_failed_task_still_waits_for_the_other_tasks(scenes):
    scenes.follow_advice("after_half", f"Dependency=afterany:{scenes.ids['half_failed']}`")
    assert scenes.as_root("squeue -h -j {after_half} -o %E").startswith(f"afterany:{scenes.ids['half_failed']}_*")


def test_what_private_data_hides_is_said_to_be_hidden(scenes):
    scenes.as_root("""echo PrivateData=jobs,nodes,reservations >>/etc/slurm/slurm.conf; scontrol reconfigure
        until scontrol show config | grep -q 'PrivateData.*jobs'; do sleep 0.2; done""")
    for name, kind, hidden in (
        ("license", "licenses", "other users' jobs"),
        ("dead_node", "unavailable_nodes", "the nodes"),
    ):
        verdict = scenes.ask(name)["verdict"]
        assert verdict["kind"] == kind and f"PrivateData hides {hidden}" in " ".join(verdict["evidence"])
    refused = scenes.cluster.run(f"slurmkit why {scenes.ids['full']}", check=False)
    assert refused.returncode == 2 and "PrivateData hides other users' jobs" in refused.stderr


@follows(Next.CHECK_PROFILE, Next.CHECK_USERS_PROFILE, Next.RELEASE_IF_HELD)
@pytest.mark.parametrize("version", ("24.11", "26.05"))
def test_a_login_environment_that_does_not_load(version):
    setup = "sed -i 's/^SchedulerParameters=/&requeue_setup_env_fail,/' /etc/slurm/slurm.conf"
    with harness.start(version, "wide", f"{setup}; echo 'exit 1' >~user1/.bash_profile") as cluster:
        scenes = Scenes(cluster)
        scenes.submit("job", "-w n3 --get-user-env")
        scenes.wait_until("job", "PENDING .*held")
        scenes.check("job", "held", True, "login environment", "scontrol release")
        printed = cluster.run(f"slurmkit why --json {scenes.ids['job']}", user="root").stdout
        assert [(one["cause"], one["node"]) for one in json.loads(printed)["requeues"]] == [("login_environment", "n3")]
        if version == "26.05":  # earlier releases give the reason "launch failed"
            scenes.printed("job", Next.CHECK_PROFILE)
        own = commands_in(Next.CHECK_PROFILE())[0]
        admins, release = (
            commands_in(scenes.told("job", step))[0].replace("USER", "user1")
            for step in (Next.CHECK_USERS_PROFILE, Next.RELEASE_IF_HELD)
        )
        checks = ((own, "user1"), (admins, "root"))
        assert all(cluster.run(command, user=user, check=False).returncode for command, user in checks)
        cluster.run("rm ~user1/.bash_profile", user="root")
        assert all("HOME=/home/user1" in cluster.run(command, user=user).stdout for command, user in checks)
        scenes.as_root(f"{release}; scontrol update job={{job}} StartTime=now")
        scenes.wait_until("job", "PENDING (?!.*held)|RUNNING|COMPLETED")


@follows(Next.RUN_PROLOG)
def test_a_node_that_its_prolog_drained_is_resumed():
    with harness.start("24.11", "wide", "echo Prolog=/bin/false >>/etc/slurm/slurm.conf") as cluster:
        scenes = Scenes(cluster)
        scenes.submit("job", "-w n3")
        monitoring.until(
            lambda: "drain" in scenes.as_root("sinfo -h -n n3 -o %t") and scenes.report("job", "root")["requeues"]
        )
        resume = commands_in(scenes.told("job", Next.RUN_PROLOG))[0]
        scenes.as_root(f"scancel {{job}}; {resume}")
        monitoring.until(lambda: "idle" in scenes.as_root("sinfo -h -n n3 -o %t"))


@pytest.mark.parametrize("version", ("20.11", "26.05"))
def test_a_prolog_that_fails_a_job_that_may_not_be_requeued(version):
    with harness.start(version, "wide", "echo Prolog=/bin/false >>/etc/slurm/slurm.conf") as cluster:
        scenes = Scenes(cluster)
        scenes.submit("job", "--no-requeue")
        scenes.wait_until("job", "COMPLETED|CANCELLED|FAILED")
        scenes.check("job", "node_failure", None, "never ran, because the site's prolog failed")


@pytest.mark.vm(quick=False)
@pytest.mark.parametrize("version", ("20.11", "26.05"))
def test_the_kernel_kills_for_memory(version):
    with harness.start(
        version, harness.VM_KIND[version], "echo ConstrainSwapSpace=yes >>/etc/slurm/cgroup.conf"
    ) as cluster:
        scenes = Scenes(cluster)
        scenes.submit("script", "--mem=60M", GROW)
        scenes.submit("step", "--mem=200M", f"srun --mem=60M {GROW}; true")
        for name in scenes.ids:
            scenes.wait_until(name, "OUT_OF_MEMORY|FAILED|COMPLETED", 300)
        scenes.check("script", "out_of_memory", None, "batch script: it used up the 60 MiB", "--mem=120M")
        scenes.check("step", "out_of_memory", None, r"in step {step}\.0\. The whole job had 200 MiB", "raise that too")
