"""`policy replay` against real slurmdbd, and against the queue. The real filter is the judge of what it reports."""

import json
import re
import shlex
from collections import Counter

import pytest

from tests.cluster import harness

pytestmark = [pytest.mark.cluster, pytest.mark.releases("24.11")]

SETUP = """
echo PartitionName=gpu Nodes=ALL >>/etc/slurm/slurm.conf
echo PartitionName=short Nodes=ALL MaxTime=120 DefaultTime=10 >>/etc/slurm/slurm.conf
groupadd staff2; usermod -aG staff2 user2
"""
POLICY = """
default_partition = "batch"
rules = [
  { name = "gpu_jobs", when = "gpus > 0", default = { partition = "gpu" } },
  { name = "gpu_needed", when = 'partition == "gpu" and gpus == 0', refuse = "no GPU" },
  { name = "no_time", when = 'not given("time")', warn = "no time" },
  { name = "long", when = 'time_minutes > 60 and not in_group("staff2")', set = { time = "60" } },
  { name = "memory", when = "memory_gb >= 2", warn = "{memory_gb} GB" },
  { name = "wide", when = "nodes > 1", warn = "wide" },
  { name = "array", when = "array_size > 2", warn = "{array_size} tasks" },
  { name = "batch_in_tmp", command = "sbatch", when = 'directory == "/tmp"', warn = "tmp" },
  { name = "named", when = 'job_name == "my job -p gpu"', warn = "named" },
  { name = "whole", when = "exclusive", warn = "whole" },
]
"""
SCRIPTS = {
    "plain.sh": "#!/bin/sh\ntrue",
    "gpu.sh": "#!/bin/sh\n#SBATCH --gres=gpu:1 -t 5\n#SBATCH -n1 -c2 --mem-per-cpu=1G\ntrue\n#SBATCH -N2\n",
    "het.sh": "#!/bin/sh\n#SBATCH -n1 -t 5\n#SBATCH hetjob\n#SBATCH -n1 --gpus=1\ntrue\n",
}
SUBMISSIONS = [
    ("user1", "sbatch plain.sh -p gpu"),
    ("user1", "sbatch gpu.sh"),
    ("user2", "sbatch -t 90 gpu.sh"),
    ("user1", "sbatch -t 90 -p short plain.sh"),
    ("user2", "sbatch -p short plain.sh"),
    ("user2", "sbatch -p gpu -t 5 plain.sh"),
    ("user1", "sbatch <gpu.sh"),
    ("user1", "sbatch het.sh"),
    ("user1", "sbatch -a 1-3 -t 5 plain.sh"),
    ("user2", "sbatch -H -a 1-9:2%2 -t 5 plain.sh"),
    ("user2", "sbatch --begin=now+1day -N2 --mem=3G -t 5 plain.sh"),
    ("user1", "sbatch -t 5 --wrap 'echo -p gpu -N2\ntrue' --gpus=2"),
    ("user1", "sbatch -t 5 -J 'my job -p gpu' --wrap true"),
    ("user2", "sbatch --comment 'two words' -N2 -t 5 plain.sh"),
    ("user2", "sbatch -t 5 -D ../tmp plain.sh"),
    ("user1", "srun -t 5 --exclusive echo -p gpu"),
    ("user2", "salloc --gpus=1 true"),
]
STORING = "echo AccountingStoreFlags=job_script >>/etc/slurm/slurm.conf"
GPUS = "echo AccountingStorageTRES=gres/gpu >>/etc/slurm/slurm.conf"
SAMPLING = "printf '%s\\n' JobAcctGatherType=jobacct_gather/linux JobAcctGatherFrequency=1 >>/etc/slurm/slurm.conf"
HARMFUL = """
defaults = [{ partition = "short", options = { time = "2" } }]
rules = [
  { name = "small", when = 'job_name == "big"', default = { mem = "30M" } },
  { name = "signal", when = 'job_name == "late"', default = { signal = "B:USR1@300" } },
]
"""
# The tasks and jobs that are named slow or late get five minutes more on record, which no test can wait for.
TO_BE_HARMED = """
export SBATCH_OUTPUT=/dev/null
sbatch -J big --wrap 'python -c "import time; kept = b\\"x\\" * 60_000_000; time.sleep(3)"'
sbatch -J slow -p short -a 1-2 plain.sh
sbatch -J slow -p short --wrap false
sbatch -J slow -p short -t 9 plain.sh
sbatch -J late -t 6 plain.sh
sbatch -J late -t 6 --wrap 'trap : USR1'
until [[ $(sacct -nX -s CD,F -S now-1hour -E now --name big,slow,late | wc -l) == 7 ]]; do sleep 0.3; done
"""
LENGTHEN = """mariadb slurm_acct_db -e "update $(sacctmgr -nP show cluster format=cluster)_job_table
set time_start = time_start - 300 where job_name in ('slow', 'late')" """


