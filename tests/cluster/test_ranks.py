"""Ranks of real steps, which meet over sockets."""

import os
import re
from collections import Counter

import pytest

from tests.cluster import harness
from tests.cluster.rank_shapes import MEET, NO_RESERVED_PORTS, PROGRAM, SITE, devices_of, generate, meetings

pytestmark = [pytest.mark.cluster, pytest.mark.releases("26.05")]
SEEDS = range(int(os.environ.get("LAB_SEEDS", "1")))
ALIASES = "sed -i 's/NodeHostname=n/NodeHostname=host/' /etc/slurm/slurm.conf; sed -i 's/ n[1-4]$/ gone/' /etc/hosts"


@pytest.fixture(scope="module", params=harness.VERSIONS)
def cluster(request):
    with harness.start(request.param, "wide", SITE + NO_RESERVED_PORTS, {"meet": MEET}) as cluster:
        yield cluster


def check_numbers(shape, tasks):
    ranks = [task["ranks"] for task in tasks]
    hosts = Counter(task["host"] for task in tasks)
    assert sorted(one["rank"] for one in ranks) == list(range(shape.tasks))
    assert {(one["world_size"], one["nodes"], one["master_addr"]) for one in ranks} == {
        (shape.tasks, len(hosts), tasks[0]["host"])
    }
    assert sorted({(task["ranks"]["node_rank"], task["host"]) for task in tasks})[0] == (0, tasks[0]["host"])
    assert len({(task["ranks"]["node_rank"], task["host"]) for task in tasks}) == len(hosts)
    assert {one["node_rank"] for one in ranks} == set(range(len(hosts)))
    for host, count in hosts.items():
        local = [task["ranks"] for task in tasks if task["host"] == host]
        assert sorted((one["local_rank"], one["local_world_size"]) for one in local) == [
            (number, count) for number in range(count)
        ]
    for task in tasks:
        environ, mine = task["environ"], task["ranks"]
        names = ("RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_PORT")
        assert [int(environ[n]) for n in names] == [
            mine[field] for field in ("rank", "local_world_size", "node_rank", "master_port")
        ]
        assert int(environ["LOCAL_RANK"]) == mine["gpu" if shape.has_gpus else "local_rank"]
        assert not shape.keeps_numbers or environ["RANK"] == environ["SLURM_PROCID"]


def check_gpus(shape, tasks, version):
    if not shape.has_gpus:
        assert {task["ranks"]["gpu"] for task in tasks} == {None}
        return
    for host in {task["host"] for task in tasks}:
        local = [task for task in tasks if task["host"] == host]
        used = [devices_of(task)[task["ranks"]["gpu"]] for task in local]
        for task, device in zip(local, used):
            assert device in (task["environ"].get("SLURM_STEP_GPUS") or task["environ"]["SLURM_JOB_GPUS"]).split(",")
        if "mask_gpu" not in shape.body or version > "22.05":  # older ones do not export the masks
            assert len(set(used)) == min(len(local), len({one for task in local for one in devices_of(task)}))


@pytest.mark.parametrize("seed", SEEDS)
def test_the_ranks_of_generated_shapes_meet(cluster, seed):
    for shape in generate(f"{cluster.version} {seed}"):
        found, printed = meetings(cluster, f"sbatch {shape.job}", shape.body)
        assert len(found) == 1 and "slurmkit" not in printed, (shape, printed)
        try:
            check_numbers(shape, found[0])
            check_gpus(shape, found[0], cluster.version)
        except AssertionError as error:
            raise AssertionError(f"{shape}: {[(task['host'], task['ranks']) for task in found[0]]}") from error


def ports(found):
    return {tasks[0]["ranks"]["master_port"] for tasks in found}


def test_steps_and_jobs_on_one_node_and_a_requeued_job_have_their_own_ports(cluster):
    steps = "".join(f"srun --overlap --mem=50 -N{nodes} -n2 {PROGRAM} & " for nodes in (1, 1, 2, 2))
    other_job = f"env -u SLURM_MEM_PER_NODE sbatch -Q -o $OUT --open-mode=append -w n1,n2 -n2 --wrap 'srun {PROGRAM}'"
    body = f"export HOLD=3; {other_job}; {steps} wait"
    found, printed = meetings(cluster, "sbatch -w n1,n2 -n4 --mem=400", body)
    assert len(ports(found)) == 5, printed
    # Slurm holds a requeued job back for two minutes.
    again = "scontrol requeue $SLURM_JOB_ID; sleep 60"
    body = f"srun {PROGRAM}; [ $SLURM_RESTART_COUNT ] || {{ {again}; }}"
    hurry = (
        "until squeue -ho %r | grep BeginTime; do sleep 0.2; done; scontrol update job=$(squeue -ho %i) StartTime=now+2"
    )
    cluster.run(f"({hurry}) &>/dev/null &")
    found, printed = meetings(cluster, "sbatch --requeue -N2", body)
    assert len(ports(found)) == 2, printed


