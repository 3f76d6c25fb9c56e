"""Limits, and jobs that the controller has forgotten, on a cluster with accounting."""

import random

import pytest

from tests.cluster import harness, monitoring
from tests.cluster.asking_why import SLEEP, Scenes

pytestmark = pytest.mark.cluster

SETUP = """sed -i 's/Gres=gpu:2/Gres=gpu:8/' /etc/slurm/slurm.conf
for gpu in {2..7}; do mknod -m 666 /dev/nvidia$gpu c 240 $gpu; done
echo 'Name=gpu File=/dev/nvidia[0-7]' >/etc/slurm/gres.conf"""
ENFORCED = "AccountingStorageEnforce=limits,qos AccountingStorageTRES=gres/gpu"
ACCOUNTING = harness.ACCOUNTING.replace(
    "echo AccountingStorageType", f"printf '%s\\n' {ENFORCED} AccountingStorageType"
)
HOLDERS = ("user", "parent", "job_qos", "partition_qos")
# For each holder, the limit. Then the options of a job that takes all of it, and how much that is.
MEASURES = {
    "jobs": (("MaxJobs=1", "GrpJobs=1", "MaxJobsPerUser=1", "MaxJobsPerAccount=1"), "", 1),
    "cpus": (("GrpTRES=cpu=4", "GrpTRES=cpu=4", "MaxTRESPerUser=cpu=4", "GrpTRES=cpu=4"), "-c4", 4),
    "gpus": (("GrpTRES=gres/gpu=1",) * 2 + ("MaxTRESPerAccount=gres/gpu=1", "MaxTRESPerUser=gres/gpu=1"), "-G1", 1),
    "memory": (("GrpTRES=mem=1G",) * 3 + ("MaxTRESPerUser=mem=1G",), "--mem=1G", 1024),
    "wall": (("MaxWall=10",) * 4, "", 10),
}
OTHERS = {
    "per_job": ({"job_qos": "MaxTRESPerJob=cpu=4"}, "-c6"),
    "per_node": ({"user": "MaxTRESPerNode=gres/gpu=1"}, "-N2 --gres=gpu:2"),
    "minimum": ({"partition_qos": "MinTRESPerJob=gres/gpu=1"}, ""),
    "whole_cores": ({"job_qos": "MaxTRESPerJob=cpu=3"}, "-c3"),
    "too_large_alone": ({"parent": "GrpTRES=cpu=4"}, "-c8"),
    "over_two_nodes": ({"parent": "GrpTRES=mem=1G"}, "-N2 --mem=1G"),
    "run_minutes": ({"parent": "GrpTRESRunMins=cpu=50"}, "-c1"),
    "budget": ({"parent": "GrpTRESMins=cpu=0"}, ""),
}


def drawn_limits(seed):
    """The same limit on several holders, each with its own number, so that the jobs that run show which binds."""
    rng = random.Random(seed)
    holders = rng.sample(HOLDERS, rng.randint(2, 4))
    flags = " Flags=OverPartQOS" if rng.random() < 0.5 else ""
    return dict(zip(holders, rng.sample([2, 4, 6, 8], len(holders)))), flags


def owner_of(scene, holder):
    return "user1" if holder == "user" else f"{scene}_{holder}"


def accounts_and_partition(scene, limits):
    """Each scene has accounts, QOS and a partition of its own, so that all can wait at once."""
    given = {holder: limits.get(holder, "") for holder in HOLDERS}
    return [
        f"add qos {scene}_job_qos {given['job_qos']}",
        f"add qos {scene}_partition_qos {given['partition_qos']}",
        f"add account {scene}_parent {given['parent']}",
        f"add account {scene},{scene}_sibling parent={scene}_parent qos={scene}_job_qos",
        f"add user user1 account={scene} {given['user']}",
        f"add user user2 account={scene}_sibling",
    ]


@pytest.fixture(scope="module")
def scenes():
    limits = {
        f"{measure}_{holder}": {holder: limit}
        for measure, (of_holders, _, _) in MEASURES.items()
        for holder, limit in zip(HOLDERS, of_holders)
    }
    limits |= {name: own for name, (own, _) in OTHERS.items()}
    for seed in range(10):
        cpus, flags = drawn_limits(seed)
        limits[f"drawn{seed}"] = {holder: f"GrpTRES=cpu={count}" for holder, count in cpus.items()}
        limits[f"drawn{seed}"]["job_qos"] = limits[f"drawn{seed}"].get("job_qos", "") + flags
    with harness.start(harness.WITH_ACCOUNTING, "wide", SETUP) as cluster:
        cluster.run(ACCOUNTING, user="root", timeout=600)
        scenes = Scenes(cluster)
        commands = [command for scene, own in limits.items() for command in accounts_and_partition(scene, own)]
        cluster.write("accounts", "\n".join([*commands, "add account plain", "add user user1 account=plain", "exit\n"]))
        partitions = (f"scontrol create partition={scene} nodes=ALL qos={scene}_partition_qos" for scene in limits)
        scenes.as_root("sacctmgr -i <accounts\n" + "\n".join(partitions))
        stage(scenes)
        yield scenes


