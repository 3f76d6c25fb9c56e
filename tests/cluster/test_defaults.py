"""Every option that a site may set, set by the real filter and seen in a real job."""

import json
import re

import pytest

from slurmkit.notation.gres import gpu_types, parse_gres
from slurmkit.notation.releases import Release
from slurmkit.site.config import settable
from tests.cluster import harness
from tests.site import values

pytestmark = [pytest.mark.cluster, pytest.mark.releases("22.05")]

SETUP = """
sed -i 's/Gres=gpu:2/& Feature=fast TmpDisk=9000/; s/MaxTime=INFINITE/& OverSubscribe=YES/' /etc/slurm/slurm.conf
printf '%s\\n' 'PartitionName=other Nodes=ALL' Licenses=matlab:9 JobRequeue=1 >>/etc/slurm/slurm.conf
slurmkit policy install | tail -1 >>/etc/slurm/slurm.conf
"""
STARTED = """sacctmgr -i add qos long
scontrol create reservation reservationname=mine users=user1 starttime=now duration=600 nodes=n4"""
GPU = "--gres=gpu:1"
# The value, what shows in the controller's record of a held batch job, and what else the job must ask for.
IN_THE_RECORD = {
    "account": ("physics", "Account=physics"),
    "comment": ("two words", "Comment=two words"),
    "constraint": ("fast", "Features=fast"),
    "contiguous": (True, "Contiguous=1"),
    "cpu-freq": ("high", "CPU_max_freq=High"),
    "cpus-per-gpu": (4, r"CpusPerTres=\S*gpu:4", GPU),
    "cpus-per-task": (4, "CPUs/Task=4"),
    "error": ("/tmp/e", "StdErr=/tmp/e"),
    "exclude": ("n[1-2]", r"ExcNodeList=n\[1-2\]"),
    "exclusive": (True, "Exclusive=NODE|(?<!Exclusive=NO )OverSubscribe=NO(?! Exclusive)"),
    "gpu-bind": ("closest", r"TresBind=\S*closest", GPU),
    "gpus": (2, r"TresPerJob=\S*gpu:2"),
    "gpus-per-node": (2, r"TresPerNode=\S*gpu:2"),
    "gpus-per-task": (2, r"TresPerTask=\S*gpu[:=]2", "-n1"),
    "gres": ("gpu:2", r"TresPerNode=\S*gpu:2"),
    "gres-flags": ("enforce-binding", "GresEnforceBind=Yes", GPU),
    "hint": ("nomultithread", "ReqB:S:C:T=0:0:.:1"),
    "job-name": ("named", "JobName=named"),
    "kill-on-invalid-dep": ("yes", "InvalidDependent=Yes"),
    "licenses": ("matlab:2", "Licenses=matlab:2"),
    "mail-type": ("FAIL", r"MailType=\S*FAIL"),
    "mail-user": ("root", "MailUser=root", "--mail-type=END"),
    "mem": ("2G", "MinMemoryNode=2G"),
    "mem-per-cpu": ("2G", "MinMemoryCPU=2G"),
    "mem-per-gpu": ("2G", r"MemPerTres=\S*gpu:2048", GPU),
    "mincpus": (6, "MinCPUsNode=6"),
    "nice": (100, "Nice=100"),
    "no-requeue": (True, "Requeue=0"),
    "nodes": (2, "NumNodes=2"),
    "ntasks": (5, "NumTasks=5"),
    "ntasks-per-node": (3, "NtasksPerN:B:S:C=3"),
    "output": ("/tmp/o", "StdOut=/tmp/o"),
    "oversubscribe": (True, "OverSubscribe=YES"),
    "partition": ("other", "Partition=other"),
    "prefer": ("fast", "Prefer=fast"),
    "qos": ("long", "QOS=long"),
    "reservation": ("mine", "Reservation=mine"),
    "switches": ("1@5", "Switches=1@00:05:00"),
    "threads-per-core": (1, "ReqB:S:C:T=0:0:.:1"),
    "time": ("1-12:00:00", "TimeLimit=1-12:00:00"),
    "time-min": (10, "TimeMin=00:10:00"),
    "tmp": ("1G", "MinTmpDiskNode=1G"),
}
# The value, a command that runs a job, and what that prints.
RUN = "sbatch -Q -W -o /tmp/out {} --wrap '{}'; cat /tmp/out; rm /tmp/out"
IN_THE_JOB = {
    "cpu-bind": ("cores", "srun printenv SLURM_CPU_BIND", "cores"),
    "distribution": ("cyclic", "srun -N2 -n4 sh -c 'echo $SLURM_PROCID=$SLURM_NODEID'", "^1=1"),
    "export": ("NONE", "export MINE=1; " + RUN.format("", "echo mine=$MINE."), r"mine=\."),
    "hold": (True, "squeue -h -o %r -j $(sbatch --parsable -o /dev/null --wrap true)", "JobHeldUser"),
    "kill-on-bad-exit": (
        1,
        "srun -n2 sh -c '[ $SLURM_PROCID = 0 ] && exit 1; sleep 3; echo survived'",
        r"\A(?![\s\S]*survived)",
    ),
    "label": (True, "srun echo x", "^0: x"),
    "mem-bind": ("local", "srun printenv SLURM_MEM_BIND", "local"),
    "mpi": ("pmi2", "srun env", "^PMI_RANK=0"),
    "open-mode": ("append", "echo old >/tmp/out; " + RUN.format("", "echo new"), "old\nnew"),
    "propagate": ("NONE", "ulimit -Sn 777; srun sh -c 'ulimit -Sn'", r"^(?!777)\d"),
    "requeue": (True, "scontrol show job $(sbatch -H --parsable --wrap true)", "Requeue=1"),
    "signal": ("B:USR1@60", RUN.format("-t1", 'trap "echo signalled; exit" USR1; sleep $WAIT & wait'), "signalled"),
    "unbuffered": (True, "srun sh -c '[ -t 1 ] && echo terminal'", "terminal"),
    "wckey": ("key", "squeue -h -o %w -j $(sbatch -H --parsable --wrap true)", "key"),
}