def test_values_of_the_batch_script_do_not_stick_and_the_users_do(cluster):
    body = f"export MASTER_PORT=4321; slurmkit exec --distributed -- srun -w n2,n3 -N2 -n3 {PROGRAM}"
    (tasks,), printed = meetings(cluster, "sbatch -N3 -n6", body)
    assert sorted(task["environ"]["RANK"] for task in tasks) == ["0", "1", "2"]
    assert not printed
    assert {(task["environ"]["MASTER_ADDR"], task["environ"]["MASTER_PORT"]) for task in tasks} == {("n2", "4321")}
    printed = cluster.job("sbatch -N2", "export RANK=$SLURM_PROCID; srun -K slurmkit exec --distributed --check true")
    assert "kept your RANK=0, though srun gave 1" in printed and "Exited with exit code" in printed


@pytest.mark.parametrize(
    ("job", "is_lone"),
    [
        ("sbatch -n2", 0),
        ("sbatch -N2", 0),
        ("salloc -Q -n2", 0),
        ("sbatch --exclusive", 0),
        ("sbatch -n1 : -n1", 0),
        ("sbatch --gres=gpu:2 -c2", 0),
        ("sbatch", 1),
        ("sbatch -c4", 1),
        ("sbatch -n1 --exclusive --gres=gpu:2", 1),
    ],
)
def test_env_gives_no_lone_rank_to_a_job_whose_srun_would_copy_it(cluster, job, is_lone):
    printed = cluster.job(job, "eval \"$(slurmkit env --distributed)\"; echo status $?; srun sh -c 'echo rank $RANK.'")
    if is_lone:
        assert printed == "status 0\nrank 0.\n"
    else:
        assert "srun slurmkit exec --distributed" in printed and "status 2" in printed and "rank 0." not in printed


IN_A_TASK = """import slurmkit, subprocess, sys
command = f"{sys.argv[1]} slurmkit exec --distributed --check -- sh -c 'echo rank $RANK/$WORLD_SIZE'"
with slurmkit.Executor(1, where="allocation") as pool:
    print(pool.submit(subprocess.getoutput, command).result())
"""


@pytest.mark.parametrize("count", [2, 3])
def test_an_mpirun_in_a_pools_task_has_its_own_ranks(cluster, count):
    printed = cluster.job("sbatch -N2 -n4", f"python {cluster.write('task.py', IN_A_TASK)} 'mpirun.mpich -np {count}'")
    assert sorted(printed.splitlines()) == [f"rank {rank}/{count}" for rank in range(count)]


def test_a_step_of_a_pools_task_says_that_it_sees_other_tasks_gpus(cluster):
    if cluster.version == "20.11":
        pytest.skip("its steps cannot share the GPUs of the pool's step")
    program = cluster.write("task.py", IN_A_TASK)
    printed = cluster.job("sbatch -n2 -N1 --gres=gpu:2", f"python {program} 'srun --overlap -n1'")
    assert "rank 0/1" in printed and "see the GPUs of other tasks" in printed
    printed = cluster.job("sbatch -n2 -N1 --gres=gpu:2", f"python {program} 'srun --overlap --exact -n1 --gpus=1'")
    assert printed == "rank 0/1\n"


def test_a_job_that_a_rank_submits_has_ranks_of_its_own(cluster):
    submit = f"sbatch -Q -o $OUT --open-mode=append -N2 -n2 --wrap '{PROGRAM}; srun {PROGRAM}'"
    of_torchrun = "TORCHELASTIC_RUN_ID=none TORCHELASTIC_USE_AGENT_STORE=True RANK=5 WORLD_SIZE=8 MASTER_ADDR=n4"
    for before in (of_torchrun, "mpirun.openmpi --bind-to none -n 1"):
        found, printed = meetings(cluster, "sbatch -n2 -N1", f"{before} {submit}")
        assert sorted(map(len, found)) == [1, 2], printed
        assert not any("TORCHELASTIC_USE_AGENT_STORE" in task["environ"] for tasks in found for task in tasks)


def test_a_container_needs_no_scontrol_and_no_configuration(cluster):
    body = f"srun env PATH=/opt/venv/bin:/usr/local/bin SLURM_CONF=/none SLURM_TASK_PID=1 {PROGRAM}"
    found, printed = meetings(cluster, "sbatch -N2 -n3", body)
    assert list(map(len, found)) == [3], printed
    traced = "strace -qq -f -e trace=execve,connect python -c 'import slurmkit; slurmkit.ranks()'"
    printed = cluster.job("sbatch -N2", f"srun {traced}")
    assert printed.count("execve(") == 2 and "AF_INET" not in printed


