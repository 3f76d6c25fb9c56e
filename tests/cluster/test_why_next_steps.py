"""Each next step that has something to type is followed on real Slurm, and must do what it says."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

from slurmkit.diagnose import commands
from slurmkit.model.next_steps import Next
from tests.cluster import (  # noqa: F401 (they follow some)
    harness,
    monitoring,
    test_why_environments,
    test_why_sites,
    test_why_verdicts,
)
from tests.cluster.asking_why import ENDED, FOLLOWED, SLEEP, Scenes, blanks_of, commands_in, follows

on_slurm = pytest.mark.cluster
pytestmark = pytest.mark.slow

# n1 is half taken, n2 runs what ends, n3 is down, and n4 is for reservations.
SETUP = r"""sed -i /ReturnToService/d /etc/slurm/slurm.conf
cat >>/etc/slurm/slurm.conf <<CONF
KillWait=1
RequeueExit=42
MinJobAge=900
PriorityType=priority/multifactor
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherFrequency=1
JobAcctGatherParams=OverMemoryKill
PartitionName=work Nodes=n2
PartitionName=short Nodes=n[1-2] MaxTime=3 MaxNodes=1 MaxMemPerNode=2000
PartitionName=minute Nodes=n2 MaxTime=1
PartitionName=frugal Nodes=n2 MaxMemPerCPU=100
PartitionName=half Nodes=n1
PartitionName=broken Nodes=n[2-3]
PartitionName=booked Nodes=n4
PartitionName=private Nodes=n2 AllowAccounts=other
PartitionName=billed Nodes=n2 TRESBillingWeights=CPU=1,Mem=16G
CONF
echo 'module() { :; }' >/etc/profile.d/modules.sh"""
ACCOUNTS = r"""sacctmgr -i <<'END'
add qos small MaxTRESPerJob=cpu=4
add qos cheap MaxTRESPerJob=billing=10
add qos brief MaxWall=2
add qos doomed
add account lab qos=normal,small,cheap,brief,doomed defaultqos=normal
add account other,closing
add user user1,user2 account=lab
add user user1 account=other,closing
add resource solver server=flex count=10 allowed=10 type=license flags=absolute cluster=lab
modify resource solver set lastconsumed=9
exit
END
scontrol update nodename=n3 state=down reason=test"""
ENFORCED = "printf '%s\\n' AccountingStorageEnforce=limits,qos AccountingStorageType"
GROW = "python3 -c 'import time; data = bytes([1]) * 100_000_000; time.sleep(3)'"
AT_WORK = "python3 -c 'import time\nwhile True: sum(range(500_000)); time.sleep(0.05)'"
HUNG_POOL = "python3 -c 'import multiprocessing as mp, os; mp.Pool(1).apply(os._exit, [9])'"
BACKGROUND = "sh -c 'sleep 2; echo finished' &"
SPAWNS = """cat >spawns.py <<'END'
import concurrent.futures, multiprocessing
{}concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")).submit(int).result()
END
python3 spawns.py"""
IMPORT = "python3 -c 'import own_tools'"
OPEN_MANY = """python3 -c '[open("/dev/null") for _ in range(50)]'"""
RECURSE = "bash -c 'f() { (($1)) && f $(($1 - 1)); :; }; f 3000'"
OPEN_MPI = (
    "python3 -c 'import ctypes; mpi = ctypes.CDLL(\"libmpi.so.40\", 256); mpi.MPI_Init(0, 0); mpi.MPI_Finalize()'"
)


class Case(NamedTuple):
    """A job that gets the step. With no `follow`, the step's last command is typed."""

    options: str
    state: str
    follow: object = None
    script: str = "true"
    then: str = "COMPLETED"
    before: str = ""  # in the shell that submits it
    afterwards: str = ""  # for root, with the job as {job}


def typed(user="user1", **filled_in):
    def follow(scenes, name, step):
        command = commands_in(step[0])[-1]
        for blank, value in filled_in.items():
            command = command.replace(blank, value.format(**scenes.ids))
        scenes.cluster.run(command, user=user)

    return follow


def again(options="", script=None, before=""):
    """Submit it again, with the step's blanks and its `commands` filled in."""

    def follow(scenes, name, step):
        blanks = {"commands": commands_in(step[0]), **step.groupdict()}
        blanks["first"] = next(iter(re.findall(r"--[\w-]+=\S*\w", step[0])), "")
        scenes.again(name, options.format(**blanks), script and script.format(**blanks), before.format(**blanks))

    return follow