def stage(scenes):
    def submit(name, scene, options, user="user1"):
        account = scene if user == "user1" else f"{scene}_sibling"
        scenes.submit(name, f"-o /dev/null -A {account} -q {scene}_job_qos -p {scene} -t 20 {options}", SLEEP, user)

    scenes.submit(
        "array", "-A plain -a 1-4 -o %x-%a.txt", "echo task $SLURM_ARRAY_TASK_ID; exit $((SLURM_ARRAY_TASK_ID % 2))"
    )
    scenes.submit("no_folder", "-A plain -o /no/folder/out")
    scenes.submit("cancelled", "-A plain", SLEEP)
    scenes.submit("orphan", "-A plain -d afterok:{array}")
    scenes.submit("never_ran", "-A plain -a 1-9%2 --hold")
    filling = [
        (f"{measure}_{holder}", MEASURES[measure][1]) for measure in MEASURES if measure != "wall" for holder in HOLDERS
    ]
    for scene, options in (*filling, ("run_minutes", "-c2")):
        submit(f"{scene}_first", scene, options, user="user2" if scene.endswith("parent") else "user1")
    scenes.wait_until("run_minutes_first", "RUNNING")
    waiting = filling + [(f"wall_{holder}", "") for holder in HOLDERS]
    waiting += [(scene, options) for scene, (_, options) in OTHERS.items()]
    for scene, options in waiting + [(f"drawn{seed}", "-c2 -a 1-5") for seed in range(10)]:
        submit(scene, scene, options)
    scenes.cluster.run(f"scancel {scenes.ids['cancelled']} {scenes.ids['never_ran']}")
    unsettled = "squeue -h -t pd -o %r | grep -vE 'Assoc|QOS|Max|Dependency' || true"
    monitoring.until(lambda: not scenes.as_root(unsettled), 60)


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("measure", MEASURES)
def test_the_limit_is_named_with_its_owner_its_numbers_and_its_jobs(scenes, measure, holder):
    scene, (limits, _, allowed) = f"{measure}_{holder}", MEASURES[measure]
    scenes.check(scene, "limit", measure == "wall", owner_of(scene, holder))
    limit = scenes.verdict(scene)["limit"]
    assert (limit["name"], limit["owner"]) == (limits[HOLDERS.index(holder)].split("=")[0], owner_of(scene, holder))
    use = (None, []) if measure == "wall" else (allowed, [scenes.ids[f"{scene}_first"]])
    assert (limit["allowed"], limit["used"], limit["jobs"]) == (allowed, *use)


@pytest.mark.parametrize("seed", range(10))
def test_of_several_limits_it_names_the_one_that_slurm_enforces(scenes, seed):
    scene = f"drawn{seed}"
    running = scenes.as_root(f"squeue -h -r -t r -n {scene} -o %i").split()
    (holder,) = [holder for holder, cpus in drawn_limits(seed)[0].items() if cpus == 2 * len(running)]
    limit = scenes.verdict(scene)["limit"]
    assert (limit["owner"], limit["used"], set(limit["jobs"])) == (
        owner_of(scene, holder),
        2 * len(running),
        set(running),
    )