@pytest.fixture(scope="module", params=harness.VERSIONS)
def cluster(request):
    with harness.start(request.param, "wide", SETUP) as cluster:
        cluster.run(f"{harness.ACCOUNTING}\n{STARTED}", user="root")
        yield cluster


def install_rules(cluster, table):
    """Each applies in a directory that is named after its option."""
    names = [name for name in table if settable.is_in_release(name, Release(cluster.version))]
    settings = 'warnings = { cpus_without_ntasks = "off", mem_per_gpu = "off" }\n'
    for name in names:
        commands = json.dumps([one for one in settable.OPTIONS[name].commands if one != "step"])
        settings += f'[[rules]]\nname = "{name}"\ncommand = {commands}\nwhen = \'directory == "/tmp/{name}"\'\n'
        settings += f"default.{name} = {json.dumps(table[name][0])}\n"
    cluster.run(f"slurmkit policy install --config {cluster.write('site.toml', settings)}", user="root")
    return names


def with_and_without(cluster, name, script):
    """What the script prints where the rule applies, and elsewhere."""
    printed = []
    for folder, wait in ((f"/tmp/{name}", 90), ("/tmp", 0)):
        done = cluster.run(
            f"mkdir -p {folder}; cd {folder}; export WAIT={wait}; {script}; scancel -u user1", check=False
        )
        printed.append(done.stdout)
        assert not re.search("invalid|fatal|failed", done.stderr, re.I), (name, done.stderr)
    return printed


def test_no_option_is_left_out():
    assert {*IN_THE_RECORD, *IN_THE_JOB} == set(settable.OPTIONS)


def set_job_requeue(cluster, value):
    edit = f"sed -i 's/^JobRequeue=.*/JobRequeue={value}/' /etc/slurm/slurm.conf; scontrol reconfigure"
    shown = f"JobRequeue *= ({value}|{'Yes' if value else 'No'})"
    cluster.run(f"{edit}; until scontrol show config | grep -qE '{shown}'; do sleep 0.2; done", user="root")