def without(option):
    def follow(scenes, name, step):
        options, script = scenes.submitted[name]
        assert f"without {option.partition('=')[0]}" in step[0]
        scenes.submitted[name] = options.replace(option, ""), script
        scenes.again(name)

    return follow


def shows(*patterns, user="user1"):
    """Each of the step's commands prints that."""

    def follow(scenes, name, step):
        for command, pattern in zip(commands_in(step[0]), patterns):
            done = scenes.cluster.run(command.replace("SCRIPT", f"{name}.sh"), user=user, check=False)
            assert re.search(pattern.format(job=scenes.ids[name]), done.stdout), done

    return follow


def first_then(*follows):
    return lambda *arguments: [follow(*arguments) for follow in follows]


def warned(scenes, name, step):
    trap, background, wait = commands_in(step[0])
    scenes.again(name, script=f"{trap}\n(touch trapped; sleep 3; echo done) {background}\n{wait}")
    scenes.cluster.run(f"until [ -e trapped ]; do sleep 0.1; done; scancel -b -s USR1 {scenes.ids[name]}")
    scenes.wait_until(name, ENDED)
    assert scenes.output(name).split() == ["warned", "done"]


def after_both_arrays(scenes, name, step):
    """The job must wait for the old array's last task, although the rerun has succeeded."""
    ask, update = commands_in(step[0])
    assert "--array=1-2." in scenes.cluster.run(ask).stdout
    scenes.cluster.run(update.replace("NEW_ID", scenes.ids["sound"]))
    assert f"afterany:{scenes.ids['partial']}_*" in scenes.cluster.run(f"squeue -h -j {scenes.ids[name]} -o %E").stdout
    scenes.cluster.run("touch last_may_end")


def with_the_old_size(scenes, name, step):
    scenes.again(name, "--array=2", f"{commands_in(step[0])[0]}\n[ {SIZE} = 4,0,3 ]")


def prints(pattern):
    def follow(scenes, name, step):
        scenes.wait_until(name, ENDED)
        assert re.search(pattern, scenes.output(name))

    return follow


