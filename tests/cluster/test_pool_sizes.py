"""Mixed and learned sizes, at a site where Slurm polls memory. test_pool_vm.py has real cgroups."""

import json
import re

import pytest

from tests.cluster import harness
from tests.cluster.test_pool import TIMEOUT, copy_drivers, together

pytestmark = [pytest.mark.cluster, pytest.mark.releases("26.05"), pytest.mark.slow]
SETUP = """cat >>/etc/slurm/slurm.conf <<CONF
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherFrequency=1
JobAcctGatherParams=OverMemoryKill
PartitionName=small Nodes=ALL MaxMemPerNode=600
CONF"""
ASKED = {"small": [1, 300, 0], "wide": [8, 400, 0], "large": [1, 1500, 0], "gpu": [2, 300, 1]}
LINE = """python -c 'import time; a = [b"x" * 2**20 for _ in range({})]; time.sleep(1); print(len(a))' | cat; true\n"""


@pytest.fixture(scope="module", params=harness.VERSIONS)
def cluster(request):
    with harness.start(request.param, "wide", SETUP) as cluster:
        copy_drivers(cluster)
        yield cluster


def scene(cluster, options, words):
    """Return the scene's JSON. With no options, its driver is on the login node."""
    command = f"PAUSE={0.5 if cluster.kind == 'wide' else 10} python sizes.py {words}"
    printed = (
        cluster.job(f"sbatch {options}", command, timeout=TIMEOUT)
        if options
        else cluster.run(command, timeout=TIMEOUT).stdout
    )
    found = re.search(r"^\{.*", printed, re.M)
    assert found, printed
    return json.loads(found[0])


def check_what_each_got(tasks):
    for task in tasks:
        cpus, _, gpus = ASKED[task["label"]]
        assert task["has"] == ASKED[task["label"]]
        assert task["OMP_NUM_THREADS"] == task["LOKY_MAX_CPU_COUNT"] == task["SLURM_CPUS_PER_TASK"] == str(cpus)
        assert len(re.findall(r"\d", task["CUDA_VISIBLE_DEVICES"])) == gpus


def test_on_two_nodes_each_task_gets_what_it_asked_for_and_no_node_has_too_much(cluster):
    found = scene(cluster, "-N2 --ntasks-per-node=8 --mem=2000 --gres=gpu:2", "mixed allocation")
    check_what_each_got(tasks := found["tasks"])
    assert {task["node"] for task in tasks} == {"n1", "n2"}
    for task in tasks:
        now = [it for it in tasks if it["node"] == task["node"] and it["times"][0] <= task["times"][0] < it["times"][1]]
        assert all(sum(it["has"][index] for it in now) <= most for index, most in enumerate([8, 2000, 2]))
        devices = [it["CUDA_VISIBLE_DEVICES"] for it in now if it["label"] == "gpu"]
        assert len(set(devices)) == len(devices)
    assert [text.partition(". ")[0] for text in found["refusals"]] == [
        "cpus=99 cannot be met: a node of this job has at most 8 CPUs",
        "memory=9 TiB cannot be met: a node of this job has at most 1.953 GiB",
        "gpus=3 cannot be met: a node of this job has at most 2",
    ]


def test_each_size_gets_jobs_of_its_own_and_only_a_task_that_ran_out_gets_a_larger_one(cluster):
    mixed, growing = together(lambda: scene(cluster, "", "mixed jobs"), lambda: scene(cluster, "", "growing"))
    check_what_each_got(mixed["tasks"])
    jobs = {(task["SLURM_JOB_ID"], task["label"]) for task in mixed["tasks"]}
    assert len(dict(jobs)) == len(jobs)
    assert [text.partition(" cannot be met")[0] for text in mixed["refusals"]] == ["cpus=99", "memory=9 TiB", "gpus=3"]
    assert growing["results"] == [[1, 200], [170, 400], [1, 200], [1, 200]]
    assert re.search(r"ran out of memory after it was seen to use \d+ MiB.* had 600 MiB.*small", growing["endless"])


def check_skewed(found, job_mib):
    assert found["is_right"] and found["after"] == 1 and found["retries"] > 0 == found["failed"], found
    assert 200 <= found["peak_bytes"]["hold"] >> 20 <= 260 < int(found["suggested_memory"].rstrip("M"))
    seen = re.search(r"WorkerLostError.*ran out of memory after it was seen to use (\d+) MiB.*--mem", found["endless"])
    assert seen and 200 < int(seen[1]) < job_mib * 1.2, found


@pytest.mark.parametrize(("where", "mib"), [("local", 450), ("allocation", 650)])
def test_a_map_of_skewed_memory_ends_right_with_no_size_given(cluster, where, mib):
    check_skewed(scene(cluster, f"-N1 -n4 --mem={mib}", f"skewed {where}"), mib)


def check_once(found):
    assert found["ran"] == list(range(8)) and found["outcomes"][-1] == "200"
    failed = [text for text in found["outcomes"] if text != "200"]
    assert failed and all("ran out of memory" in text and "retries=0" in text for text in failed)


def test_without_retries_no_task_runs_twice_and_the_job_lives(cluster):
    check_once(scene(cluster, "-N1 -n4 --mem=450", "once local"))


def check_lines(cluster):
    """Each line hides its program's death."""
    file = cluster.write("hungry", "".join(map(LINE.format, [200, 201, 202, 10])))
    printed = cluster.job("sbatch -n4 --mem=450", f"slurmkit run --no-progress {file}; echo status $?", timeout=TIMEOUT)
    assert sorted(re.findall(r"^(?:status )?\d+$", printed, re.M)) == ["10", "200", "201", "202", "status 0"], printed


def test_lines_that_do_not_fit_together_all_finish(cluster):
    check_lines(cluster)
