"""`slurmkit usage` and the plugin's report beside reportseff, on the lab's real Slurm. Exits 1 if a goal is missed.

python -m benchmarks.usage [accuracy | array | report]...
"""

import base64
import json
import statistics
import sys
from pathlib import Path

from benchmarks.goals import report
from benchmarks.spread import spread
from slurmkit.notation.sizes import MIB
from tests.cluster import harness, monitoring, sized_jobs
from tests.cluster.sized_jobs import JOBS, plugins_report, submit, traps_report, usage_of, wait_for_ends

VERSION = "24.11"
INSTALL_PEER = "/opt/venv/bin/pip install -q --target /job/peers reportseff && tar -czf peers.tar peers"
REPORTSEFF = "env PYTHONPATH=/tmp/peers /tmp/peers/bin/reportseff --no-color --parsable"

TASKS, ARRAY_ROUNDS = 10_000, 31
SAMPLING = "printf '%s\\n' JobAcctGatherType=jobacct_gather/linux JobAcctGatherFrequency=1 >>/etc/slurm/slurm.conf"
FIRST_TASK = """sbatch -W -o /dev/null --array=0 --mem=4G -t60 --wrap 'srun sleep 3'
until [[ $(sacct -n -o State | grep -c COMPLETED) == 3 ]]; do sleep 0.5; done"""
# One real task, with its batch step and an srun, is copied into tasks that differ in time, CPU time and memory.
FILL = f"""mariadb slurm_acct_db <<'SQL'
create temporary table jobs select job.*, seq from lab_job_table job, seq_1_to_{TASKS - 1};
update jobs set job_db_inx = seq + 1000, id_job = seq + 1, id_array_task = seq, time_start = time_end - 60 - seq % 997;
create temporary table steps select step.*, seq from lab_step_table step, seq_1_to_{TASKS - 1};
update steps set job_db_inx = seq + 1000, time_start = time_end - 60 - seq % 997;
update steps set user_sec = 30 + seq % 991, user_usec = seq * 97,
  tres_usage_in_max = concat('1=', 30000 + seq * 97, ',2=', 100000000 + seq * 102400) where id_step = 0;
update steps set tres_usage_in_min = tres_usage_in_max, tres_usage_in_tot = tres_usage_in_max where id_step = 0;
alter table jobs drop column seq;
alter table steps drop column seq;
insert into lab_job_table select * from jobs;
insert into lab_step_table select * from steps;
SQL"""
GIVE_OUTPUTS = f"""mariadb slurm_acct_db -e "update lab_job_table set std_out = '/tmp/out-%A_%a'"
for task in $(seq 0 {TASKS - 1}); do printf 'step %d: loss 0.0012, error 3e-3\\n' {{1..100}} >/tmp/out-1_$task; done"""
TIME = """import json, resource, subprocess, sys, time
began = time.perf_counter()
done = subprocess.run(sys.argv[1:], capture_output=True, check=True)
seconds, most = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(json.dumps([seconds, most / 1024, done.stdout.count(b"COMPLETED")]))"""

TIMED_JOBS = {"wide": 50, "cgroup1": 10, "cgroup2": 10}
IN_TURNS = """for _ in $(seq {count}); do for skip in none report; do
  SLURMKIT_POLICY_SKIP=$skip sbatch --parsable -o %j.out --wrap true
  sleep 0.3
  while pgrep -f 'slurmstepd: .[0-9]' >/dev/null || [[ $(squeue -h) ]]; do sleep 1; done
done; done"""
TIMERS = f"""for name in before after; do
cc -shared -fPIC -o /etc/slurm/$name.so -xc - <<C
{Path(__file__).with_name("report_timer.c").read_text().replace("NAME", "$name")}C
done
sed -i -e '1i optional /etc/slurm/before.so' -e '$a optional /etc/slurm/after.so' /etc/slurm/plugstack.conf"""


def install_peer(cluster):
    harness.run_without_cluster(VERSION, cluster.folder, INSTALL_PEER)
    cluster.run("tar -C /tmp -xzf peers.tar", user="root", timeout=600)


def cell(figures):
    memory, seconds = figures["peak_memory_bytes"], figures["cpu_seconds"]
    return f"{'-' if memory is None else round(memory / MIB)}, {'-' if seconds is None else round(seconds)}"


def reportseffs_figures(cluster, job_id):
    """It prints percentages of the grant, which is the same on each node."""
    printed = cluster.run(f"{REPORTSEFF} --format=CPUEff,MemEff {job_id}", timeout=300).stdout
    shares = [None if "-" in word else float(word.strip("% ")) / 100 for word in printed.splitlines()[1].split("|")[:2]]
    granted = usage_of(cluster, job_id)
    return {
        "cpu_seconds": shares[0] and shares[0] * granted["cpus"] * granted["elapsed_seconds"],
        "peak_memory_bytes": shares[1] and shares[1] * granted["memory_bytes"],
    }