SIZE = "$SLURM_ARRAY_TASK_COUNT,$SLURM_ARRAY_TASK_MIN,$SLURM_ARRAY_TASK_MAX"
PARTIAL = "[ $SLURM_ARRAY_TASK_ID = 3 ] && until [ -e last_may_end ]; do sleep 0.5; done"
WARNED_STEP = "srun sh -c '{}scancel -s USR1 $SLURM_JOB_ID; sleep 2'"
LATER = "--begin=now+1hour"
STUCK = "srun sh -c 'touch begun$SLURM_JOB_ID; sleep 900' & until [ -e begun$SLURM_JOB_ID ]; do sleep 0.1; done"
STUCK += "\nsrun {} true"
CASES = {
    # These take over a minute, so they start first.
    Next.MORE_TIME: Case("-p short -w n2 -t 1", "TIMEOUT", again("{options}", SLEEP), AT_WORK, "RUNNING"),
    Next.MORE_TIME_FOR_STEP: Case("", "FAILED", again(script="srun --time=2 true"), f"srun --time=1 {SLEEP}"),
    Next.SUSPECT_WARNING: Case("--signal=B:TERM@290", ENDED, again("-t 20", "sleep 35"), SLEEP),
    Next.RELEASE: Case("--hold", "Held"),
    Next.ADMINS_RELEASE: Case("--hold", "HeldAdmin", typed("root"), afterwards="scontrol hold {job}"),
    Next.START_NOW: Case(LATER, "BeginTime"),
    Next.LATER_DEADLINE: Case(
        "-p half -c 64 -t 1 --deadline=now+61", "DEADLINE", again("--deadline=now+1day"), then="Priority"
    ),
    Next.ASK_ABOUT_OTHER: Case("-d afterok:{failed}", "Never", shows("exited with status 1"), then="PENDING"),
    Next.DEPEND_ON_NEW: Case("-d afterok:{failed}", "Never", typed(NEW_ID="{sound}")),
    Next.DEPEND_ON_RERUN: Case("-d afterok:{partial}", "Dependency", after_both_arrays),
    Next.DROP_DEPENDENCY: Case("-d afterok:{failed}", "Never"),
    Next.SHORTEN: Case("-q brief", "QOSMaxWall"),
    Next.FIT_LIMIT: Case(
        "-q small -c 6",
        "QOSMaxCpu",
        lambda scenes, name, step: scenes.again(name, "-c " + re.search(r"\d+", step["amount"])[0]),
    ),
    Next.FIT_BILLING: Case("-p billed -q cheap --mem=1G", "QOSMaxBilling", again("{options}")),
    Next.NOT_EXCLUSIVE: Case("-p booked -q small --exclusive", "QOSMaxCpu", without("--exclusive")),
    Next.OTHER_ACCOUNTS: Case("-q small -c 6", "QOSMaxCpu", shows("other +normal"), then="PENDING"),
    Next.SET_QOS: Case(
        "-q doomed --begin=now+4",
        "InvalidQOS",
        first_then(shows("normal"), typed(NAME="normal")),
        afterwards="sacctmgr -i modify account lab set qos-=doomed",
    ),
    Next.WIDEN_ARRAY: Case("-a 1-2%1", "ArrayTaskLimit", script=SLEEP, then=r"\A(RUNNING .*\n){2}"),
    Next.GAIN_ACCESS: Case("-p private", "AccountNotAllowed|PartitionConfig"),
    Next.FEWER_NODES: Case("-p short -t 1 -N2", "PartitionNodeLimit", again("--nodes={nodes}")),
    Next.LOWER_MEMORY: Case("-p short -t 1 --mem=2100", "MaxMem|Partition"),
    Next.MOVE: Case("-p minute", "PartitionTimeLimit"),
    Next.FIT_THE_NODES: Case(
        f"-p broken {LATER}",
        "Partition",
        again("--begin=now -p batch {first}"),
        afterwards="scontrol update job={job} NumNodes=3 StartTime=now",
    ),
    Next.FIT_WHAT_IS_UP: Case("-p broken --nodelist=n3", "Avail|DOWN", without("--nodelist=n3")),
    Next.FIT_WHAT_IS_FREE: Case("-L solver@flex:2", "Licenses", again("{first}")),
    Next.LEAVE_RESERVATION: Case("-p booked --reservation=course", "Reservation"),
    Next.END_BEFORE: Case("-p booked -t 100", "Avail|Reserv"),
    Next.USE_RESERVATION: Case("-p booked -t 100", "Avail|Reserv", then="PENDING Reservation"),
    Next.FIT_A_GAP: Case("-p booked -t 2-0", "Avail|Reserv", then="PENDING"),
    Next.SHOW_USE: Case("", "RUNNING", shows("{job}"), SLEEP, "RUNNING"),
    Next.CONTINUE: Case(
        "", "STOPPED", script=SLEEP, then="RUNNING", afterwards="until scancel -s STOP {job}; do sleep 0.2; done"
    ),
    Next.MORE_MEMORY: Case("--mem=60M", ENDED, again("{first}"), GROW),
    Next.MORE_MEMORY_FOR_STEP: Case(
        "--mem=150M", ENDED, again(script=f"srun {{options}} {GROW}"), f"srun --mem=60M {GROW}"
    ),
    Next.RERUN: Case(
        "-a 1-3",
        ENDED,
        first_then(
            again("{options}", "true"), lambda scenes, name, step: scenes.wait_until(name, r"\ACOMPLETED .*\n\Z")
        ),
        "[ $SLURM_ARRAY_TASK_ID = 2 ] && sh -c 'kill -SEGV $$'\necho finished",
    ),
    Next.KEEP_ARRAY_SIZE: Case("-a 0-3", ENDED, with_the_old_size, "[ $SLURM_ARRAY_TASK_ID != 2 ]"),
    Next.USE_BASH: Case("", ENDED, again(script="{commands[0]}\nsource /dev/null\n"), "#!/bin/sh\nsource /dev/null\n"),
    Next.HANDLE_SIGNAL: Case("", ENDED, again(script=WARNED_STEP.format('trap "" USR1; ')), WARNED_STEP.format("")),
    Next.WRITABLE_OUTPUT: Case("-o /etc/out", ENDED, again("--output=/tmp/out")),
    Next.READABLE_INPUT: Case("-i /no/input", ENDED, again("--input=/etc/passwd")),
    Next.CHECK_DIRECTORY: Case("-D /no/where -o /tmp/where", ENDED, again("--chdir=/etc"), "test -e passwd"),
    Next.MAKE_EXECUTABLE: Case("", ENDED, again(before="{commands[0]} tool"), "./tool", before="echo true >tool"),
    Next.TRACE: Case(
        "", ENDED, first_then(again(script="{commands[0]}\nfalse"), prints(r"\+ false")), "false", "FAILED"
    ),
    Next.STOP_AT_FAILURE: Case(
        "", ENDED, again(script="{commands[0]}\n{commands[1]}\nsolver | cat\necho"), "solver | cat\necho", "FAILED"
    ),
    Next.SEARCH_OWN_FILES: Case(
        "", ENDED, again(script=f"{{commands[0]}}; {IMPORT}"), IMPORT, before="mkdir -p lib; touch lib/own_tools.py"
    ),
    Next.MEND_SIZE: Case(
        "", ENDED, again(script="true"), "echo MemoryError: Unable to allocate 728. TiB for it; exit 1"
    ),
    Next.GUARD_MAIN: Case("", ENDED, again(script=SPAWNS.format("{commands[0]} ")), SPAWNS.format("")),
    Next.WAIT_FOR_BACKGROUND: Case(
        "",
        ENDED,
        first_then(again(script=f"sleep 900 &\n{BACKGROUND}\n{{commands[0]}}\n{{commands[1]}}"), prints("finished")),
        BACKGROUND,
    ),
    Next.MORE_OPEN_FILES: Case(
        "", ENDED, again(script=f"ulimit -Sn 20; {{commands[0]}}; {OPEN_MANY}"), f"ulimit -Sn 20; {OPEN_MANY}"
    ),
    Next.CHECK_STACK: Case(
        "",
        ENDED,
        lambda scenes, name, step: scenes.again(name, script=f"ulimit -Ss 256; {commands_in(step[0])[0]}; {RECURSE}"),
        f"ulimit -Ss 256; {RECURSE}",
    ),
    Next.LIFT_ULIMIT: Case(
        "", ENDED, again(before="ulimit -{flag} 999"), "head -c 9999 /dev/zero >large", before="ulimit -Sf 4"
    ),
    Next.TRAP_SIGNAL: Case("--signal=B:USR1@30", ENDED, warned, "kill -USR1 $$"),
    Next.ASK_FOR_GPU: Case(
        "",
        ENDED,
        again("{first}"),
        """[ $CUDA_VISIBLE_DEVICES ] || python3 -c 'raise RuntimeError("No CUDA GPUs are available")'""",
    ),
    Next.MORE_TASKS: Case("-n 1 -c 4", ENDED, again("--ntasks=4 -c 1"), "mpirun.openmpi --bind-to none -n 4 true"),
    Next.CHOOSE_MPI: Case(
        "-n 2",
        ENDED,
        first_then(shows("pmi2"), again(script=f"mpirun.openmpi --bind-to none {OPEN_MPI}")),
        f"srun --mpi=pmi2 {OPEN_MPI}",
    ),
    Next.LOGIN_SHELL: Case("", ENDED, again(script="{commands[0]}\nmodule load tools\n"), "module load tools"),
    Next.SHOW_STEPS: Case("", "RUNNING", shows("step 0 holds"), STUCK.format(""), "RUNNING"),
    Next.UNBLOCK_STEP: Case(
        "",
        "RUNNING",
        lambda scenes, name, step: scenes.again(name, script=STUCK.format(re.search("add (.*?) to", step[0])[1])),
        STUCK.format(""),
    ),
    Next.BACKFILL: Case("-p half -t 100", "Priority", typed(MINUTES="2")),
    Next.SHOW_FREE: Case("-p half -t 100 --mem=100G", "Priority", shows(r"n1 +\d+ +[1-9]\d*"), then="PENDING"),
    Next.SHOW_PRIORITY: Case("-p half -t 100", "Priority", shows("{job}", "user1"), then="PENDING"),
}