def submit_all(cluster):
    """What the real filter says of each. It is then taken away, and the jobs are submitted without it."""
    for name, text in SCRIPTS.items():
        cluster.write(name, text)
    policy = cluster.write("policy.toml", POLICY)
    enable = "sed 's/^MailProg/CliFilterPlugins=lua\\n&/' /etc/slurm/slurm.conf >/etc/slurm/filtered.conf"
    cluster.run(f"slurmkit policy install --config {policy}; {enable}", user="root")
    expected = []
    for user, command in SUBMISSIONS:
        # --test-only makes no job. salloc lacks it, and to these rules is like srun.
        program, _, rest = command.replace("salloc", "srun").partition(" ")
        trial = f"SLURM_CONF=/etc/slurm/filtered.conf SLURMKIT_POLICY_DEBUG=1 {program} --test-only {rest}"
        said = cluster.run(trial, user=user, check=False).stderr
        verdicts = {("changed", rule) for rule in re.findall(r"^slurmkit: (\w+): set --", said, re.M)}
        found = re.findall(r"^slurmkit: (warning|refused): .*\[(\w+)\]$", said, re.M)
        verdicts |= {("warned" if level == "warning" else level, rule) for level, rule in found}
        expected += [(rule, verdict, user) for verdict, rule in verdicts]
    for user, command in SUBMISSIONS:
        cluster.run(f"SBATCH_OUTPUT=/dev/null {command}", user=user)
    cluster.run("while squeue -h -o %r | grep -qv -e JobHeld -e BeginTime -e ArrayTaskLimit; do sleep 0.3; done")
    return expected


def replay(cluster, *options, user="root"):
    done = cluster.run(shlex.join(["slurmkit", "policy", "replay", "--json", *options]), user=user)
    return json.loads(done.stdout)


def replay_once_recorded(cluster):
    """The controller sends its records to slurmdbd every few seconds."""
    for _ in range(30):
        if (report := replay(cluster))["jobs"] >= len(SUBMISSIONS):
            break
        cluster.run("sleep 1")
    return report


def assert_agrees(report, expected, untold):
    """The rules in `untold` may be left open for some jobs, but are never wrong."""
    assert report["jobs"] == len(SUBMISSIONS)
    counts = Counter((rule, verdict) for rule, verdict, _ in expected)
    assert {rule for rule, _ in counts} >= set(re.findall(r'\bname = "(\w+)"', POLICY))
    for rule in report["rules"]:
        users = {user for name, _, user in expected if name == rule["name"]}
        pairs = [(rule[verdict], counts[rule["name"], verdict]) for verdict in ("changed", "warned", "refused")]
        if rule["name"] in untold:
            assert all(ours <= real <= ours + rule["could_not_tell"] for ours, real in pairs), rule
            assert set(rule["users"]) <= users
        else:
            assert all(ours == real for ours, real in pairs) and set(rule["users"]) == users, (rule, pairs)


def assert_enforced_rules_agree(cluster, expected, untold):
    """The same rules do the same in the controller, which also knows the default QOS."""
    policy = POLICY.replace("rules = [", """rules = [\n  { name = "qos", when = 'qos == "normal"', warn = "qos" },""")
    report = replay(cluster, "--config", cluster.write("enforced.toml", f"enforce = true\n{policy}"))
    assert report["rules"].pop(0)["warned"] == len(SUBMISSIONS) - report["refused"]  # the filter stops those
    assert_agrees(report, expected, untold)