def print_accuracy(cluster, plain, trapped):
    """`plain` and `trapped` give each job's id, without the trap and with it."""
    print(f"{cluster.kind}: MiB, CPU seconds | true | plugin | trap | accounting | reportseff")
    for name, job in JOBS.items():
        true = {"peak_memory_bytes": job.mib * MIB, "cpu_seconds": job.cpu_seconds}
        ours = plugins_report(cluster, plain[name]), traps_report(cluster, trapped[name])
        recorded = usage_of(cluster, plain[name]), reportseffs_figures(cluster, plain[name])
        print(" | ".join([name, *map(cell, (true, *ours, *recorded))]), flush=True)


def accuracy():
    for kind in ("cgroup1", "cgroup2"):
        with sized_jobs.start_vm(VERSION, kind, accounting=True) as cluster:
            install_peer(cluster)
            plain = submit(cluster, JOBS)
            wait_for_ends(cluster)
            trapped = submit(cluster, JOBS, sized_jobs.TRAP)
            wait_for_ends(cluster)
            print_accuracy(cluster, plain, trapped)
    return []


def beside_reportseff(cluster, lines, label=""):
    commands = {"reportseff": f"{REPORTSEFF} 1", **{line: f"{line} 1" for line in lines}}
    rounds = [
        {
            name: json.loads(cluster.run(f"python time_it.py {line}", user="root").stdout)
            for name, line in commands.items()
        }
        for _ in range(ARRAY_ROUNDS)
    ]
    assert all(rounds[0][name][2] >= TASKS for name in commands if name != "slurmkit usage"), rounds[0]
    goals = []
    for name in commands:
        seconds, mb, _ = zip(*(one[name] for one in rounds))
        ratios = [one[name][0] / one["reportseff"][0] for one in rounds]
        print(f"{name + label:32}{spread(seconds):22} s {max(mb):5.0f} MB   ratio {spread(ratios)}", flush=True)
        goals.append((f"of reportseff's time for {name}{label}", statistics.median(ratios), 1))
    return goals[1:]


def array():
    with harness.start(VERSION, "wide", SAMPLING) as cluster:
        install_peer(cluster)
        cluster.run(f"{harness.ACCOUNTING}\n{FIRST_TASK}\n{FILL}", user="root", timeout=600)
        assert usage_of(cluster, 1, user="root")["spread"]["peak_memory_bytes"]["jobs"] == TASKS
        cluster.write("time_it.py", TIME)
        goals = beside_reportseff(cluster, ["slurmkit usage --all", "slurmkit usage --json", "slurmkit usage"])
        cluster.run(f"set -e; {GIVE_OUTPUTS}", user="root")
        return goals + beside_reportseff(cluster, ["slurmkit usage"], ", with outputs")


def time_ends(cluster, count):
    """With the report and without, in turns: ms in slurmkit's hook, and from the script's end to slurmstepd's."""
    ids = cluster.run(IN_TURNS.format(count=count), timeout=1800).stdout.split()
    assert ["slurmkit: Job" in sized_jobs.output_of(cluster, job_id) for job_id in ids] == [True, False] * count
    logged = map(str.split, cluster.run("cat /tmp/hooks.log", user="root").stdout.splitlines())
    hooks = {(job_id, name): (int(task) / 1000, int(step) / 1000) for job_id, name, task, step in logged}
    return [[later - hooks[job_id, "before"][0] for later in hooks[job_id, "after"]] for job_id in ids]


def report_cost():
    with harness.start(VERSION, "wide", f"{sized_jobs.BUILD}\n{TIMERS}") as builder:
        builder.run("cd /etc/slurm; tar -czf /job/built plugstack.conf *.so", user="root")
        built = base64.b64encode((builder.folder / "built").read_bytes()).decode()
    goals = []
    for kind, count in TIMED_JOBS.items():
        with monitoring.start(VERSION, kind, f"base64 -d <<<{built} | tar -C /etc/slurm -xzf -") as cluster:
            times = time_ends(cluster, count)
        (hook, end), (hook_without, end_without) = zip(*times[::2]), zip(*times[1::2])
        print(f"{kind}: hook {spread(hook)}, without {spread(hook_without)} ms")
        print(f"{kind}: whole end {spread(end)}, without {spread(end_without)} ms", flush=True)
        if kind == "wide":  # the emulator's times are no real node's
            goals.append(("ms added to a job's end", statistics.median(hook) - statistics.median(hook_without), 5))
    return goals


PARTS = {"accuracy": accuracy, "array": array, "report": report_cost}

if __name__ == "__main__":
    sys.exit(report(*(goal for name in sys.argv[1:] or PARTS for goal in PARTS[name]())))