def test_each_next_step_with_something_to_type_is_followed():
    to_type = {step for step in Next if re.search(r"`|--\w|\{(command|options|set_\w+|resume|show)\}", step.value)}
    assert not to_type - {*CASES, *FOLLOWED}


def follow(scenes, step):
    """Stage the case, follow the step that `why` prints, and return what then becomes of the job."""
    case, name = CASES[step], step.name
    scenes.submit_script(name, f"-p work -t 5 {case.options}", case.script, case.before)
    try:
        scenes.as_root(case.afterwards.replace("{job}", scenes.ids[name]))
        scenes.wait_until(name, case.state, 150)
        if case.script == STUCK.format(""):
            monitoring.wait_for_steps(scenes.cluster, int(scenes.ids[name]), running=1, waiting=1)
        verdict = scenes.report(name)["verdict"]
        (case.follow or typed())(scenes, name, blanks_of(step, verdict["next_steps"]))
        return scenes.wait_until(name, case.then)
    finally:
        scenes.cluster.run(f"scancel {scenes.ids[name]}", check=False)


@pytest.fixture(scope="module")
def scenes():
    with harness.start(harness.WITH_ACCOUNTING, "wide", SETUP) as cluster:
        cluster.run(harness.ACCOUNTING.replace("echo AccountingStorageType", ENFORCED), user="root", timeout=600)
        scenes = Scenes(cluster)
        scenes.as_root(ACCOUNTS)
        scenes.submit_script("hung", "-p work -t 1", HUNG_POOL)
        scenes.submit_script("silent", "-p work -t 10", f"python3 -c 1/0; srun {SLEEP}")
        scenes.submit_script("working", "-p work -t 10", AT_WORK)
        scenes.submit_script("longest", "-p minute -t 1", AT_WORK)
        scenes.submit_script("extended", "-p work -t 1", "sleep 65")
        scenes.submit_script("suspended", "-p work -t 1", "until [ -e resumed ]; do sleep 0.2; done; exit 3")
        scenes.submit_script("failed", "-p work -t 5", "false")
        scenes.submit_script("sound", "-p work -t 5")
        scenes.submit_script("partial", "-p work -t 10 -a 1-3", PARTIAL)
        scenes.submit("first", "-p half -t 60 -c 32", SLEEP, user="user2")
        scenes.submit("second", "-p half -t 60 -c 64", user="user2")
        scenes.wait_until("suspended", "RUNNING")
        scenes.as_root("""scontrol suspend {suspended}; scontrol update job={extended} timelimit=5
            scontrol create reservation=course start=now+60minutes duration=600 nodes=n4 users=user1 flags=daily""")
        # Most of a case is waiting, so those that do not compete for a node or a license go on side by side.
        with ThreadPoolExecutor(6) as side_by_side, ThreadPoolExecutor(1) as in_turn:
            pools = {
                step: in_turn if re.search("half|booked|broken|-L", case.options) else side_by_side
                for step, case in CASES.items()
            }
            scenes.followed = {step: pool.submit(follow, scenes, step) for step, pool in pools.items()}
        yield scenes


