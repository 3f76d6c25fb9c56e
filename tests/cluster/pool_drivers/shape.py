"""Start a pool in the current job, and write to REPORT what the job was granted and what each worker has.

Usage: shape.py REPORT pool|steps. With `steps`, a plain process in each of the pool's steps stands for its workers.
"""

import json
import os
import subprocess
import sys
import time
import traceback
from pathlib import Path

import slurmkit
from slurmkit.pool.placements import worker_steps
from slurmkit.pool.placements.scaling import workers_per_node


def look():
    return {
        "node": os.environ["SLURMD_NODENAME"],
        "step": f"{os.environ['SLURM_JOB_ID']}.{os.environ['SLURM_STEP_ID']}",
        "cpus": int(os.environ["SLURM_CPUS_ON_NODE"]),
        "mib": slurmkit.memory() / 2**20,
        "gpus": os.environ.get("CUDA_VISIBLE_DEVICES", ""),
    }


def look_together(folder, count):
    """Waits for the others, so that each worker gets one task."""
    (folder / str(os.getpid())).touch()
    deadline = time.monotonic() + 60
    while len(os.listdir(folder)) < count and time.monotonic() < deadline:
        time.sleep(0.1)
    return look()


def in_pool(folder, parts):
    cpus, count = {name: part.cpus for name, part in parts.items()}, 1
    while len(workers_per_node(cpus, 1, count)) < len(cpus):
        count += 1
    with slurmkit.Executor(count, where="allocation") as pool:
        return list(pool.map(look_together, [folder] * count, [count] * count, chunksize=1, timeout=100))


def in_steps(folder, parts):
    for name, part in parts.items():
        command = [sys.executable, __file__, str(folder / f"{name}.json"), "look"]
        srun = worker_steps.start(part, command, folder / name, slurmkit.clean_env(), "/job")
        try:
            assert srun.wait(30) == 0, (folder / name).read_text()
        except subprocess.TimeoutExpired:
            srun.terminate()
            raise
    return [json.loads(path.read_text()) for path in folder.glob("*.json")]


def measure(folder, way):
    if not (job := slurmkit.allocation()):
        slurmkit.Executor(where="allocation")
    own = slurmkit.job(job.job_id)
    components = [other for other in slurmkit.jobs() if other.answers_to(str(own.het_job_id or own.job_id))]
    granted = [(node, has.memory_bytes >> 20, has.gres) for one in components for node, has in one.layout.items()]
    workers = {"pool": in_pool, "steps": in_steps}[way](folder, worker_steps.parts_of(job, os.environ))
    return {"cpus": job.nodes, "granted": granted, "workers": workers}


def main(report, way):
    if way == "look":
        report.write_text(json.dumps(look()))
        return
    folder = Path(f"{report}.d")
    try:
        folder.mkdir()
    except FileExistsError:  # another rank was first
        return
    try:
        result = measure(folder, way)
    except Exception:
        result = {"error": traceback.format_exc()}
    (folder / "report").write_text(json.dumps(result))
    (folder / "report").rename(report)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
