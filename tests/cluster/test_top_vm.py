"""The monitor on a real kernel with 16 CPUs, where n and n+8 share a core, and with several users' jobs."""

import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.cluster import harness, monitoring
from tests.cluster.monitoring import kinds, numbers, report, rows, steps_of

pytestmark = pytest.mark.cluster
NODES = ("n1", "n2", "n3")
SITES = [
    pytest.param((version, True), marks=pytest.mark.vm(quick=version == "26.05"), id=version)
    for version in reversed(harness.VERSIONS)
]
SITES.append(pytest.param(("24.11", False), marks=pytest.mark.vm(quick=False), id="24.11-unconfined"))

# Each command takes the emulator seconds, so the scene is set by one script.
JOBS = {
    "healthy": ("user1", "-w n1 -c4", "srun -c4 spin"),
    "idle": ("user2", "-w n1 -c2", "exec sleep 9000"),
    "stray": ("user2", "-w n1 -c2", "spin & echo $! >/tmp/stray; wait"),
    "crowded": ("user2", "-w n2 -c2", "for i in 1 2 3 4; do spin & done; wait"),
    "lonely": ("user1", "-w n[2-3] -N2", "spin"),
}
SET_THE_SCENE = r"""
setpriv --reuid=user1 --regid=user1 --init-groups salloc -Q --no-shell -J empty -w n1 -c2
until [[ $(pgrep -c -r T -x spin) == 7 ]]; do sleep 2; done
scontrol -d show job >jobs
pgrep -x slurmstepd | sed 's/.*/^& /' >daemons # with cgroup v2, listpids has them too
for node in n1 n2 n3; do scontrol listpids '*' $node | grep -vf daemons >pids.$node; done
for pid in $(ls /tmp/spinners) $(pgrep -x -u user2 sleep); do
  while IFS=: read -r _ controller path; do
    case $controller in
      '') file=/sys/fs/cgroup${path%%/step_*}/cpuset.cpus.effective ;;
      cpuset) file=/sys/fs/cgroup/cpuset${path%%/step_*}/cpuset.cpus ;;
      *) continue ;;
    esac
    [[ -e $file ]] && read -r cpus <$file && echo $pid $cpus
  done </proc/$pid/cgroup
done >cpusets
read -r stray </tmp/stray
"""
# Where a cpuset holds a job, only root can let a process out.
WAY_OUT = {"cgroup1": "/sys/fs/cgroup/cpuset/cgroup.procs", "cgroup2": "/sys/fs/cgroup/init.scope/cgroup.procs"}
VIEWERS = {
    "root": ("gated top", "root"),
    "user1": ("gated top", "user1"),
    "twin": ("SLURMKIT_NATIVE=0 gated top", "user2"),
    "hidepid": ("hidepid 2 user1 gated top", "root"),
}
LET_THEM_LOOK = f"""
until loaded=(/tmp/loaded.*) && ((${{#loaded[@]}} == {len(VIEWERS)})); do sleep 2; done
spinners=$(ls /tmp/spinners)
kill -CONT $spinners
: >/tmp/go
until looked=(/tmp/looked.*) && ((${{#looked[@]}} == {len(VIEWERS)})); do read -rt 1 <>/tmp/nothing; done
kill -STOP $spinners
"""


def set_the_scene(cluster, confined):
    """The jobs, and what Slurm and the kernel themselves say of them."""
    lines = [
        f"setpriv --reuid={user} --regid={user} --init-groups sbatch -Q -o /dev/null -J {name} {options} "
        + cluster.write(f"{name}.sh", f"#!/bin/bash\n{body}\n")
        for name, (user, options, body) in JOBS.items()
    ]
    lines += [SET_THE_SCENE, f"echo $stray >{WAY_OUT[cluster.kind]}" * confined, "taskset -pc 15 $stray"]
    cluster.run("\n".join([*lines, "mkfifo /tmp/nothing"]), user="root", timeout=900)
    scene = SimpleNamespace(cluster=cluster, confined=confined, ids=SimpleNamespace(), slurm_ids={}, pids={})
    for job_id, name, shown in re.findall(
        r"JobId=(\d+) JobName=(\w+)(.*?)\n\n", (cluster.folder / "jobs").read_text(), re.S
    ):
        setattr(scene.ids, name, int(job_id))
        scene.slurm_ids |= {(int(job_id), node): ids for node, ids in monitoring.cpu_ids_in(shown).items()}
    for node in NODES:
        scene.pids |= monitoring.pids_in((cluster.folder / f"pids.{node}").read_text(), node)
    cpusets = {int(pid): cpus for pid, cpus in map(str.split, (cluster.folder / "cpusets").read_text().splitlines())}
    scene.cpusets = {key: cpusets[pid] for key, pids in scene.pids.items() for pid in pids if pid in cpusets}
    return scene


@pytest.fixture(scope="module", params=SITES)
def scene(request):
    """Busy jobs slow the emulator to a crawl, so they run only while all the viewers look at once."""
    version, confined = request.param
    with monitoring.start(version, harness.VM_KIND[version], "" if confined else harness.UNCONFINED) as cluster:
        scene = set_the_scene(cluster, confined)
        with ThreadPoolExecutor(len(VIEWERS)) as pool:
            looks = {name: pool.submit(report, cluster, *viewer) for name, viewer in VIEWERS.items()}
            cluster.run(LET_THEM_LOOK, user="root", timeout=900)
            scene.tops = {name: look.result() for name, look in looks.items()}
        yield scene


each_viewer = pytest.mark.parametrize("viewer", ["root", "user1", "twin"])


