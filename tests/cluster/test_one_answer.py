"""Questions that several commands answer, at kinds of site where a guess of their own would show."""

import json
import re

import pytest

from tests.cluster import harness, monitoring, sized_jobs
from tests.cluster.asking_why import SLEEP, Scenes

pytestmark = [pytest.mark.cluster, pytest.mark.slow]

# n1 has one thread to a core, and n2 has four. A burst buffer's set-up always fails. Only root may read one Include.
SETUP = f"""{sized_jobs.KNOWN_SIZE}
sed -i '/^NodeName=/d; /^GresTypes/d; /^PartitionName/d' /etc/slurm/slurm.conf; rm /etc/slurm/gres.conf
for node in 1:1 2:4 3:2 4:2; do
  echo "NodeName=n${{node%:*}} NodeAddr=127.0.0.1 Port=1700${{node%:*}} Sockets=1 CoresPerSocket=8 \\
    ThreadsPerCore=${{node#*:}} RealMemory=8000"
done >>/etc/slurm/slurm.conf
cat >>/etc/slurm/slurm.conf <<CONF
PartitionName=batch Nodes=n[3-4] Default=YES
PartitionName=one Nodes=n1
PartitionName=four Nodes=n2
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherFrequency=1
JobAcctGatherParams=OverMemoryKill
BurstBufferType=burst_buffer/lua
CONF
touch /etc/slurm/burst_buffer.conf
for name in pools job_process job_teardown setup data_in test_data_in real_size paths pre_run post_run data_out \\
  test_data_out get_status; do
  echo "function slurm_bb_$name() return $([[ $name == setup ]] && echo 'slurm.ERROR, "no room"' || echo 0) end"
done >/etc/slurm/burst_buffer.lua
"""
ACCOUNTING = harness.ACCOUNTING.replace(
    "echo AccountingStorageType", "printf '%s\\n' AccountingStorageEnforce=limits,qos AccountingStorageType"
)


@pytest.fixture(scope="module")
def scenes():
    with harness.start(harness.WITH_ACCOUNTING, "wide", SETUP) as cluster:
        cluster.run(ACCOUNTING, user="root", timeout=300)
        scenes = Scenes(cluster)
        scenes.as_root("""sacctmgr -i add qos small MaxTRESPerJob=cpu=7
            sacctmgr -i add account lab; sacctmgr -i add user user1,user2 account=lab qos=normal,small""")
        scenes.submit("timeout", "-o /dev/null -w n3 -t 70", SLEEP)
        scenes.submit("memory", "-o %j.out -w n3 -c2 --mem-per-cpu=750", "known_size 1600 0 60")
        scenes.wait_until("timeout", "RUNNING")
        yield scenes


def wait_for_accounting(scenes, name):
    line = f"sacct -nP -j {scenes.ids[name]} -o state"
    monitoring.until(lambda: (states := scenes.as_root(line)) and not re.search("RUNNING|PENDING", states), 120)


def usage_advice(scenes, name):
    return json.loads(scenes.cluster.run(f"slurmkit usage --json {scenes.ids[name]}").stdout)["suggest"]


@pytest.mark.parametrize(("partition", "asked", "advised"), [("one", 8, 7), ("batch", 7, 6), ("four", 5, 4)])
def test_advice_on_a_limit_is_the_most_that_fits_on_those_nodes_cores(scenes, partition, asked, advised):
    scenes.submit(partition, f"-o /dev/null -p {partition} -q small -c{asked}")
    scenes.wait_until(partition, "QOSMaxCpuPerJobLimit")
    scenes.check(partition, "limit", True, rf"at most {advised} CPUs \(")
    scenes.submit("advised", f"-o /dev/null -p {partition} -q small -c{advised}")
    scenes.wait_until("advised", "COMPLETED")
    scenes.as_root(f"scancel {scenes.ids[partition]}")


