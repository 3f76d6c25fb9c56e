"""Places that the lab does not make, on made-up machines of 16 CPUs."""

import tempfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmkit.sizing.explain import explain_place
from tests.facts import facts_of
from tests.host.trees import cgroup_trees
from tests.replay import place_in


def job(**variables):
    return {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "n1"} | {f"SLURM_{k}": str(v) for k, v in variables.items()}


def step(**variables):
    return job(STEP_ID=0, **variables)


TORCHRUN = {"LOCAL_WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "none"}
IN_JOB_7 = {"/proc/self/cgroup": "0::/slurmstepd.scope/job_7/step_extern\n"}
LAUNCHER = {"/proc/self/stat": "9 (a) b) S 5 0", "/proc/5/environ": "PATH=/bin\0"}
QUOTA = {"/proc/self/cgroup": "0::/\n", "/sys/fs/cgroup/cpu.max": "650000 100000\n"}


@pytest.mark.parametrize(
    ("environ", "files", "cpus"),
    [
        ({}, {}, 16),
        ({}, QUOTA, 6),
        ({}, QUOTA | {"/sys/fs/cgroup/cpu.max": "50000 100000\n"}, 1),
        ({"SLURM_CPUS_PER_TASK": "2", "SLURM_CPUS_ON_NODE": "2"}, {}, 16),
        ({"SLURM_JOB_ID": "7"}, {}, 16),
        ({"SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "3"}, {}, 3),
        (job(CPUS_ON_NODE=64), {}, 16),
        (job(CPUS_ON_NODE="", JOB_CPUS_PER_NODE="4(x2)"), {}, 4),
        (job(CPUS_ON_NODE=12, JOB_CPUS_PER_NODE="12(x2),6,2", JOB_NODELIST="z[1-2],n1,a1"), {}, 6),
        (job(CPUS_ON_NODE=12, JOB_CPUS_PER_NODE="12,6", JOB_NODELIST="n[1-999999999]"), {}, 12),
        (job(CPUS_ON_NODE=12, JOB_CPUS_PER_NODE="1(x999999999)"), {}, 12),
        (job(CPUS_ON_NODE=2, JOB_ID=8), IN_JOB_7, 16),
        (job(CPUS_ON_NODE=8, STEP_ID=0, GTIDS=0, STEP_TASKS_PER_NODE=4), {}, 8),
        (step(CPUS_ON_NODE=12, STEP_TASKS_PER_NODE="1,4", STEP_NODELIST="n[2,1]"), {}, 3),
        (step(CPUS_ON_NODE=12, STEP_NUM_TASKS=7, STEP_NUM_NODES=2), {}, 3),
        (step(CPUS_ON_NODE=2, GTIDS="0,1,2,3"), {}, 1),
        (job(CPUS_ON_NODE=8) | TORCHRUN, {}, 4),
        (step(CPUS_ON_NODE=16, GTIDS="0,1") | TORCHRUN, {}, 4),
        (step(CPUS_ON_NODE=16, GTIDS="0,1") | {"LOCAL_WORLD_SIZE": "2"}, {}, 8),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}, {}, 8),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "2"} | TORCHRUN, {}, 4),
        (TORCHRUN, QUOTA, 3),
        (job(CPUS_ON_NODE=2) | {"SLURMKIT_CPUS": "40\r"}, {}, 40),
        (job(CPUS_ON_NODE=2) | {"SLURMKIT_CPUS": "0"}, {}, 2),
    ],
)
def test_cpus(tmp_path, environ, files, cpus):
    assert facts_of(place_in(tmp_path, environ, files))["cpus"] == cpus


@pytest.mark.parametrize(("launcher", "rank", "cpus"), [(4, 4, 2), (16, 4, 4), (16, 16, 8), (2, 8, 8)])
def test_ranks_split_their_launchers_affinity_not_their_own(tmp_path, launcher, rank, cpus):
    place = place_in(tmp_path, TORCHRUN, LAUNCHER, range(rank), others={5: range(launcher)})
    assert facts_of(place)["cpus"] == cpus


def test_cores_at_a_site_whose_cpus_are_cores(tmp_path):
    files = {f"/sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n & ~1}-{n | 1}" for n in range(16)}
    files |= {"/proc/self/cgroup": "0::/\n", "/sys/fs/cgroup/cpuset.cpus.effective": "0-7"}
    assert facts_of(place_in(tmp_path, job(CPUS_ON_NODE=4), files, range(8)))["cores"] == 4


