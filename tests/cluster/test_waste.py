"""`usage --all-users` on real slurmdbd, with jobs of known waste and a node on which jobs fail."""

import json
import re

import pytest

from tests.cluster import harness

pytestmark = [pytest.mark.cluster, pytest.mark.slow]

SETUP = """printf '%s\\n' JobAcctGatherType=jobacct_gather/linux JobAcctGatherFrequency=1 AuthInfo=cred_expire=5 \\
    'PartitionName=whole Nodes=n4 OverSubscribe=EXCLUSIVE' >>/etc/slurm/slurm.conf"""
USERS = """sacctmgr -i add account waste,sound && sacctmgr -i add user user1 account=waste
sacctmgr -i add user user2 account=sound && sleep 2"""
WORK = "timeout 32 sh -c 'while :; do head -c 20M /dev/zero | md5sum; sleep 0.1; done' >/dev/null; true"
WASTEFUL = f"""submit() {{ sbatch -Q -o /dev/null -t5 "$@"; }}
submit -J serial -w n1 -c16 --mem=200 --wrap "{WORK}"
submit -J hungry -w n2 --mem=40G --wrap 'sleep 32'
submit -J slow -w n2 -c8 --mem=100 -t 1-0 --wrap 'sleep 9; sleep 32'
submit -J spread -w n[1-3] -N3 -n3 --mem=100 --wrap 'srun sleep 32'
for node in n1 n2 n3 n1 n2 n3 n2 n2 n2 n2; do submit -J broken -w $node --mem=100 --wrap false; done"""
SOUND = """submit() { sbatch -Q -o /dev/null -t5 --mem=100 "$@"; }
submit -J alone -p whole --mem=0 --wrap 'srun sh -c "head -c 99M /dev/zero | md5sum"; sleep 32'
submit -J again -w n1 --wrap 'sleep 4; [ $SLURM_RESTART_COUNT ] || { scontrol requeue $SLURM_JOB_ID; sleep 60; }'
for node in n1 n2 n3; do submit -J fine -w $node --array=1-8 --wrap '[ $(hostname) != n3 ]'; done"""
PAUSE = """job=$(squeue -hn slow -o %i); until [[ $(squeue -hj $job -o %t) == R ]]; do sleep 0.3; done
scontrol suspend $job; sleep 4; scontrol resume $job
while [[ $(squeue -h) || $(sacct -an -S now-1hour -o State | grep RUNNING) ]]; do sleep 1; done"""
# sreport counts whole hours that are over. So the jobs move to where an hour begins while the serial one runs.
MOVE_BACK = """hour=$(($(date +%s) / 3600 * 3600 - 7200))
back=$(($(SLURM_TIME_FORMAT=%s sacct -anX -S now-1hour --name=serial -o Start) + 12 - hour))
move() { echo "update lab_$1_table set time_$2 = time_$2 - $back where time_$2;"; }
{ for table in job step suspend event; do move $table start; move $table end; done; move job eligible; move job submit
} | mariadb slurm_acct_db
sacctmgr -i rollup uts$((hour - 3600)) uts$((hour + 3600)) >/dev/null; echo $hour"""


@pytest.fixture(scope="module")
def cluster():
    with harness.start(harness.WITH_ACCOUNTING, "wide", SETUP) as cluster:
        cluster.run(f"{harness.ACCOUNTING}\n{USERS}", user="root")
        cluster.run(WASTEFUL)
        cluster.run(SOUND, user="user2")
        cluster.run(PAUSE, user="root", timeout=300)
        cluster.hour = int(cluster.run(MOVE_BACK, user="root").stdout)
        yield cluster


def groups(cluster, options, user="root", since="1d"):
    report = json.loads(cluster.run(f"slurmkit usage --json --since {since} {options}", user=user).stdout)
    return {row["key"]: row for row in report["groups"]}


def kinds(row):
    return {finding["kind"]: finding for finding in row["findings"]}


