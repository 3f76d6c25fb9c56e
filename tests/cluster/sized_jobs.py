"""Jobs whose true use is known, on a cluster with the plugin's report, and what slurmkit says of them."""

import base64
import contextlib
import json
import re
from pathlib import Path
from typing import NamedTuple

from slurmkit.notation.sizes import MIB, parse_slurm_memory
from slurmkit.notation.times import parse_duration
from tests.cluster import harness, monitoring
from tests.usage.test_gpus import STAND_IN

GPU_STATE = "/job/gpus"
KNOWN_SIZE = f"""cc -O1 -o /usr/local/bin/known_size -xc - <<'C'
{Path(__file__).with_name("known_size.c").read_text()}C"""
NVML = f"""cc -shared -fPIC -DSTATE='"{GPU_STATE}"' -o /usr/lib/libnvidia-ml.so.1 -xc - <<'C'
{STAND_IN.read_text()}C"""
BUILD = f"""printf '[spank]\\nreport = true\\n' >/etc/slurm/slurmkit.toml
CFLAGS='-Wall -Wextra -Werror' slurmkit spank install
{KNOWN_SIZE}
{NVML}"""
BUILT = "etc/slurm/plugstack.conf etc/slurm/slurmkit-spank.so usr/local/bin/known_size usr/lib/libnvidia-ml.so.1"
TRAP = "trap 'slurmkit usage --exit-status $? --json >$SLURM_JOB_ID.json' EXIT"
# The VM's own files are in memory, and only those of its root have a page cache.
READ_FILES = "cat $(</job/large_files) | head -c 400M >/dev/null"
BURN = 25
SAMPLING = "echo JobAcctGatherFrequency=5 >>/etc/slurm/slurm.conf"


class SizedJob(NamedTuple):
    options: str
    body: str
    mib: int  # on its fullest node
    cpu_seconds: int | None = None
    state: str = "COMPLETED"
    nodes: int = 1


JOBS = {
    "one task": SizedJob("-c4 --mem=1500 -t30", f"known_size 400 {BURN} 45", 400, BURN),
    "many tasks": SizedJob("-N1 -n4 --mem=1500 -t30", f"srun known_size 100 {BURN} 45", 400, 4 * BURN),
    "two nodes": SizedJob(
        "-N2 --ntasks-per-node=2 --mem=1000 -t30", f"srun known_size 200 {BURN} 45", 400, 4 * BURN, nodes=2
    ),
    "a large file read": SizedJob("--mem=1500 -t30", f"{READ_FILES}\nknown_size 400 0 10\nknown_size 0 0 20", 400),
    "killed for memory": SizedJob("--mem=200 -t30", "known_size 400 0 45", 200, state="OUT_OF_MEMORY"),
    "out of time": SizedJob("--mem=500 -t1", f"known_size 300 {BURN} 45\nsleep 900", 300, BURN, "TIMEOUT"),
}


@contextlib.contextmanager
def start_vm(version, kind, *, accounting=False, setup=""):
    """The emulator would take minutes to compile, so a cluster in namespaces does."""
    with harness.start(version, "wide", BUILD) as builder:
        builder.run(f"tar -C / -czf /job/built {BUILT}", user="root")
        large = builder.run("find /usr/lib /usr/libexec /opt/venv -size +4M -type f -perm -o=r", user="root").stdout
        built = base64.b64encode((builder.folder / "built").read_bytes()).decode()
    with monitoring.start(version, kind, f"base64 -d <<<{built} | tar -C / -xzf -\n{SAMPLING}\n{setup}") as cluster:
        cluster.write("large_files", large)
        if accounting:
            cluster.run(harness.ACCOUNTING, user="root", timeout=900)
        yield cluster


def submit(cluster, jobs, first_line="", more_options=None):
    """{name: job id}. Each job writes ID.out."""
    lines = []
    for name, job in jobs.items():
        script = cluster.write(
            f"{name.replace(' ', '_')}.{len(first_line)}.sh", f"#!/bin/bash\n{first_line}\n{job.body}\n"
        )
        more = " ".join(f"--{option}={value}" for option, value in (more_options or {}).get(name, {}).items())
        lines.append(f"sbatch --parsable -o %j.out {job.options} {more} {script}")
    return dict(zip(jobs, map(int, cluster.run("\n".join(lines), timeout=300).stdout.split())))


def start_again(scenes, name):
    """Spare a job that requeues itself the two minutes for which Slurm would keep it waiting."""
    scenes.wait_until(name, "PENDING BeginTime")
    scenes.as_root(f"scontrol update job={{{name}}} StartTime=now+2")


def wait_for_ends(cluster):
    """{job id: (state, seconds)}, by the controller."""
    pause = 0.5 if cluster.kind == "wide" else 4
    script = f"while [[ $(squeue -h -t PD,CF,R,CG -o %r | grep -v Held) ]]; do sleep {pause}; done"
    listed = cluster.run(f"{script}; squeue -h -t all -o '%A %T %M'", timeout=900).stdout
    return {
        int(job): (state, parse_duration(time).total_seconds())
        for job, state, time in map(str.split, listed.splitlines())
    }


def output_of(cluster, job_id):
    return (cluster.folder / f"{job_id}.out").read_text()


def plugins_report(cluster, job_id):
    """Under the keys of `slurmkit usage --json`."""
    text = output_of(cluster, job_id)
    memory = re.search(r"^slurmkit:   memory  (\S+ [MG]iB)", text, re.M)
    return {
        "cpu_seconds": float(re.search(r"(\S+) CPU seconds", text)[1]),
        "peak_memory_bytes": memory and parse_slurm_memory(memory[1]),
        "elapsed_seconds": parse_duration(re.search(r"^slurmkit:   time +([\d:]+)", text, re.M)[1]).total_seconds(),
        "suggest": dict(re.findall(r"^slurmkit:   #SBATCH --(\S+)=(\S+)$", text, re.M)),
    }


def has_traps_report(cluster, job_id):
    path = cluster.folder / f"{job_id}.json"
    return path.exists() and path.stat().st_size > 0


def traps_report(cluster, job_id):
    return json.loads((cluster.folder / f"{job_id}.json").read_text())


def usage_of(cluster, *words, user="user1"):
    return json.loads(cluster.run(f"slurmkit usage --json {' '.join(map(str, words))}", user=user, timeout=300).stdout)


def peak_mib(report):
    return report["peak_memory_bytes"] / MIB