def test_a_system_without_affinity_has_the_machines_cpus(tmp_path):
    assert facts_of(place_in(tmp_path, affinity=[], cpus=10))["cpus"] == 10


@pytest.mark.parametrize(
    ("environ", "limits", "mib", "share_mib"),
    [
        ({"SLURM_MEM_PER_NODE": "100"}, "", 65536, 65536),
        (job(MEM_PER_NODE=0), "", 65536, 65536),
        (job(MEM_PER_CPU=100, CPUS_ON_NODE=4), "", 400, 400),
        (job(MEM_PER_GPU=300, GPUS_ON_NODE=2), "", 600, 600),
        (step(MEM_PER_NODE=800, GTIDS="0,1") | TORCHRUN, "", 800, 200),
        (job(MEM_PER_NODE=100, TASK_PID=5), f"Max resident set  {1 << 30} {1 << 30} bytes", 1024, 1024),
        ({}, f"Max address space  {1 << 30} unlimited bytes", 1024, 65536),
    ],
)
def test_memory(tmp_path, environ, limits, mib, share_mib):
    facts = facts_of(place_in(tmp_path, environ, {"/proc/self/limits": limits}))
    assert (facts["mib"], facts["share_mib"]) == (mib, share_mib)


NVIDIA = {"/dev/nvidia0": "", "/dev/nvidia1": "", "/dev/nvidiactl": ""}
MIG = {f"/dev/nvidia-caps/nvidia-cap{minor}": "" for minor in (1, 2, 12, 13, 21, 22, 147, 148, 156, 157)}
AMD = {"/dev/kfd": "", "/dev/dri/renderD128": "", "/dev/dri/renderD129": ""}