@pytest.mark.parametrize("before", [3600, 0])
def test_the_hours_are_sreports(cluster, before):
    start = cluster.hour - before
    period = f"start=uts{start} end=uts{cluster.hour + 3600}"
    printed = cluster.run(f"sreport -nP -t seconds cluster UserUtilizationByAccount {period} format=login,used").stdout
    slurms = {user: int(seconds) for user, seconds in (line.split("|") for line in printed.split())}
    ours = groups(cluster, "--all-users", since=f"$(date -d @{start} +%FT%T)")
    assert len(slurms) == 2
    # Accounting's record of a job does not say when it was suspended, which matters only at the period's edge.
    slack = 0 if before else 8 * 6
    assert {user: 3600 * row["cpu_hours"] for user, row in ours.items()} == pytest.approx(slurms, rel=0.001, abs=slack)


def test_runs_that_cross_from_one_query_into_the_next_count_whole(cluster):
    five_minutes_before = f"$(date -d @{cluster.hour - 300} +%FT%T)"  # the first query is of that length
    assert groups(cluster, "--all-users", since=five_minutes_before) == groups(cluster, "--all-users")


def test_the_wasteful_user_is_first_and_is_told_each_habit(cluster):
    found = groups(cluster, "--all-users")
    assert list(found) == ["user1", "user2"]
    assert [(row["jobs"], row["failed"]) for row in found.values()] == [(14, 10), (26, 8)]
    habits = kinds(found["user1"])
    assert set(habits) == {"serial", "idle_cpus", "too_much_memory", "too_much_time", "scattered"}
    assert habits["serial"]["suggest"]["cpus-per-task"] == "1" and "(serial)" in habits["serial"]["message"]
    assert habits["too_much_time"]["suggest"]["time"] == "0:05:00"
    assert habits["scattered"]["suggest"] == {"nodes": "1"}


def test_nobody_is_blamed_for_a_whole_node(cluster):
    sound = groups(cluster, "--all-users --by account")["sound"]
    assert sound["findings"] == [] and sound["memory_gb_hours_wasted"] == 0
    assert sound["cpu_hours_wasted"] < sound["cpu_hours"] / 20


def test_only_the_failing_node_is_named(cluster):
    found = groups(cluster, "--all-users --by node")
    assert {node: list(kinds(row)) for node, row in found.items() if row["findings"]} == {"n3": ["failing_node"]}
    assert next(iter(found)) == "n3" and "10 of 10 jobs failed" in found["n3"]["findings"][0]["message"]


def test_every_grouping_has_the_same_hours_and_the_options_narrow_them(cluster):
    hours = [
        sum(row["cpu_hours"] for row in groups(cluster, f"--all-users --by {by}").values())
        for by in ("user", "account", "partition", "name", "node")
    ]
    assert hours == pytest.approx([hours[0]] * 5, abs=1e-4)
    assert list(groups(cluster, "--all-users --account sound")) == ["user2"]
    assert list(groups(cluster, "--all-users --partition whole --by name")) == ["alone"]
    assert list(groups(cluster, "--by user", user="user1")) == ["user1"]
    printed = cluster.run("slurmkit usage --all-users").stdout
    assert "#SBATCH --cpus-per-task=1" in printed and "of the CPU hours" in printed


def test_a_site_that_limits_queries_and_hides_jobs(cluster):
    own = groups(cluster, "--by user", user="user2")
    cluster.run(
        """printf '%s\\n' MaxQueryTimeRange=20 PrivateData=jobs >>/etc/slurm/slurmdbd.conf
        pkill -x slurmdbd; while pgrep -x slurmdbd >/dev/null; do sleep 0.2; done
        MYSQL_UNIX_PORT=/run/mysqld/mysqld.sock slurmdbd
        until sacctmgr -n show cluster &>/dev/null; do sleep 0.5; done""",
        user="root",
    )
    assert "Too wide" in cluster.run("sacct -S now-1hour", user="user2", check=False).stderr
    assert groups(cluster, "--all-users", user="user2", since="4h") == own