@each_viewer
def test_cpus_are_the_kernels_and_slurms_ids_are_scontrols(scene, viewer):
    found = rows(scene.tops[viewer])
    expected = scene.slurm_ids
    assert {key: row["slurm_cpu_ids"] for key, row in found.items()} == expected
    for key, row in found.items():
        assert row["cpus"] == sorted(i // 2 + 8 * (i % 2) for i in expected[key])
        if key in scene.pids and scene.confined:
            assert (row["cpus"], row["cpus_from"]) == (numbers(scene.cpusets[key]), "cpuset")
        else:
            assert row["cpus_from"] == "slurm_cpu_ids"
    healthy = found[scene.ids.healthy, "n1"]
    assert (healthy["slurm_cpu_ids"], healthy["cpus"]) == ([0, 1, 2, 3], [0, 1, 8, 9])
    assert [step["cpus"] for step in healthy["steps"]] == [[0, 1, 8, 9] * scene.confined] * 2
    assert bool(healthy["sluid"]) == (scene.cluster.version == "26.05")
    assert scene.tops[viewer]["complete"]


@each_viewer
def test_every_pid_is_under_its_job_and_step(scene, viewer):
    found = rows(scene.tops[viewer])
    assert {key: steps_of(row) for key, row in found.items() if row["pids"]} == scene.pids
    assert all(row["pids"] == sorted(steps_of(row)) for row in found.values())
    assert (found[scene.ids.healthy, "n1"]["user"], found[scene.ids.idle, "n1"]["user"]) == ("user1", "user2")


@each_viewer
def test_each_finding_fires_on_the_job_that_deserves_it_alone(scene, viewer):
    ids, found = scene.ids, rows(scene.tops[viewer])
    assert {key: kinds(row) for key, row in found.items()} == {
        (ids.healthy, "n1"): set(),
        (ids.idle, "n1"): {"idle"},
        (ids.empty, "n1"): {"idle"},
        (ids.stray, "n1"): {"stray"},
        (ids.crowded, "n2"): {"oversubscribed"},
        (ids.lonely, "n2"): {"single_node"},
        (ids.lonely, "n3"): {"single_node", "idle"},
    }
    assert found[ids.healthy, "n1"]["busy_cpus"] > found[ids.idle, "n1"]["busy_cpus"]
    assert not scene.confined or found[ids.healthy, "n1"]["anonymous_bytes"] > 0
    assert scene.tops[viewer]["status"] == 1


def test_hidepid_hides_details_but_not_cgroups(scene):
    top = scene.tops["hidepid"]
    found, seen = rows(top), rows(scene.tops["root"])
    assert not top["complete"] and "hidepid" in top["stderr"]
    # Where no cpuset holds it, the crowded job's own cgroup shows that it uses more CPUs than it has.
    flagged = {row["job_id"]: kinds(row) for row in found.values() if row["user"] == "user2" and kinds(row)}
    assert flagged == ({} if scene.confined else {scene.ids.crowded: {"oversubscribed"}})
    crowded, healthy = found[scene.ids.crowded, "n2"], found[scene.ids.healthy, "n1"]
    assert crowded["pids"] == seen[scene.ids.crowded, "n2"]["pids"] and crowded["processes"] == []
    assert crowded["unknown"] == ["processes"] and crowded["rss_bytes"] is crowded["runnable_threads"] is None
    assert crowded["busy_cpus"] > 0
    assert healthy["pids"] == seen[scene.ids.healthy, "n1"]["pids"] and not healthy["unknown"] and not kinds(healthy)


def test_top_job_from_another_machine(scene):
    top = report(scene.cluster, f"afar user1 slurmkit top {scene.ids.lonely} --timeout 280", "root")
    found, seen = rows(top), rows(scene.tops["root"])
    assert top["complete"] and list(found) == [(scene.ids.lonely, "n2"), (scene.ids.lonely, "n3")]
    for key, row in found.items():
        assert (row["cpus"], row["pids"]) == (seen[key]["cpus"], seen[key]["pids"])
        assert kinds(row) == {"idle", "single_node"}  # its one process is stopped now, and the probe does not count


def test_pid(scene):
    key = scene.ids.healthy, "n1"
    (task,) = (pid for pid, step in scene.pids[key].items() if step == "0")
    found = report(scene.cluster, f"hidepid 2 user2 slurmkit pid {task}", "root")
    assert (found["job_id"], found["step"], found["user"], found["cpus"]) == (key[0], "0", "user1", [0, 1, 8, 9])


def test_steps_explains_two_servers_in_a_job_of_one_gpu(scene):
    job_id = monitoring.hang_two_servers(scene.cluster)
    monitoring.assert_explains_two_servers(scene.cluster, report(scene.cluster, f"slurmkit steps {job_id}"))
    scene.cluster.run(f"scancel {job_id}")


def test_private_data(scene):
    cluster = scene.cluster
    cluster.run("echo PrivateData=jobs >>/etc/slurm/slurm.conf; scontrol reconfigure", user="root")
    monitoring.until(lambda: re.fullmatch("(user1\n)+", cluster.run("squeue -ho %u", check=False).stdout))
    top = report(cluster, "slurmkit top")
    other = rows(top)[scene.ids.idle, "n1"]
    assert not top["complete"] and "PrivateData" in top["stderr"]
    assert (other["user"], other["name"], other["slurm_cpu_ids"]) == ("user2", None, [])
    assert "slurm_cpu_ids" in other["unknown"] and steps_of(other) == scene.pids[scene.ids.idle, "n1"]
    assert not scene.confined or other["cpus"] == rows(scene.tops["root"])[scene.ids.idle, "n1"]["cpus"]