def test_each_shows_in_the_controllers_record(cluster):
    set_job_requeue(cluster, 1)
    unseen = {}
    for name in install_rules(cluster, IN_THE_RECORD):
        _, pattern, *options = IN_THE_RECORD[name]
        printed = with_and_without(
            cluster, name, f"scontrol show job $(sbatch -H --parsable {' '.join(options)} --wrap true)"
        )
        if [bool(re.search(pattern, text)) for text in printed] != [True, False]:
            unseen[name] = set(printed[0].split()) - set(printed[1].split())
    assert not unseen


def test_each_shows_in_the_running_job(cluster):
    set_job_requeue(cluster, 0)
    unseen = {}
    for name in install_rules(cluster, IN_THE_JOB):
        _, script, pattern = IN_THE_JOB[name]
        printed = with_and_without(cluster, name, script)
        if [bool(re.search(pattern, text, re.M)) for text in printed] != [True, False]:
            unseen[name] = [text[:300] for text in printed]
    assert not unseen


def test_the_defaults_that_once_misfired(cluster):
    settings = '[[defaults]]\noptions = { exclusive = true, mem-per-gpu = "1G" }'
    cluster.run(f"slurmkit policy install --config {cluster.write('site.toml', settings)}", user="root")
    for command in ("srun", "salloc -Q srun"):
        done = cluster.run(f"{command} printenv SLURM_JOB_CPUS_PER_NODE")
        assert (done.stdout, done.stderr) == ("64\n", "")


def names_what_the_lab_has(name, value):
    if name == "gres":
        return value == "none" or set(parse_gres(value)) <= {"gpu", *(f"gpu:{kind}" for kind in gpu_types(value))}
    return name != "mpi" or value in ("none", "pmi2")


def words_of_submission(command, name):
    beside = {"gpus-per-task": "-n1", "gres-flags": GPU}.get(name, "")
    beside = GPU if settable.OPTIONS[name].needs_gpus else beside
    return f"{command} --test-only {beside} {'--wrap' if command == 'sbatch' else ''} true"


def test_slurm_exits_on_no_value_that_a_site_may_set(cluster):
    release = Release(cluster.version)
    cases = sorted({("mem", "4GB"), ("signal", "B:USR1"), *values.typed(2), *values.computed(2, 1)})
    cases = [case for case in cases if settable.is_in_release(case[0], release) and settable.may_be_set(*case, release)]
    cases = [case for case in cases if names_what_the_lab_has(*case)]
    assert {("mem", "4GB"), ("signal", "B:USR1")} <= set(cases) and len(cases) > 400
    settings, tries = 'warnings = { cpus_without_ntasks = "off", mem_per_gpu = "off" }\n', []
    for number, (name, value) in enumerate(cases):
        commands = [one for one in settable.OPTIONS[name].commands if one in ("sbatch", "srun")]
        settings += f'[[rules]]\nname = "r{number}"\ncommand = {json.dumps(commands)}\n'
        settings += f"when = 'directory == \"/tmp/{number}\"'\n"
        settings += f"set.{name} = {json.dumps(re.sub('([{}])', lambda brace: brace[1] * 2, value))}\n"
        tries += [(number, name, value, command) for command in commands]
    cluster.run(f"slurmkit policy install --force --config {cluster.write('site.toml', settings)}", user="root")
    lines = [
        f"mkdir -p /tmp/{number}; cd /tmp/{number}; {words_of_submission(command, name)} 2>&1; echo; echo ==="
        for number, name, _, command in tries
    ]
    printed = cluster.run("\n".join(["export SLURMKIT_POLICY_DEBUG=1", *lines]), timeout=600).stdout.split("\n===\n")
    # The controller answers only a command that has read all its options. What it then refuses is the site's affair.
    exits = [
        (command, name, value, said.splitlines()[-2:])
        for (_, name, value, command), said in zip(tries, printed)
        if not re.search("to start at|allocation failure", said)
    ]
    assert not exits, "\n".join(map(str, exits))
    assert sum(f"set --{name}={value}" in said for (_, name, value, _), said in zip(tries, printed)) > 0.9 * len(tries)
