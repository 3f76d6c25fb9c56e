"""In every shape of job, the pool's workers have all of the job's CPUs, memory and GPUs on each node.

A pool takes seconds to start. So each shape has a real one on one release, and only the pool's steps on the others.
With --full-vm it has a real one on all.
"""

import itertools
import json
import re
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from slurmkit.notation.cpulist import parse_cpu_list
from slurmkit.notation.releases import Release
from tests.cluster import harness
from tests.cluster.test_pool import DRIVERS, TIMEOUT
from tests.pool.behaviour import wait_until
from tests.shapes import SHAPES, shape

pytestmark = [pytest.mark.cluster, pytest.mark.releases("20.11")]
AT_ONCE = 4
# n3 has two types of GPU, and n4 has none. n1 has another resource too.
SETUP = rf"""{harness.VM_HARDWARE}
mkdir -m 777 /job/reports
cat >/etc/slurm/gres.conf <<CONF
NodeName=n[1-2] Name=gpu Type=a File=/dev/nvidia[0-1]
NodeName=n3 Name=gpu Type=a File=/dev/nvidia0
NodeName=n3 Name=gpu Type=b File=/dev/nvidia1
CONF
hardware=$(grep -o 'Sockets=.*RealMemory=[0-9]*' /etc/slurm/slurm.conf)
sed -i 's/^GresTypes=.*/GresTypes=gpu,bandwidth/; /^NodeName=/d' /etc/slurm/slurm.conf
printf "NodeName=n%s NodeAddr=127.0.0.1 Port=1700%s $hardware %s\n" 1 1 Gres=gpu:a:2,bandwidth:4G 2 2 Gres=gpu:a:2 \
  3 3 Gres=gpu:a:1,gpu:b:1 4 4 '' >>/etc/slurm/slurm.conf
"""
GPU_JOBS = {
    "gpus": "sbatch -N2 --gpus=4",
    "gpus-uneven": "salloc -w n[1-2] --gpus=3 -N2",
    "gpus-per-node": "salloc -N2 --gpus-per-node=a:1",
    "gpus-per-task": "sbatch -N1 --ntasks-per-node=2 --gpus-per-task=1",
    "gpus-per-task-uneven": "sbatch -N2 -n3 --gpus-per-task=1",
    "gpus-per-socket": "sbatch -N1 -n2 --sockets-per-node=2 --gpus-per-socket=1",
    "ntasks-per-gpu": "sbatch -N1 --gpus=2 --ntasks-per-gpu=2",
    "cpus-and-memory-per-gpu": "sbatch -N2 --gpus=3 --cpus-per-gpu=2 --mem-per-gpu=300",
    "gres-and-another": "sbatch --gres=gpu:a:2,bandwidth:1G",
    "gres-of-any-type": "sbatch -w n3 --gres=gpu:2",
    "gres-of-two-types": "sbatch --gres=gpu:a:1,gpu:b:1",
    "exclusive-beside-no-gpu": "sbatch -w n[2,4] --exclusive",
    "het-gpus": "salloc -w n4 : -w n[1-2] -N2 --gpus=3",
    "het-gpus-of-two-types": "sbatch -w n1 --gpus=1 : -w n3 --gres=gpu:2",
}
ONLY_IN_THE_VM = ("ssh-into-job", "batch-container")
# Here the driver is in a step that holds GPUs, which no other step can then have before 22.05.
HOLDS_GPUS = ("step-gpus-per-task", "step-gres")
# 20.11 sets no limit under --mem-per-gpu, and counts --mem-per-cpu for both threads of a core in a step only.
OTHER_MEMORY = ("cpus-and-memory-per-gpu", "batch-nomultithread", "step-nomultithread")
CASES = [one for one in SHAPES if one.name not in ONLY_IN_THE_VM]
CASES += [shape(name, submission, "probe") for name, submission in GPU_JOBS.items()]


def run_shape(cluster, case, always_pool):
    """The report of each `probe` in its body."""
    if case.name in HOLDS_GPUS and Release(cluster.version).overlap_shares_only_cpus:
        pytest.skip("the pool's step would wait for the driver's")
    versions = harness.VERSIONS if always_pool else [harness.VERSIONS[CASES.index(case) % len(harness.VERSIONS)]]
    way = "pool" if cluster.version in versions else "steps"
    numbers, names = itertools.count(), []

    def new_probe(_):
        names.append(f"{case.name}-{next(numbers)}")
        return cluster.write(names[-1], f"#!/bin/sh\nexec python /job/shape.py /job/reports/{names[-1]} {way}\n")

    script = cluster.write(f"{case.name}.sh", f"#!/bin/bash\n{re.sub('probe', new_probe, case.body)}\n")
    command, *options = shlex.split(case.submission)
    if command == "sbatch":
        options = ["--output", f"/job/reports/{case.name}.out", "--open-mode=append", *options]
    submit = shlex.join([command, "-Q", *options, script])
    cluster.run(f"export OUT=/job/reports/{case.name}.out; {submit} >>$OUT 2>&1 || cat $OUT >&2", timeout=TIMEOUT)
    reports = [cluster.folder / "reports" / name for name in names]
    wait_until(lambda: all(path.exists() for path in reports), 100)
    return [json.loads(path.read_text()) for path in reports]


@pytest.fixture(scope="module", params=harness.VERSIONS)
def runs(request):
    """The release, and a future for each of its cases that was selected."""
    with harness.start(request.param, "wide", SETUP) as cluster, ThreadPoolExecutor(AT_ONCE) as threads:
        shutil.copy(DRIVERS / "shape.py", cluster.folder)
        chosen = [item.callspec.params for item in request.session.items if item.module is request.module]
        cases = [params["case"] for params in chosen if params["runs"] == request.param]
        always_pool = request.config.getoption("--full-vm")
        yield request.param, {case.name: threads.submit(run_shape, cluster, case, always_pool) for case in cases}
        threads.shutdown(cancel_futures=True)


def gpus_in(lists):
    return {gpu for text in lists if text not in ("", "NoDevFiles") for gpu in parse_cpu_list(text)}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_shape(runs, case):
    version, futures = runs
    for report in futures[case.name].result():
        if case.name == "batch-cleaned-env":
            assert "needs the variables of a Slurm job" in report["error"]
            continue
        assert "error" not in report, report["error"]
        assert {worker["node"] for worker in report["workers"]} == {node for node, _, _ in report["granted"]}
        for node in {node for node, _, _ in report["granted"]}:
            workers = [worker for worker in report["workers"] if worker["node"] == node]
            granted = [(mib, gres) for name, mib, gres in report["granted"] if name == node]
            gpus = gpus_in(ids for _, gres in granted for ids in re.findall(r"IDX:([^)]*)", gres))
            if version == "20.11" and "gpu:a:1(IDX:0),gpu:b:1" in str(granted):
                gpus = {1}  # it lists only the last type in CUDA_VISIBLE_DEVICES
            assert gpus_in(worker["gpus"] for worker in workers) == gpus, report
            assert sum({worker["step"]: worker["cpus"] for worker in workers}.values()) >= report["cpus"].get(
                node, 1
            ), report
            mib = sum(worker["mib"] for worker in workers)
            if version != "20.11" or case.name not in OTHER_MEMORY:
                assert mib == pytest.approx(sum(each for each, _ in granted), abs=1), report