@on_slurm
@pytest.mark.parametrize("step", CASES, ids=lambda step: step.name)
def test_it_does_what_it_says(scenes, step):
    assert scenes.followed[step].result()


@on_slurm
def test_a_job_that_hung_gets_no_more_time(scenes):
    scenes.wait_until("hung", "TIMEOUT", 120)
    monitoring.until(lambda: ":" in scenes.as_root("sacct -nP -j {hung}.batch -o end"))  # in whichever state
    verdict = scenes.verdict("hung")
    assert (verdict["causes"], verdict["next_steps"]) == (["idle"], [Next.FIND_THE_HANG()])


@on_slurm
def test_a_running_job_that_does_nothing_is_idle(scenes):
    scenes.wait_until("hung", "TIMEOUT", 120)  # by then both have been silent for long enough
    silent, working = (scenes.report(name)["verdict"] for name in ("silent", "working"))
    scenes.as_root("scancel {working}")
    assert (silent["kind"], silent["causes"]) == ("running", ["idle", "program_error"])
    assert "ZeroDivisionError" in silent["summary"] and silent["next_steps"][0] == Next.FIND_THE_WAIT()
    assert (working["kind"], working["causes"]) == ("running", [])
    assert scenes.report("silent", "user2")["verdict"]["causes"] == []  # who cannot measure it


@on_slurm
def test_no_more_time_is_advised_than_the_partition_allows(scenes):
    scenes.wait_until("longest", "TIMEOUT", 120)
    assert scenes.verdict("longest")["next_steps"] == [Next.SAVE_AND_GO_ON()]


