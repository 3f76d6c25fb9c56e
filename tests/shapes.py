"""Job shapes and the right answers in them, on nodes of 2 sockets x 4 cores x 2 threads with 100 MiB per CPU.

`probe` reports what slurmkit says. The answers follow from the definitions in docs/sizing.md.
"""

from __future__ import annotations

import dataclasses

CONFINED, UNCONFINED = "confined", "unconfined"
ONE_SITE = (CONFINED,)
NEST = 'sbatch -Q -o "$OUT" --open-mode=append'
UNEVEN = "sbatch -w n[1-2] -n20 -m block:block"
OPEN_MPI = "OMPI_MCA_oob_tcp_if_include=lo mpirun.openmpi"


@dataclasses.dataclass
class Shape:
    name: str
    submission: str
    body: str
    right: dict
    """By fact: the value that every probe reports, or a list of all their values in rising order."""
    sites: tuple = (CONFINED, UNCONFINED)
    """Where it runs in the VM. The cluster in namespaces is an unconfined site too."""
    needs_vm: bool = False
    """It depends on real affinity, topology or cgroups."""
    differs: tuple = ()
    """(Slurm version, site or None, the facts that differ there, why)"""

    def right_on(self, version, site):
        right = dict(self.right)
        for on_version, on_site, facts, _why in self.differs:
            if on_version == version and on_site in (None, site):
                right |= facts
        return right


def shape(name, submission, body, *, sites=(CONFINED, UNCONFINED), needs_vm=False, differs=(), **right):
    return Shape(name, submission, body, right, sites, needs_vm, differs)


BOTH_THREADS = "20.11 grants and bills both threads of each core under --hint=nomultithread"
EVENLY = "20.11 spreads the tasks evenly, even under -m block:block, and grants 10 CPUs on each node"
NO_C = "22.05 does not pass -c on to srun, and binds each task to the one thread that the step then asks for"