def test_the_check_names_the_rank_and_the_node_that_are_missing(cluster):
    check = "slurmkit exec --distributed --check-timeout 6 -- echo ran"
    printed = cluster.job("sbatch -w n[2-4] --ntasks-per-node=2", f"srun sh -c '[ $SLURM_PROCID = 3 ] || {check}'")
    assert "ran\n" not in printed
    assert len(re.findall(r"slurmkit: rank 3 on n3 did not reach rank 0 at n2:\d+ in 6 s", printed)) == 5
    found, printed = meetings(cluster, "sbatch -N2 -n3", "srun slurmkit exec --distributed --check -- meet")
    assert list(map(len, found)) == [3], printed


def test_rank_0_says_when_the_others_cannot_know_its_node(cluster):
    program = "slurmkit exec --distributed -- true"
    printed = cluster.job("sbatch -N3 -n3", f"srun -N1 -n1 -w n3 {program} : -N2 -n2 -w n1,n2 {program}")
    assert "rank 0 is on n3" in printed and "Set MASTER_ADDR=n3" in printed


def test_a_task_whose_variables_are_gone_is_refused_and_a_script_gets_no_gpu(cluster):
    bare = "env -i /opt/venv/bin/slurmkit exec --distributed -- /opt/venv/bin/python -W ignore -c"
    program = "'import slurmkit; print(\"gpu\", slurmkit.ranks().gpu)'"
    printed = cluster.job("sbatch -N1 -n2", f"srun {bare} {program}; {bare} {program}")
    assert printed.count("this is a task of srun, but") == 2 and re.findall("gpu .*", printed) == ["gpu None"]


def test_mpich_ranks_get_their_own_nodes_gpus_and_each_run_its_own_port(cluster):
    other = cluster.run("sbatch --parsable -o /dev/null -w n2 --gres=gpu:2 --wrap 'sleep 600'", user="user2").stdout
    cluster.run("until [[ $(squeue -ht R) ]]; do sleep 0.1; done")
    try:
        body = f"for run in 1 2; do mpirun.mpich {PROGRAM}; done"
        found, printed = meetings(cluster, "sbatch -w n1,n2 --ntasks-per-node=2 --gres=gpu:2", body)
        show = "import slurmkit; print(slurmkit.ranks().gpu)"
        alone = cluster.job("sbatch -w n1,n2 --gres=gpu:2", f"mpirun.mpich -n 2 -ppn 1 python -c '{show}'")
    finally:
        cluster.run(f"scancel {other}", user="user2")
    assert len(ports(found)) == 2 and not printed, printed
    used = sorted((task["host"], devices_of(task)[task["ranks"]["gpu"]]) for task in found[0])
    assert used == [("n1", "0"), ("n1", "1"), ("n2", "2"), ("n2", "3")]
    # Some releases of Hydra do not pass the list on.
    assert alone == "0\n0\n" or ("None" in alone and "here the job has 2,3" in alone), alone


@pytest.mark.parametrize("mpirun", ["mpirun.mpich", "mpirun.openmpi --bind-to none"])
def test_mpirun_with_a_gpu_for_each_task_gives_each_rank_one_or_says_why_not(cluster, mpirun):
    show = "slurmkit exec --distributed -- sh -c 'echo has $(hostname) $LOCAL_RANK'"
    printed = cluster.job("sbatch -N2 -n4 --gpus-per-task=1", f"{mpirun} {show}")
    assert len(set(re.findall("has n.*", printed))) == 4 or "Slurm bound mpirun's daemon" in printed, printed
    assert "Slurm bound" in printed or mpirun == "mpirun.mpich"


def test_the_check_names_a_rank_that_dies_while_it_waits(cluster):
    check = "slurmkit exec --distributed --check -- echo ran"
    # The last rank never comes, so only the death can end the check before its minute is over.
    tasks = f"case $SLURM_PROCID in 0) {check};; 1) timeout 10 {check};; esac"
    printed = cluster.job("sbatch -w n1,n2 -n3", f"srun -m cyclic -W0 sh -c '{tasks}'")
    assert "rank 1 on n2 went away" in printed and "ran\n" not in printed


def test_a_pools_task_is_one_rank(cluster):
    cluster.write("lines", "slurmkit exec --distributed -- printenv WORLD_SIZE\n" * 4)
    printed = cluster.job("sbatch -N2 -n4", "slurmkit run --no-progress --journal /dev/null lines 2>/dev/null")
    assert printed == "1\n" * 4


def test_reserved_ports_and_nodes_whose_names_do_not_resolve():
    meet = MEET.replace("((socket.gethostname(),", "(('127.0.1.2',")
    with harness.start("24.11", "wide", SITE + ALIASES, {"meet": meet}) as cluster:
        (tasks,), _ = meetings(cluster, "sbatch -w n2,n3 -n3", f"srun --resv-ports=3 {PROGRAM}")
    first, last = map(int, tasks[0]["environ"]["SLURM_STEP_RESV_PORTS"].split("-"))
    assert {task["ranks"]["master_addr"] for task in tasks} == {"127.0.1.2"}
    assert first <= tasks[0]["ranks"]["master_port"] <= last