@on_slurm
def test_an_extended_limit_is_no_timeout_and_suspension_is_no_run_time(scenes):
    scenes.wait_until("extended", "COMPLETED", 120)
    scenes.check("extended", "completed", None, "completed after 1 min")
    scenes.as_root("scontrol resume {suspended}; touch resumed")
    scenes.wait_until("suspended", "FAILED")
    scenes.check("suspended", "exit_code", None, r"status 3( after \d s)?\.")


@on_slurm
def test_licenses_that_are_used_outside_slurm_are_counted(scenes):
    scenes.submit_script("licensed", "-p work -t 5 -L solver@flex:2")
    scenes.wait_until("licensed", "Licenses")
    scenes.check("licensed", "licenses", None, "has 10, with 9 in use outside Slurm", "--licenses=solver@flex:1")


@on_slurm
def test_a_limit_on_billing_says_what_is_billed(scenes):
    scenes.submit_script("billed", "-p billed -t 5 -q cheap --mem=1G")
    scenes.wait_until("billed", "QOSMaxBilling")
    scenes.check("billed", "limit", True, "1 for 1 CPU and 16 for 1 GiB of memory", "--mem=575M")


def run_all(scenes, sentence, user="root", **filled_in):
    """Type each of a step's commands, and return what they print."""
    script = "\n".join(commands_in(sentence))
    for blank, value in filled_in.items():
        script = script.replace(blank, value)
    return scenes.cluster.run(f"set -e\n{script}", user=user).stdout


@on_slurm
@follows(Next.RELEASE_AFTER_CHANGE)
def test_a_held_job_is_released(scenes):
    scenes.submit_script("too_long", "-p minute -t 5 --hold")
    scenes.as_root("scontrol update job={too_long} timelimit=1")
    run_all(scenes, Next.RELEASE_AFTER_CHANGE(command=commands.release(scenes.ids["too_long"])), "user1")
    scenes.wait_until("too_long", "COMPLETED")


@on_slurm
@follows(Next.SET_ACCOUNT)
def test_a_job_gets_another_account(scenes):
    scenes.submit_script("moved", "-p work -t 5 -A closing --hold")
    step = Next.SET_ACCOUNT(user="user1", set_account=commands.update(scenes.ids["moved"], "Account=NAME"))
    assert "other" in run_all(scenes, step, "user1", NAME="other")
    assert scenes.as_root("squeue -h -j {moved} -o %a").strip() == "other"


@on_slurm
@follows(Next.LESS_FOR_EACH_CPU, Next.RAISE_STEPS_MEMORY)
def test_memory_for_each_cpu_and_for_a_step(scenes):
    options = re.search(r"--\S+M", Next.LESS_FOR_EACH_CPU(mib=100))[0]
    scenes.submit_script("frugal", f"-p frugal -t 5 -c 4 {options}", f"srun --mem=60M {GROW}")
    scenes.wait_until("frugal", "FAILED|CANCELLED")
    scenes.again("frugal", script=f"srun --mem=300M {GROW}")
    scenes.wait_until("frugal", "COMPLETED")


@on_slurm
@follows(Next.REQUEUE_NEXT_TIME, Next.SHOW_NODE, Next.FIND_UNKILLABLE, Next.CHECK_ADDRESSES)
def test_a_node_that_fails_and_comes_back(scenes):
    node = {"node": "n4", "show": commands.show_node("n4"), "resume": commands.resume("n4")}
    scenes.submit_script("lost", "-p booked -t 5 --no-requeue", SLEEP)
    for state, step in (("NODE_FAIL", Next.RUN_PROLOG), ("PENDING", Next.FIND_UNKILLABLE)):
        scenes.wait_until("lost", "RUNNING")
        scenes.as_root("scontrol update node=n4 state=down reason=fan")
        scenes.wait_until("lost", state)
        monitoring.until(lambda: re.search("(?s)Reason=fan.*n4.*fan", run_all(scenes, Next.SHOW_NODE(**node))))
        if state == "NODE_FAIL":
            scenes.again("lost", re.search(r"--\w+", scenes.printed("lost", Next.REQUEUE_NEXT_TIME)[0])[0])
        run_all(scenes, step(**node))
    assert re.search("(?s)NodeAddr=127.0.0.1.*State=(IDLE|MIXED)", run_all(scenes, Next.CHECK_ADDRESSES(**node)))