@pytest.mark.parametrize(
    ("scene", "never_starts", "phrase"),
    [
        ("per_job", True, r"allows a job 4 CPUs \(MaxTRESPerJob\), and it asks for 6"),
        ("per_node", True, "1 GPU on a node.*asks for 2 GPUs"),
        ("minimum", True, "at least 1 GPU"),
        ("whole_cores", True, "Slurm counts whole cores"),
        ("too_large_alone", True, "4 CPUs at once.*asks for 8"),
        ("over_two_nodes", True, "1 GiB of memory in all, which is 512 MiB of memory on each of its 2 nodes"),
        ("run_minutes", False, "50 CPU-minutes at once(?s:.*)TimeLimit=0:0[5-9]:00"),
        ("budget", None, "0 CPU-minutes in all"),
    ],
)
def test_other_limits(scenes, scene, never_starts, phrase):
    scenes.check(scene, "limit", never_starts, phrase)


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_limit_behind_a_dependency_or_a_begin_time_is_foreseen(scenes, holder):
    place = f"-o /dev/null -A wall_{holder} -q wall_{holder}_job_qos -p wall_{holder}"
    scenes.submit(f"later_{holder}", f"{place} -t 20 --begin=now+1hour")
    later = scenes.verdict(f"later_{holder}")  # Slurm's reason is now the time, and now the limit
    assert later["never_starts"] and "10 min (MaxWall), and it asks for 20 min" in later["summary"]
    for name, time, never_starts in (("long", "-t 20", True), ("short", "-t 5", False), ("open", "", False)):
        scenes.submit(f"{name}_{holder}", f"{place} {time} -d afterany:{{jobs_user_first}}")
        scenes.wait_until(f"{name}_{holder}", "Dependency")
        scenes.check(f"{name}_{holder}", "dependency", never_starts)
        scenes.cluster.run(f"scontrol update jobid={scenes.ids[f'{name}_{holder}']} dependency=")
        scenes.wait_until(f"{name}_{holder}", "MaxWall" if never_starts else "COMPLETED")


def test_a_partition_is_offered_with_a_warning_about_its_qos(scenes):
    scenes.as_root("scontrol create partition=brief nodes=ALL maxtime=5; scontrol update partition=batch state=down")
    scenes.submit("not_brief", "-A plain -p brief -t 20")
    scenes.wait_until("not_brief", "PartitionTimeLimit")
    steps = " ".join(scenes.verdict("not_brief")["next_steps"])
    scenes.as_root("scancel {not_brief}; scontrol update partition=batch state=up")
    assert "if the limits of its QOS allow the job" in steps and "The same goes" not in steps


def test_the_advice_starts_the_job(scenes):
    for scene in ("wall_parent", "run_minutes"):
        scenes.follow_advice(scene, "TimeLimit")
        scenes.wait_until(scene, "RUNNING")
    scenes.as_root("scontrol create partition=short nodes=ALL maxtime=5")
    scenes.submit("too_long", "-A plain -p short -t 20")
    scenes.wait_until("too_long", "PartitionTimeLimit")
    scenes.follow_advice("too_long", "Partition=batch")
    scenes.wait_until("too_long", "COMPLETED")


def test_the_components_of_a_heterogeneous_job_count_together(scenes):
    component = "-t 20 -A per_job -q per_job_job_qos -n4"
    scenes.as_root("sacctmgr -i modify qos per_job_job_qos set MaxTRESPerUser=cpu=6")
    scenes.submit("two_parts", f"{component} --wrap true : {component}")
    scenes.wait_until("two_parts", "QOSMax")
    scenes.check("two_parts", "limit", True, "6 CPUs at once.*asks for 8")
    scenes.as_root("scancel {two_parts}")  # while it waits, Slurm gives other jobs a reason about nodes


def test_accounting_answers_for_jobs_that_the_controller_has_forgotten(scenes):
    scenes.check("cancelled", "cancelled", None, "by user1, its own user")
    settings = "MinJobAge=2 ReconfigFlags=KeepPartInfo PrivateData=usage"
    scenes.as_root(f"printf '%s\\n' {settings} >>/etc/slurm/slurm.conf; scontrol reconfigure")
    monitoring.until(lambda: not scenes.as_root("squeue -h -t f,cd,ca || echo busy"), 120)
    verdicts = {name: scenes.ask(name)["verdict"] for name in ("array", "no_folder", "cancelled", "orphan")}
    assert [verdict["kind"] for verdict in verdicts.values()] == ["exit_code", "output_path", "cancelled", "dependency"]
    assert (verdicts["array"]["rerun"], verdicts["array"]["output"]["last_lines"]) == ("--array=1,3", ["task 1"])
    assert f"Job {scenes.ids['array']}_1 exited with status 1" in verdicts["orphan"]["summary"].replace("_3", "_1")
    assert "/no/folder" in verdicts["no_folder"]["summary"]

    assert scenes.ask(f"{scenes.ids['never_ran']}_4")["verdict"]["kind"] == "cancelled"
    assert scenes.ask("never_ran")["verdict"]["rerun"] == "--array=1-9%2"

    hidden = scenes.ask("cpus_parent")["verdict"]
    assert "PrivateData hides" in hidden["summary"] and (hidden["kind"], hidden["limit"]["allowed"]) == ("limit", None)
    assert scenes.ask("cpus_user")["verdict"]["limit"]["allowed"] == 4