SHAPES = [
    shape("batch-c4", "sbatch -c4", "probe", cpus=4, cores=2, mib=400, gpus=0, context="batch", warnings=()),
    shape("batch-c3", "sbatch -c3 --mem=700", "probe", cpus=4, mib=700, sites=ONE_SITE),
    shape("batch-n6", "sbatch -N1 -n6", "probe", cpus=6),
    shape("batch-n2-c4", "sbatch -N1 -n2 -c4", "probe", cpus=8, share_mib=800),
    shape(
        "batch-uneven-nodes",
        UNEVEN,
        "probe",
        cpus=16,
        nodes="n1:16 n2:4",
        warnings=("other_nodes",),
        differs=[("20.11", None, {"cpus": 10, "nodes": "n1:10 n2:10"}, EVENLY)],
    ),
    shape(
        "uneven-by-plane",
        "sbatch -w n[1-2] -n20 -m plane=16",
        "probe; srun -w n2 -N1 -n1 probe",
        cpus=[4, 16],
        nodes="n1:16 n2:4",
        sites=ONE_SITE,
    ),
    shape("batch-exclusive", "sbatch --exclusive", "probe", cpus=16, cores=8),
    shape("batch-exclusive-c2", "sbatch --exclusive -c2", "probe", cpus=16),
    shape("batch-cpus-per-gpu", "sbatch -N1 --gpus-per-node=1 --cpus-per-gpu=6", "probe", cpus=6, gpus=1),
    shape(
        "batch-nomultithread",
        "sbatch -c4 --hint=nomultithread",
        "probe",
        cpus=4,
        cores=4,
        differs=[("20.11", None, {"cpus": 8}, BOTH_THREADS), ("20.11", UNCONFINED, {"cores": 8}, BOTH_THREADS)],
    ),
    shape("batch-array-task", "sbatch -a3 -c2", "probe", cpus=2),
    shape("batch-omp-threads-1", "sbatch -c4", "OMP_NUM_THREADS=1 probe", cpus=4),
    shape(
        "batch-taskset",
        "sbatch --exclusive",
        "taskset -c 0,8 probe",
        cpus=2,
        cores=1,
        warnings=("narrow_affinity",),
        needs_vm=True,
    ),
    shape(
        "batch-cleaned-env",
        "sbatch -c4 --gres=gpu:1",
        'env -i PATH="$PATH" probe',
        cpus=4,
        mib=400,
        gpus=1,
        context="batch",
        sites=ONE_SITE,
        needs_vm=True,
    ),
    shape(
        "batch-container",
        "sbatch -c4",
        'unshare --map-root-user --cgroup --pid --fork --mount-proc env -i PATH="$PATH" probe',
        cpus=4,
        mib=400,
        gpus=0,
        sites=ONE_SITE,
        needs_vm=True,
    ),
    shape(
        "ssh-into-job",
        "sbatch -w n1 -c6 --gres=gpu:1",
        "ssh n1 probe",
        cpus=6,
        mib=600,
        gpus=1,
        context="extern",
        sites=ONE_SITE,
        needs_vm=True,
    ),
    shape("batch-stale-parent", "sbatch -c2", f"{NEST} -N1 -n6 --wrap probe", cpus=6, mib=600),
    shape(
        "batch-from-a-step",
        "sbatch -n1 -c2 --mem=300 --gres=gpu:1",
        f"LOCAL_WORLD_SIZE=2 srun {NEST} -N1 -n6 --mem-per-cpu=150 --wrap probe",
        cpus=6,
        mib=900,
        gpus=0,
        context="batch",
        differs=[("20.11", UNCONFINED, {"gpus": 1}, "20.11 hands on the parent's GPU variables, and nothing shows it")],
    ),
    shape(
        "batch-het",
        "sbatch -w n3 -n1 -c2 : -w n[1-2] -n3 -c6",
        "probe",
        cpus=2,
        nodes="n3:2 n1:12 n2:6",
        sites=ONE_SITE,
    ),
    shape("step-n4-c2", "sbatch -N1 -n4 -c2", "srun probe", cpus=[2] * 4, cores=1, share_mib=200, context="step"),
    shape("step-n4", "sbatch -N1 -n4", "srun probe", cpus=[1] * 4, warnings=()),
    shape("step-n1-c8", "sbatch -n1 -c8", "srun probe", cpus=8),
    shape("step-smaller-than-job", "sbatch -n1 -c8", "srun -n1 -c2 --exact probe", cpus=2, mib=200, warnings=()),
    shape(
        "step-of-one-thread",
        "sbatch -N1 -n4",
        "srun -n1 --exact probe",
        cpus=2,
        differs=[("20.11", None, {"cpus": 1}, "20.11 gives the core's other thread to another step")],
        sites=ONE_SITE,
    ),
    shape(
        "step-second-node",
        UNEVEN,
        "srun -w n2 -N1 -n1 probe",
        cpus=4,
        mib=400,
        nodes="n1:16 n2:4",
        differs=[("20.11", None, {"cpus": 10, "mib": 1000, "nodes": "n1:10 n2:10"}, EVENLY)],
    ),
    shape(
        "step-on-each-node",
        UNEVEN,
        "srun -N2 -n2 --cpu-bind=none probe",
        cpus=[4, 16],
        mib=[400, 1600],
        sites=ONE_SITE,
        differs=[("20.11", None, {"cpus": [10, 10], "mib": 1000}, EVENLY)],
    ),
    shape("step-exclusive-n4", "sbatch -N1 -n4 --exclusive", "srun probe", cpus=[4] * 4),
    shape("step-unbound", "sbatch -n1 -c8", "srun -n4 -c2 --cpu-bind=none probe", cpus=[2] * 4),
    shape(
        "step-nomultithread",
        "sbatch -N1 -n2 -c2 --hint=nomultithread",
        "srun -n1 -c2 --exact probe; srun probe",
        cpus=[2, 2, 2],
        needs_vm=True,
        differs=[("22.05", CONFINED, {"cpus": [1, 1, 2]}, NO_C)],
    ),
    shape("step-own-memory", "sbatch -n1 -c4 --mem=800", "probe; srun --mem=200 probe", cpus=4, mib=[200, 800]),
    shape("step-het-group-1", "sbatch -n1 -c2 : -n1 -c6", "srun --het-group=1 -c6 probe", cpus=6, mib=600),
    shape(
        "step-het-both",
        "sbatch -w n2 -n1 -c2 : -w n1 -n2 -c6",
        "srun --het-group=0,1 --cpu-bind=none probe",
        cpus=[2, 6, 6],
        sites=ONE_SITE,
    ),
    shape(
        "step-gpus-per-task", "sbatch -N1 -n2 --gpus-per-task=1", "probe; srun probe", gpus=[1, 1, 2], sites=ONE_SITE
    ),
    shape(
        "step-gres",
        "sbatch -n1 --gres=gpu:2",
        "srun --gres=none probe; srun --gres=gpu:1 probe; srun probe",
        gpus=[0, 1, 2],
        sites=ONE_SITE,
    ),
    shape("srun-from-login-node", "srun -n2 -c4 -N1", "probe", cpus=[4, 4], nodes="n1:8", sites=ONE_SITE),
    shape(
        "srun-job-from-a-job",
        "sbatch -c2",
        "unset SLURM_JOB_ID SLURM_JOBID; srun -Q -n1 -c8 probe",
        cpus=8,
        sites=ONE_SITE,
    ),
    shape("salloc-on-login-node", "salloc -c8", "probe", cpus=1, gpus=0, context="salloc", nodes="n1:8"),
    shape(
        "salloc-interactive",
        "salloc -N1 -n6",
        "srun --interactive -E probe",
        cpus=6,
        context="interactive",
        sites=ONE_SITE,
    ),
    shape("salloc-inside-a-job", "sbatch -c2", "salloc -Q -c8 probe", cpus=2, mib=200),
    shape(
        "hydra",
        "sbatch -w n[1-2] -n3 -c6",
        "mpirun.mpich -np 3 probe",
        cpus=[6, 6, 6],
        share_mib=600,
        differs=[
            ("20.11", None, {"cpus": [3, 3, 6]}, "20.11 binds mpirun's daemon to one task's CPUs, for all its ranks")
        ],
        needs_vm=True,
        sites=ONE_SITE,
    ),
    shape("open-mpi", "sbatch -N1 -n8", f"{OPEN_MPI} --bind-to none -np 2 probe", cpus=[4, 4], needs_vm=True),
    shape(
        "open-mpi-bound",
        "sbatch -N1 -n8",
        f"{OPEN_MPI} --bind-to core -np 2 probe",
        cpus=[2, 2],
        needs_vm=True,
        sites=ONE_SITE,
    ),
]