def test_no_other_partition_escapes_the_limit_of_the_jobs_own_qos(scenes):
    scenes.submit("either", "-o /dev/null -p one,batch -q small -c8")
    scenes.wait_until("either", "QOSMaxCpuPerJobLimit")
    scenes.check("either", "limit", True, "Waiting will not help")
    scenes.as_root("scancel {either}")


def test_why_and_usage_advise_the_same_memory_and_write_it_one_way(scenes):
    wait_for_accounting(scenes, "memory")
    verdict = scenes.verdict("memory")
    assert verdict["kind"] == "out_of_memory" and "the 1500 MiB that it was granted" in verdict["summary"]
    assert usage_advice(scenes, "memory") == {"mem": "3G"}
    assert "--mem=3G or --mem-per-cpu=1500M." in verdict["next_steps"][0]
    scenes.submit("in_its_way", "-o /dev/null -w n4 --mem=6464", SLEEP)
    scenes.wait_until("in_its_way", "RUNNING")
    scenes.submit("waiting", "-o /dev/null -w n4 --mem=2560")
    scenes.wait_until("waiting", "Resources")
    scenes.check("waiting", "resources", False, r"asks for 2\.5 GiB of memory.* is 1\.5 GiB of memory")
    scenes.as_root("scancel {waiting} {in_its_way}")


def test_a_failed_burst_buffer_lasts_for_why_and_for_the_pool(scenes):
    scenes.submit("buffer", "-o /dev/null --bb='#BB_LUA x'")
    scenes.wait_until("buffer", "PENDING (BurstBufferOperation|burst_buffer/lua)")
    scenes.check("buffer", "resources", True, "burst buffer failed")
    name = scenes.ids["buffer"]
    code = f"from slurmkit.pool.placements.worker_jobs import *; print(is_stuck(read_queue(['{name}'])['{name}']))"
    assert scenes.cluster.run(f'python -c "{code}"').stdout == "True\n"
    scenes.as_root("scancel {buffer}")


def test_why_and_usage_advise_the_same_time(scenes):
    """The job is ended after a minute, and accounting's record is then given its first limit and that much work."""
    scenes.as_root("scontrol update jobid={timeout} timelimit=1")
    scenes.wait_until("timeout", "TIMEOUT", 150)
    wait_for_accounting(scenes, "timeout")
    longer = "update lab_job_table set timelimit = 70, time_start = time_end - 4210 where id_job = {timeout}"
    longer += "; update lab_step_table set user_sec = 4000"  # or it would be idle, and get no more time
    scenes.as_root(
        f"mariadb slurm_acct_db -e '{longer}'; echo MinJobAge=2 >>/etc/slurm/slurm.conf; scontrol reconfigure"
    )
    monitoring.until(lambda: scenes.as_root("squeue -h -t to -o %i || echo busy") == "", 120)
    assert usage_advice(scenes, "timeout") == {"time": "3:00:00"}
    scenes.check("timeout", "time_limit", None, "limit of 1 h 10 min", "--time=3:00:00")


def test_an_include_that_cannot_be_read_hides_no_setting(scenes):
    scenes.as_root("""cd /etc/slurm; sed -i '/^JobAcctGatherFrequency/d' slurm.conf
        echo JobAcctGatherFrequency=1 >secret.conf; echo 'Include /etc/slurm/secret.conf' >>slurm.conf""")
    # Slurm's own commands must still read it, so it is hidden from slurmkit alone.
    code = """import os, sys
real = os.access
os.access = lambda path, mode: "secret" not in str(path) and real(path, mode)
from slurmkit.cli import main
main()"""
    slurmkit = f"python {scenes.cluster.write('hidden.py', code)}"
    scenes.submit("cores", "-o /dev/null -p four -q small -c5")
    scenes.wait_until("cores", "QOSMaxCpuPerJobLimit")
    assert "whole cores" in scenes.cluster.run(f"{slurmkit} why {scenes.ids['cores']}").stdout
    assert "samples 1 s apart" in scenes.cluster.run(f"{slurmkit} usage -v {scenes.ids['memory']}").stdout
