"""Jobs that fit by the counts of CPUs and memory, and wait for one of Slurm's other rules."""

import re

import pytest

from tests.cluster import harness, monitoring
from tests.cluster.asking_why import SLEEP, Scenes

pytestmark = [pytest.mark.cluster, pytest.mark.releases("24.11")]

# n1 is one user's, n2 has little memory free, n3 is idle, and n4 is partly in use.
SETUP = f"""{harness.VM_HARDWARE}
cat >>/etc/slurm/slurm.conf <<CONF
PartitionName=same Nodes=n[1-4]
PartitionName=whole Nodes=n4 OverSubscribe=EXCLUSIVE
CONF"""
WAITING = {
    "on_owned_node": "-w n1 -t 5",
    "one_thread": "-x n1,n3,n4 -t 5 --mem-per-cpu=700",
    "longer_than_a_day": "-w n3 -t 2-0",
    "in_whole": "-p whole -t 5",
    "shunning": "-w n4 -t 5 --exclusive=user",
    "too_many_cpus": "-w n4 -t 5 -c16",
}


@pytest.fixture(scope="module", params=harness.VERSIONS)
def cluster(request):
    with harness.start(request.param, "wide", SETUP) as cluster:
        for options in ("-w n1 --exclusive=user", "-w n2 --mem=2000", "-w n4"):
            monitoring.submit(cluster, f"-t 20 {options}", SLEEP, user="user2")
        monitoring.until(lambda: cluster.run("squeue -h -o %t").stdout.split() == ["R"] * 3)
        yield cluster


@pytest.fixture
def stage(cluster):
    """One job waits at a time, or the others' reason would be Priority."""

    def stage(name):
        scenes = Scenes(cluster)
        scenes.submit(name, WAITING[name])
        scenes.wait_until(name, "PENDING (?!None)")
        return scenes

    yield stage
    cluster.run("scancel -u user1")


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("on_owned_node", "Other users keep n1 to themselves"),
        ("shunning", "needs nodes on which no other user has a job"),
        ("too_many_cpus", "16 CPUs on n4"),
    ],
)
def test_no_other_partition_is_offered_for_the_same_node(stage, name, phrase):
    scenes = stage(name)
    scenes.check(name, "resources", False, phrase)
    assert "--partition" not in " ".join(scenes.verdict(name)["next_steps"])


def test_a_partition_of_whole_nodes_is_not_mistaken_for_the_users_option(stage):
    scenes = stage("in_whole")
    scenes.check("in_whole", "resources", False, "Partition whole gives only whole nodes")
    assert "--exclusive" not in str(scenes.verdict("in_whole"))


def test_memory_by_the_cpu_counts_for_a_whole_core(stage):
    scenes = stage("one_thread")
    scenes.check("one_thread", "resources", False, "counts for each of their threads", "1400 MiB")
    option = re.search(r"--mem-per-cpu=\d+M", scenes.verdict("one_thread")["next_steps"][0])[0]
    scenes.cluster.run("scancel -u user1")
    scenes.submit("as_advised", f"-w n2 -t 5 {option}")
    scenes.wait_until("as_advised", "COMPLETED")


def test_a_job_that_is_longer_than_the_gaps_of_a_repeating_reservation_never_starts(cluster, stage):
    daily = "reservationname=backup starttime=now+3 endtime=now+6 nodes=n3 users=root flags=daily"
    cluster.run(f"scontrol create reservation {daily}", user="root")
    first = cluster.run("scontrol show reservation").stdout.split()[1]
    scenes = stage("longer_than_a_day")
    monitoring.until(lambda: first not in cluster.run("scontrol show reservation").stdout, 90)
    scenes.check("longer_than_a_day", "reservation", True, "repeats, with gaps of at most 23 h 59 min")
    scenes.follow_advice("longer_than_a_day", "TimeLimit")
    scenes.wait_until("longer_than_a_day", "COMPLETED")
