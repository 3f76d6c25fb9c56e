"""Sizing on each Slurm version in namespaces, where nodes claim more CPUs than this machine may have."""

import json
import os
import time

import pytest

from tests.cluster import harness
from tests.cluster.probing import run_probes, start_probed
from tests.facts import assert_right
from tests.shapes import NEST, SHAPES, UNCONFINED

pytestmark = [pytest.mark.cluster, pytest.mark.releases("20.11")]
REAL_CPUS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1


@pytest.fixture(scope="module", params=harness.VERSIONS)
def cluster(request):
    with start_probed(request.param, "wide", harness.VM_HARDWARE) as cluster:
        yield cluster


@pytest.mark.parametrize("shape", [shape for shape in SHAPES if not shape.needs_vm], ids=lambda shape: shape.name)
def test_shape(cluster, shape):
    reports = [result["facts"] for result in run_probes(cluster, shape.submission, shape.body)]
    for report in reports:
        assert report["cpus"] == min(report["sources"]["cpus.slurm"], REAL_CPUS)
        report["cpus"] = report["sources"]["cpus.slurm"]
    right = shape.right_on(cluster.version, UNCONFINED)
    assert_right(reports, {fact: value for fact, value in right.items() if fact != "cores"} | {"native": True})


PARENT = "sbatch -N1 -n1 -c2 --mem=300 --gpus-per-node=1 --hint=nomultithread"
CHILD = f"{NEST} -N1 -n2 -c4 --mem-per-cpu=150 --gres=gpu:2 --wrap 'srun -c4 probe'"


@pytest.mark.parametrize(
    "submit",
    [
        "python -c 'import slurmkit, subprocess, sys; subprocess.run(sys.argv[1:], env=slurmkit.clean_env())'",
        """bash -c 'eval "$(slurmkit env --clean)"; exec "$@"' bash""",
    ],
    ids=["python", "shell"],
)
def test_a_job_submitted_from_a_step_with_a_clean_environment_gets_its_own_resources(cluster, submit):
    reports = [result["facts"] for result in run_probes(cluster, PARENT, f"srun {submit} {CHILD}")]
    assert [report["sources"]["cpus.slurm"] for report in reports] == [4, 4]
    assert_right(reports, {"mib": 1200, "gpus": 2, "warnings": ()})


def test_the_same_job_fails_without_a_clean_environment(cluster):
    assert "srun: fatal" in cluster.job(PARENT, f"srun {CHILD}")


@pytest.mark.parametrize(
    ("body", "passed"),
    [("srun probe", False), ("srun -c8 probe", True), ("SRUN_CPUS_PER_TASK=8 srun probe", True)],
)
def test_explain_warns_when_22_05_drops_cpus_per_task(cluster, body, passed):
    (result,) = run_probes(cluster, "sbatch -n1 -c8", body)
    dropped = cluster.version == "22.05" and not passed
    assert result["facts"]["warnings"] == ["cpus_per_task_not_passed"] * dropped


def test_the_commands_in_a_salloc_shell(cluster):
    script = cluster.write("salloc.sh", "slurmkit cpus; slurmkit cpus --job")
    done = cluster.run(f"salloc -Q -N2 -n4 -c6 bash {script}")
    assert done.stdout.split() == ["1", "24"]
    assert "salloc shell is not inside the job" in done.stderr


def test_the_commands_in_a_batch_script(cluster):
    body = """slurmkit memory; slurmkit gpus; slurmkit workers --memory-per-worker 0.5G
        eval "$(slurmkit env)"; echo $OMP_NUM_THREADS; SLURMKIT_NATIVE=0 slurmkit cpus"""
    cpus = str(min(4, REAL_CPUS))
    assert cluster.job("sbatch -c4 --mem=1000 --gres=gpu:2", body).split() == [str(1000 << 20), "2", "1", cpus, cpus]


def test_end_time_is_the_jobs_from_23_02(cluster):
    code = "import slurmkit; end = slurmkit.allocation().end_time; print(end.timestamp() if end else 'null')"
    end = json.loads(cluster.job("sbatch -t 10", f'python -c "{code}"'))
    assert end is None if cluster.version < "23.02" else abs(end - time.time() - 600) < 60


@pytest.mark.parametrize("hostlist", ["n[09-11],a1", "z3,a[1-2]b[07,5-6],z3", "n[098-101] m[9-10]", "r[1-2]-n[0-1]"])
def test_hostlists_expand_as_scontrol_expands_them(cluster, hostlist):
    ours = cluster.run(f"""python -c 'import slurmkit; print(*slurmkit.expand_hostlist("{hostlist}"))'""")
    assert ours.stdout.split() == cluster.run(f"scontrol show hostnames '{hostlist}'").stdout.split()


def test_the_one_node_example_prints_every_line(cluster):
    printed = cluster.job("sbatch -N1 -c4 --mem=1000", "bash examples/one_node.sbatch")
    assert sorted(printed.splitlines()) == sorted(f"item {item}: {item * item}" for item in range(256))


def test_the_every_node_example_uses_both_nodes_and_prints_every_line(cluster):
    printed = cluster.job("sbatch -w n[1-2] -n20 -m block:block", "bash examples/every_node.sbatch")
    nodes, lines = zip(*(line.split(" ", 1) for line in printed.splitlines() if "cpu binding" not in line))
    assert sorted(lines) == sorted(f"item {item}: {item * item}" for item in range(256))
    # 16 CPUs to 4, except that 20.11 grants 10 and 10.
    assert (nodes.count("n1"), nodes.count("n2")) == ((130, 126) if cluster.version == "20.11" else (208, 48))


def test_the_next_job_example(cluster):
    printed = cluster.job(
        "sbatch -n1 --mem=100", "mkdir -p /tmp/next; cd /tmp/next; srun python /job/examples/next_job.py"
    )
    explained = cluster.run(f"cat /tmp/next/slurm-{int(printed)}.out").stdout
    assert "Memory: 800 MiB" in explained


MIG = r"""
mkdir /dev/nvidia-caps
for minor in 12 13 21 22 147 148 156 157; do mknod -m 444 /dev/nvidia-caps/nvidia-cap$minor c 241 $minor; done
cap=/dev/nvidia-caps/nvidia-cap
printf "Name=gpu MultipleFiles=/dev/nvidia%s,$cap%s,$cap%s\n" 0 12 13 0 21 22 1 147 148 1 156 157 >/etc/slurm/gres.conf
sed -i 's/Gres=gpu:2/Gres=gpu:4/' /etc/slurm/slurm.conf
"""


@pytest.mark.parametrize("version", ["22.05", "26.05"])
def test_four_mig_instances_on_two_cards_are_four_gpus(version):
    with harness.start(version, "wide", MIG) as cluster:
        for count in (4, 3, 1):
            visible, *counts = cluster.job(
                f"sbatch --gres=gpu:{count}", "echo $CUDA_VISIBLE_DEVICES; slurmkit gpus; srun slurmkit gpus"
            ).split()
            assert (visible, counts) == (",".join(map(str, range(count))), [str(count)] * 2)