def assert_harm_is_foreseen(cluster):
    cluster.run(TO_BE_HARMED)
    cluster.run(LENGTHEN, user="root")
    policy = cluster.write("harmful.toml", HARMFUL)
    report = replay(cluster, "--config", policy)
    failing = {rule["name"]: rule["would_fail"] for rule in report["rules"] if rule["would_fail"] or rule["may_fail"]}
    assert failing == {"small": 1, "signal": 1, "defaults": 1}, report
    printed = cluster.run(f"slurmkit policy replay --config {policy}", user="root").stdout
    assert re.search(r"would fail: it ran for 0:05:0\d, and its limit would be 0:02:00", printed), printed


def assert_install_warns_of_lower_defaults(cluster):
    path = cluster.write("lower.toml", 'defaults = [{ partition = "short", options = { time = "2", mem = "30M" } }]')
    report = json.loads(cluster.run(f"slurmkit policy install --dry-run --json --config {path}", user="root").stdout)
    time, memory = (one["message"] for one in report["warnings"] if one["kind"] == "lowers_default")
    assert "gives it 0:10:00 in partition short" in time and "gives it 100M" in memory


@pytest.mark.parametrize("version", harness.VERSIONS[1:])
def test_from_submit_lines_and_stored_scripts(version):
    with harness.start(version, "wide", f"{SETUP}\n{SAMPLING}") as cluster:
        cluster.run(f"{STORING}\n{GPUS}\n{harness.ACCOUNTING}", user="root")
        expected, report = submit_all(cluster), replay_once_recorded(cluster)
        assert_agrees(report, expected, untold=())
        rebuilt = 1  # the one whose comment has a space
        assert report["sources"] == {"submit_line": len(SUBMISSIONS) - rebuilt, "recorded_request": rebuilt, "queue": 0}

        (refusal,) = next(rule for rule in report["rules"] if rule["name"] == "gpu_needed")["examples"]
        assert (refusal["user"], refusal["command"]) == ("user2", "sbatch -p gpu -t 5 plain.sh")
        assert re.search(
            r"^gpu_needed +0 +0 +1 +0 +1$", cluster.run("slurmkit policy replay", user="root").stdout, re.M
        )
        assert replay(cluster, "--since", "3d")["jobs"] == replay(cluster, user="user1")["jobs"] == len(SUBMISSIONS)
        cluster.run("sleep 2")
        assert replay(cluster, "--since", "1s")["jobs"] == 0

        staged = cluster.write("staged.toml", f'{POLICY}\nrollout.groups = ["staff2"]')
        limited = replay(cluster, "--config", staged)
        assert {user for rule in limited["rules"] for user in rule["users"]} == {"user2"}
        assert limited["outside_rollout"] == sum(user == "user1" for user, _ in SUBMISSIONS)
        assert replay(cluster, "--config", staged, "--everyone")["rules"] == report["rules"]
        assert_enforced_rules_agree(cluster, expected, untold=())
        assert_harm_is_foreseen(cluster)
        assert_install_warns_of_lower_defaults(cluster)


@pytest.mark.parametrize(
    ("version", "setting"), [("20.11", GPUS), ("24.11", GPUS), ("22.05", "")], ids=lambda value: value[:5]
)
def test_from_recorded_requests(version, setting):
    with harness.start(version, "wide", SETUP) as cluster:
        cluster.run(f"{setting}\n{harness.ACCOUNTING}", user="root")
        expected, report = submit_all(cluster), replay_once_recorded(cluster)
        untold = ["whole"] if setting else ["whole", "gpu_jobs", "gpu_needed"]
        assert_agrees(report, expected, untold)
        assert_enforced_rules_agree(cluster, expected, untold)
        assert next(rule for rule in report["rules"] if rule["name"] == "whole")["unknown"]["exclusive"] > 5
        assert any("AccountingStorageTRES" in note for note in report["notes"]) == (not setting)


@pytest.mark.parametrize("version", harness.VERSIONS)
def test_from_the_queue(version):
    with harness.start(version, "wide", SETUP) as cluster:
        expected, report = submit_all(cluster), replay(cluster)
        assert_agrees(report, expected, untold=("whole", "array"))
        assert report["sources"]["queue"] == len(SUBMISSIONS) and "Only the jobs in the queue" in report["notes"][0]