GENEROUS = """sed -i '/^DefMemPer/d' /etc/slurm/slurm.conf
printf '%s\\n' JobAcctGatherType=jobacct_gather/linux JobAcctGatherFrequency=1 AccountingStoreFlags=job_script \\
    'PartitionName=Lax-1 Nodes=ALL DefaultTime=2-0' >>/etc/slurm/slurm.conf"""
TAKES_DEFAULTS = "sbatch -Q -o /dev/null -p Lax-1 --wrap 'sleep 32'"
IS_WARNED = """printf '%s\\n' '#!/bin/sh' '#SBATCH --signal=B:USR1@7200' 'sleep 32' >warned.sh
sbatch -Q -o /dev/null -t 1-0 --mem=100 warned.sh; sbatch -Q -o /dev/null -t 1-0 --mem=100 -J plain --wrap 'sleep 32'"""


def test_a_generous_default_gets_a_rule_with_replays_figures_and_a_scripts_signal_keeps_its_time():
    with harness.start(harness.WITH_ACCOUNTING, "wide", GENEROUS) as cluster:
        cluster.run(f"{harness.ACCOUNTING}\n{USERS}", user="root")
        cluster.run(f"{TAKES_DEFAULTS}\n{IS_WARNED}")
        cluster.run(TAKES_DEFAULTS, user="user2")
        cluster.run(PAUSE.splitlines()[-1], user="root", timeout=200)
        report = json.loads(cluster.run("slurmkit usage --all-users --json", user="root").stdout)
        time, memory = report["rules"]
        assert [(rule["users"], rule["changed"], rule["would_fail"]) for rule in (time, memory)] == [(2, 2, 0)] * 2
        cluster.write("site.toml", time["toml"] + memory["toml"])
        rules = json.loads(cluster.run("slurmkit policy replay --config site.toml --json", user="root").stdout)["rules"]
        assert [rule["memory_gb_hours_saved"] for rule in rules[:2]] == [0, memory["memory_gb_hours_saved"]]

        def held(user):
            printed = cluster.run("sacct -nXP -r Lax-1 -o AllocTRES,ElapsedRaw --noconvert", user=user).stdout
            cpus, mib, seconds = re.findall(r"cpu=(\d+),mem=(\d+)M.*\|(\d+)", printed)[-1]
            return int(cpus), int(mib), int(seconds)

        before = [held("user1"), held("user2")]
        cluster.run("slurmkit policy install --config site.toml", user="root")
        cluster.run("echo CliFilterPlugins=lua >>/etc/slurm/slurm.conf", user="root")
        printed = cluster.run("srun -p Lax-1 sh -c 'squeue -hj $SLURM_JOB_ID -o %l; echo $SLURM_MEM_PER_CPU'").stdout
        limit, mib_per_cpu = printed.split()
        assert limit == "5:00"
        assert time["reserved_cpu_hours_saved"] == pytest.approx(sum((48 - 5 / 60) * cpus for cpus, _, _ in before))
        saved = sum((mib - int(mib_per_cpu) * cpus) / 1024 * seconds / 3600 for cpus, mib, seconds in before)
        assert memory["memory_gb_hours_saved"] == pytest.approx(saved, abs=1e-5) and saved > 0.5

        by_name = groups(cluster, "--all-users --by name")
        assert ["too_much_time" in kinds(by_name[name]) for name in ("plain", "warned.sh")] == [True, False]
        assert not json.loads(cluster.run("slurmkit usage --by name --json").stdout)["rules"]
        printed = cluster.run("slurmkit usage --all-users", user="root").stdout
        assert 'default = { time = "0:05:00" }' in printed and "GiB hours of memory" in " ".join(printed.split())
