"""What 20 rules cost the controller, on real Slurm with 10,000 jobs queued. Needs the lab: python -m benchmarks.enforce

A library client times submissions in turns, with an empty job_submit.lua and with slurmkit's. Each names a reservation
that does not exist, so Slurm refuses it after the rules have run, and the queue stays as it is. Exits 1 if the rules
add more than 0.2 ms, or if the controller grows by more than 1 MB over 100,000 submissions.
"""

import json
import sys

from benchmarks.twenty_rules import TWENTY_RULES
from tests.cluster import enforcing, harness

MOST_MS, MOST_MB = 0.2, 1
SETUP = "echo MaxJobCount=20000 >>/etc/slurm/slurm.conf"
MEASURE = r"""
import json, os, shutil, statistics, subprocess, sys, time
LIVE, ROUNDS, TIMES = "/etc/slurm/job_submit.lua", 15, 300
REQUESTS = {
    "plain": "num_tasks=1 cpus_per_task=2 time_limit=5",
    "routed": f"num_tasks=1 cpus_per_task=2 time_limit=5 tres_per_job={sys.argv[1]}gpu:1",  # a rule sets two options
}
shutil.copy(LIVE, "/tmp/rules")
open("/tmp/empty", "w").write("function slurm_job_submit() return 0 end function slurm_job_modify() return 0 end")
stamp = int(os.stat(LIVE).st_mtime)

def load(name):
    global stamp
    shutil.copy(f"/tmp/{name}", LIVE)
    stamp += 1
    os.utime(LIVE, (stamp, stamp))

def submit(request, times, reservation="reservation=none"):
    argv = ["submit", "#!/bin/sh", f"times={times}", *f"{reservation} {request}".split()]
    began = time.perf_counter()
    done = subprocess.run(argv, user="user1", group="user1", env={"PATH": os.environ["PATH"]}, capture_output=True)
    assert bool(reservation) == (b"reservation" in done.stderr), done.stderr[-300:]
    return (time.perf_counter() - began) * 1e3 / times

def megabytes():
    pid = open("/run/slurmctld.pid").read().strip()
    return int(open(f"/proc/{pid}/statm").read().split()[1]) * 4096 / 1e6

def timed(name, request):
    load(name)
    submit(request, 5)
    return submit(request, TIMES)

os.remove(LIVE); load("empty")
submit("", 10_000, reservation="")
results = {}
for kind, request in REQUESTS.items():
    rounds = [(timed("empty", request), timed("rules", request)) for _ in range(ROUNDS)]
    results[kind] = [statistics.median(empty for empty, _ in rounds), statistics.median(b - a for a, b in rounds)]
submit(REQUESTS["routed"], 5_000)
before = megabytes()
for request in REQUESTS.values():
    submit(request, 50_000)
print(json.dumps([results, before, megabytes() - before]))
"""


def main():
    missed = False
    print("Slurm   request   empty script, ms   20 rules add, ms   controller, MB   it grows by, MB")
    for version in sys.argv[1:] or harness.VERSIONS:
        with enforcing.start(version, SETUP) as cluster:
            enforcing.build_library_client(cluster)
            enforcing.install(cluster, TWENTY_RULES)
            prefix = enforcing.gres_prefix(version)
            command = f"python {cluster.write('measure.py', MEASURE)} '{prefix}'"
            results, size, growth = json.loads(cluster.run(command, user="root", timeout=1200).stdout)
        for kind, (empty, added) in results.items():
            print(f"{version}   {kind:8}{empty:18.2f}{added:19.3f}{size:17.0f}{growth:18.1f}", flush=True)
            missed |= added > MOST_MS or growth > MOST_MB
    return missed


if __name__ == "__main__":
    sys.exit(main())