@pytest.mark.parametrize(
    ("environ", "files", "gpus"),
    [
        ({}, {}, 0),
        ({}, NVIDIA, 2),
        ({}, AMD | {"/sys/class/drm/renderD129/device/vendor": "0x1002\n"}, 1),
        ({"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, NVIDIA, 2),
        ({"CUDA_VISIBLE_DEVICES": "MIG-a,MIG-b,MIG-c"}, NVIDIA, 3),
        *(({"CUDA_VISIBLE_DEVICES": none}, NVIDIA, 0) for none in ("", "-1", "NoDevFiles")),
        (job(), NVIDIA, 0),
        (job(GPUS_ON_NODE=4) | {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, NVIDIA, 4),
        ({"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, NVIDIA | MIG, 4),
        ({"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, NVIDIA | {"/dev/nvidia-caps/nvidia-cap2": ""}, 2),
        ({}, NVIDIA | MIG, 2),
        (job(GPUS_ON_NODE=2) | {"ZE_AFFINITY_MASK": ""}, {}, 2),
        (job(GPUS_ON_NODE=2) | {"ZE_AFFINITY_MASK": "-1"}, {}, 0),
        (job(GPUS_ON_NODE=2) | {"CUDA_VISIBLE_DEVICES": "GPU-ab", "ROCR_VISIBLE_DEVICES": "0,1"}, NVIDIA, 1),
        (job(TASK_PID=5, SHARDS_ON_NODE=2) | {"CUDA_VISIBLE_DEVICES": "0"}, NVIDIA, 1),
    ],
)
def test_gpus(tmp_path, environ, files, gpus):
    assert facts_of(place_in(tmp_path, environ, files))["gpus"] == gpus


@pytest.mark.parametrize(
    ("environ", "files", "visible", "is_foreign"),
    [
        (job(GPUS_ON_NODE=1, JOB_GPUS=1), NVIDIA, "0", True),
        (job(GPUS_ON_NODE=1, JOB_GPUS=1), NVIDIA, "1,0", True),
        (step(GPUS_ON_NODE=1, JOB_GPUS="0,1", STEP_GPUS=1), NVIDIA, "0", True),
        *((job(GPUS_ON_NODE=1, JOB_GPUS=1), NVIDIA, visible, False) for visible in ("1", "", "GPU-ab")),
        (job(GPUS_ON_NODE=1, JOB_GPUS=3), {"/dev/nvidia3": ""}, "0", False),  # in a container
        (job(GPUS_ON_NODE=1, JOB_GPUS=3), {"/dev/nvidia3": ""}, "3", True),
        (job(GPUS_ON_NODE=1, JOB_GPUS=5), NVIDIA | MIG, "0", False),
        ({}, NVIDIA, "0", False),
    ],
)
def test_visible_gpus_that_were_not_granted(tmp_path, environ, files, visible, is_foreign):
    warnings = explain_place(place_in(tmp_path, environ | {"CUDA_VISIBLE_DEVICES": visible}, files)).warnings
    assert [warning.kind for warning in warnings] == ["gpus_not_granted"] * is_foreign


@pytest.mark.parametrize(
    ("environ", "affinity", "kind", "words"),
    [
        (job(CPUS_ON_NODE=8) | {"OMP_PROC_BIND": "close"}, 1, "narrow_affinity", "Unset OMP_PROC_BIND"),
        (step(CPUS_ON_NODE=8, CPU_BIND="quiet,mask_cpu:0x3"), 2, "narrow_affinity", "SLURM_CPU_BIND="),
        (job(CPUS_ON_NODE="\x1b[2J"), 16, "ignored_variable", r"SLURM_CPUS_ON_NODE='\x1b[2J'"),
        ({"SLURM_CPUS_PER_TASK": "4"}, 16, "ignored_variable", "there is no job"),
        (
            step(CPUS_ON_NODE=8, CPUS_PER_TASK=8, WORKING_CLUSTER="c:h:6817:9984:109"),
            1,
            "cpus_per_task_not_passed",
            "Slurm 23.02",
        ),
    ],
)
def test_warnings(tmp_path, environ, affinity, kind, words):
    (warning,) = explain_place(place_in(tmp_path, environ, affinity=range(affinity))).warnings
    assert warning.kind == kind and words in str(warning)


NAMES = """JOB_ID JOBID JOB_SLUID TASK_PID STEP_ID GTIDS CPUS_ON_NODE CPUS_PER_TASK CPUS_PER_GPU THREADS_PER_CORE
    JOB_CPUS_PER_NODE JOB_NODELIST NODELIST STEP_NODELIST STEP_TASKS_PER_NODE STEP_NUM_TASKS STEP_NUM_NODES CPU_BIND
    WORKING_CLUSTER MEM_PER_NODE MEM_PER_CPU MEM_PER_GPU GPUS_ON_NODE GPUS_PER_TASK JOB_GPUS STEP_GPUS JOB_END_TIME
    JOB_ID_HET_GROUP_0 JOB_NODELIST_HET_GROUP_0 JOB_CPUS_PER_NODE_HET_GROUP_0"""
OTHERS = "SLURMD_NODENAME SLURMKIT_CPUS LOCAL_WORLD_SIZE MPI_LOCALNRANKS CUDA_VISIBLE_DEVICES OMP_PROC_BIND"
PLAUSIBLE = "7 7 7 0 1 2 -5 n1 n[1-2] 4,2 72(x2),36 n[1-999999999] 1(x999999999) c:h:1:9216:1 c:h:1:9728:1 ² \udcff"
values = st.sampled_from([*PLAUSIBLE.split(), "", "9" * 18, "9" * 5000]) | st.text(max_size=8)
environments = st.fixed_dictionaries(
    {}, optional=dict.fromkeys([*(f"SLURM_{name}" for name in NAMES.split()), *OTHERS.split()], values)
)


@given(environments, st.booleans(), cgroup_trees(), st.sets(st.integers(0, 15), min_size=1), st.booleans())
def test_any_environment_and_any_cgroup_tree_give_an_answer(environ, in_job, files, affinity, native):
    """Below the catch-all in `cpus()`, which would hide a fault."""
    with tempfile.TemporaryDirectory() as root:
        place = place_in(root, environ | (job() if in_job else {}), files, sorted(affinity), native=native)
        facts, explanation = facts_of(place), explain_place(place)
    assert facts["cpus"] == explanation.cpus >= facts["cores"] >= 1
    assert facts["cpus"] <= len(affinity) or "SLURMKIT_CPUS" in environ
    assert [source.resource for source in explanation.sources if source.decided] == ["cpus", "memory_bytes", "gpus"]
    assert str(explanation).replace("\n", "").isprintable()