@on_slurm
@follows(Next.FORBID_REQUEUE, Next.GUARD)
def test_a_requeue_is_forbidden_and_an_abandoned_copy_stops(scenes):
    scenes.submit_script("restless", "-p work -t 5", f"scontrol requeue $SLURM_JOB_ID; {SLEEP}")
    scenes.wait_until("restless", "PENDING BeginTime")
    option = commands_in(scenes.told("restless", Next.FORBID_REQUEUE))[0].removeprefix("sbatch")
    scenes.submit_script("pinned", f"-p work -t 5 {option}", "! scontrol requeue $SLURM_JOB_ID")
    scenes.wait_until("pinned", "COMPLETED")
    guard = commands_in(Next.GUARD())[0]
    script = f"trap '' TERM; {guard}; echo first; scontrol requeue $SLURM_JOB_ID; env -0 >abandoned; {SLEEP}"
    scenes.submit_script("guarded", "-p work -t 5", script)
    scenes.wait_until("guarded", "PENDING BeginTime")
    late = scenes.cluster.run(f'xargs -0 -a abandoned sh -c \'env "$@" sh -c "{guard}; echo second"\' sh', check=False)
    assert ("first" in scenes.output("guarded"), late.stdout) == (True, "")


@on_slurm
@follows(Next.ADD_SLURMD_LOG, Next.ASK_THE_CONTROLLER, Next.SHOW_STEPS_THERE)
def test_the_questions_that_it_suggests_are_answered(scenes):
    job, logs = scenes.ids["failed"], "--log /var/log/slurm/slurmctld.log"
    alone, both = (
        scenes.as_root(f"slurmkit why {job} {logs} {more}") for more in ("", "--log /var/log/slurm/slurmd-n2.log")
    )
    assert "Launching" in both and "Launching" not in alone
    scenes.submit_script("unseen", "-p work -t 5 --hold")
    assert "JobHeldUser" in run_all(scenes, scenes.told("unseen", Next.ASK_THE_CONTROLLER, logs), "user1")
    scenes.submit_script("stuck", "-p work -t 5", STUCK.format(""))
    monitoring.wait_for_steps(scenes.cluster, int(scenes.ids["stuck"]), running=1, waiting=1)
    (command,) = commands_in(Next.SHOW_STEPS_THERE(job=scenes.ids["stuck"], node="n2", user="user1"))
    there = scenes.cluster.run(f"srun -p work -t 1 {command}; scancel {scenes.ids['stuck']}")
    assert "step 0 holds" in there.stdout


@on_slurm
@follows(Next.SHOW_REQUEUE_EXIT)
def test_the_statuses_that_requeue_are_shown(scenes):
    scenes.submit_script("again", "-p work -t 5", "exit 42")
    scenes.wait_until("again", "PENDING BeginTime")
    assert re.search("RequeueExit += 42", run_all(scenes, scenes.told("again", Next.SHOW_REQUEUE_EXIT)))


READING = {
    Next.CHECK_STALLS: r"uid=\d+\(user1\)",
    Next.COMPARE_WITH_NODES: "(?s)JobId=.*PartitionName=work.*NODELIST",
    Next.LINT: "Slurm accepts the job",
    Next.SHOW_BURST_BUFFER: r"\A\Z",  # the lab has none
}


@on_slurm
@follows(*READING)
@pytest.mark.parametrize("step", READING, ids=lambda step: step.name)
def test_a_command_that_only_reads(scenes, step):
    assert re.search(
        READING[step], run_all(scenes, step(node="n2", job=scenes.ids["first"]), USER="user1", SCRIPT="sound.sh")
    )


@on_slurm
def test_with_no_job_it_explains_the_users_own(scenes):
    scenes.submit("others", "-p work -t 5 --hold", user="user2")
    scenes.cluster.run("scancel --me")
    scenes.submit_script("mine", "-p work -t 5 --hold")
    scenes.submit_script("crashed", "-p work -t 5", "solver; echo done")
    scenes.submit_script("fine", "-p work -t 5")
    monitoring.until(lambda: scenes.as_root("sacct -nX -j {crashed},{fine} -o state").split() == ["COMPLETED"] * 2)
    report = json.loads(scenes.cluster.run("slurmkit why --json").stdout)
    assert [one["job"] for one in report["jobs"][:2]] == [scenes.ids["mine"], scenes.ids["crashed"]]
    assert report["jobs"][1] == scenes.ask("crashed") and len(report["jobs"]) == 10
    assert "Ask by id about the other jobs" in report["notes"][-1]
