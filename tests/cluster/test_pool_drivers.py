"""The ways to start a driver in a job: whom Slurm's warning signals reach, and drivers in several ranks."""

import pytest

from slurmkit.notation.options import options_of
from slurmkit.notation.releases import Release
from tests.cluster import harness
from tests.cluster.test_pool import copy_drivers, together
from tests.cluster.test_pool_faults import in_batch_job

pytestmark = [pytest.mark.cluster, pytest.mark.releases("24.11")]
SCRIPT, CHILD, IN_STEP = "exec python", "python", "exec srun -N1 -n1 python"
# --batch and --full signal the script's shell, which dies unless it has a trap.
SHIELDED_CHILD = "trap : USR1; python"
ONE_NODE, TWO_NODES = "-N1 -n2", "-N2 -n2"
# How the driver is started, scancel's options, and the driver's handler.
WAYS = [
    (SCRIPT, "", "after"),
    (SCRIPT, "--batch", "after"),
    (SHIELDED_CHILD, "--full", "thread"),
    (IN_STEP, "", "before"),
]
LOCAL_WAYS = [
    (CHILD, "", "thread"),
    (CHILD, "", "none"),
    (SCRIPT, "--batch", "none"),
    (SCRIPT, "--full", "asyncio"),
    (IN_STEP, "--batch", "before"),
    (IN_STEP, "", "none"),
]
POOL = """import os, sys, slurmkit
def inner():
    with slurmkit.Executor(1) as pool:
        return pool.submit(abs, -1).result()
for _ in range(2):
    with slurmkit.Executor(1, where=sys.argv[1]) as pool:
        assert pool.submit(inner).result() == 1
"""


@pytest.fixture(scope="module", params=harness.VERSIONS)
def cluster(request):
    with harness.start(request.param) as cluster:
        copy_drivers(cluster)
        yield cluster


def check_warnings(cluster, scenes):
    """Each scene is the job's options and the pool's placement, followed by a way."""
    if cluster.run("python -c 'import sys; sys.exit(sys.version_info < (3, 13))'", check=False).returncode:
        # There the pool cannot take back the wakeup descriptor from an event loop.
        scenes = [scene for scene in scenes if scene[-1] != "asyncio"]
    jobs = [
        in_batch_job(cluster, options, f"{start} warned.py {where} '{how}' {handler}")
        for options, where, start, how, handler in scenes
    ]
    expected = {scene: f"driver {scene[-1] != 'none':d} tasks 1 1\n" for scene in scenes}
    assert dict(zip(scenes, together(*jobs))) == expected


def every_way():
    local = [(ONE_NODE, "local", *way) for way in (*WAYS, *LOCAL_WAYS)]
    return local + [(TWO_NODES, "allocation", *way) for way in WAYS]


def test_a_warning_reaches_the_driver_and_each_task_once(cluster):
    """The lab's proctrack/linuxproc signals every process of a step."""
    # Their wait for the controller's next look overlaps the other scenes.
    timed = [
        (f"{nodes} --time=60 --signal={flags}USR1@300", where, SCRIPT, "timed", "before")
        for nodes, where in ((ONE_NODE, "local"), (TWO_NODES, "allocation"))
        for flags in ("", "B:")
    ]
    scenes = [*timed, *every_way(), (ONE_NODE, "jobs", CHILD, "", "before")]
    if "ignore-signals" not in options_of("srun", Release(cluster.version)):
        # Slurm signals the workers, and also the pool's sruns, which cannot be kept from signalling them again.
        scenes.remove((TWO_NODES, "allocation", IN_STEP, "", "before"))
    check_warnings(cluster, scenes)


def test_so_it_does_where_slurm_signals_only_a_steps_first_process(cluster):
    with harness.start(cluster.version, setup="sed -i s/linuxproc/pgid/ /etc/slurm/slurm.conf") as other:
        copy_drivers(other)
        check_warnings(other, every_way())


def test_each_pools_step_keeps_no_srun_waiting_and_ends_with_the_pool(cluster):
    program = """import os, subprocess, slurmkit
from behaviour import wait_until
from warned import has_signal_step
job = os.environ["SLURM_JOB_ID"]
for _ in range(2):
    with slurmkit.Executor(1):
        wait_until(lambda: has_signal_step(job), 30)
        subprocess.run("srun -n2 --exclusive --gres=gpu:1 --mem=200 --immediate=20 echo ran".split(), check=True)
    print(has_signal_step(job), flush=True)
"""
    body = f"python {cluster.write('beside.py', program)}"
    assert in_batch_job(cluster, f"{ONE_NODE} --gres=gpu:1 --mem=200", body)() == "ran\nran\nFalse\n" * 2


def test_a_signal_that_would_kill_the_batch_shell_is_pointed_out(cluster):
    program = "-c 'import slurmkit; slurmkit.Executor(1).shutdown()'"
    ways = [("B:USR1", CHILD), ("B:USR1", SHIELDED_CHILD), ("B:USR1", SCRIPT), ("USR1", CHILD)]
    jobs = [in_batch_job(cluster, "-t60", f"#SBATCH --signal={option}@60\n{start} {program}") for option, start in ways]
    doomed, *others = together(*jobs)
    assert "--signal=B:USR1@60 will go to the batch script's shell" in doomed and "with exec" in doomed
    assert others == [""] * 3


def test_a_driver_in_several_ranks_says_so_once(cluster):
    program = f"python {cluster.write('ranks.py', POOL)}"
    lines = cluster.write("lines", f"{program} auto\n")
    warned = [
        ("srun", in_batch_job(cluster, ONE_NODE, f"srun {program} auto")),
        ("srun", in_batch_job(cluster, TWO_NODES, f"srun {program} auto")),
        ("mpirun", in_batch_job(cluster, ONE_NODE, f"mpirun.mpich -np 2 {program} auto")),
    ]
    silent = [
        in_batch_job(cluster, ONE_NODE, f"srun -n1 {program} auto"),
        in_batch_job(cluster, ONE_NODE, f"srun {program} local"),
        in_batch_job(cluster, ONE_NODE, f"srun sh -c 'slurmkit run --where=local --journal=/tmp/$$ {lines}'"),
    ]
    printed = together(*(job for _, job in warned), *silent)
    for (launcher, _), text in zip(warned, printed):
        (line,) = text.splitlines()
        assert line.startswith(f"{launcher} started this program 2 times, so the whole pipeline runs in each rank")
        assert f"without {launcher}" in line and "where='local'" in line
    assert printed[len(warned) :] == [""] * len(silent)
