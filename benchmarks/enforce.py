"""What 20 rules cost the controller, on real Slurm with 10,000 jobs queued. Needs the lab: python -m benchmarks.enforce

A library client submits the same jobs to an empty script and to slurmkit's. Each job is refused after the rules have
run, so the queue stays as it is. Exits 1 if the rules add more than 0.2 ms, or if memory grows with them.

For the time, a wrapper around the hook adds up its CPU time, and Slurm refuses the job for its reservation.

For the memory, the wrapper refuses the job itself. From 24.05, Slurm keeps the record of a job that it refused for its
reservation until its next purge, so slurmctld's size would show how many jobs came in a minute, with any script.
"""

import itertools
import statistics
import sys

from benchmarks.twenty_rules import TWENTY_RULES
from tests.cluster import enforcing

MOST_MS, MOST_LUA_KB, ROUNDS = 0.2, 50, 7
MOST_MB = 5  # beyond the empty script's growth, for the freed blocks that glibc keeps for each of slurmctld's threads
EMPTY = "function slurm_job_submit() return 0 end function slurm_job_modify() return 0 end"
# It answers a job named "report" with the mean time since the last report, and with Lua's memory.
WRAPPER = """
local hook, seconds, calls = slurm_job_submit, 0, 0
function slurm_job_submit(job, ...)
  local name = job.name
  if name == "report" then
    collectgarbage()
    slurm.log_user("report %f %f", seconds * 1000 / calls, collectgarbage("count"))
    seconds, calls = 0, 0
    return slurm.ERROR
  end
  local began = os.clock()
  local status = hook(job, ...)
  seconds, calls = seconds + os.clock() - began, calls + 1
  return name == "refuse" and slurm.ERROR or status
end
"""
PLAIN = "reservation=none num_tasks=1 cpus_per_task=2 time_limit=5"
STAMPS = itertools.count(100)


def load(cluster, name):
    live = "/etc/slurm/job_submit.lua"
    cluster.run(f"cp {name}.lua {live}; touch -d '{next(STAMPS)} minutes' {live}", user="root")


def submit(cluster, request, times):
    """Returns the ms of each in the hook, and then Lua's kB and the controller's MB."""
    script = f"""env -i A=1 /usr/local/bin/submit '#!/bin/sh' times={times} {request} 2>/dev/null
    {enforcing.NO_FILTER} sbatch -J report --wrap true 2>&1 | grep -o 'report .*'
    ps -o rss= -p $(</run/slurmctld.pid)"""
    _, ms, kb, rss = cluster.run(script, timeout=1200).stdout.split()
    return float(ms), float(kb), int(rss) / 1024


def timed(cluster, name, request):
    load(cluster, name)
    submit(cluster, request, 5)
    return submit(cluster, request, 300)[0]


def growth(cluster, name, requests):
    """Prints and returns by how much Lua's kB and the controller's MB grow over 100,000 submissions."""
    load(cluster, name)
    sizes = []
    for times in (5_000, 100_000):  # slurmctld's threads and Lua's collector take their memory during the first
        for request in requests:
            _, kb, mb = submit(cluster, f"{request} name=refuse", times // len(requests))
        sizes.append((kb, mb))
    (kb, mb), (later_kb, later_mb) = sizes
    print(f"{cluster.version}: over 100,000 with {name}.lua, Lua goes from {kb:.0f} to {later_kb:.0f} kB,", end=" ")
    print(f"and slurmctld from {mb:.1f} to {later_mb:.1f} MB", flush=True)
    return later_kb - kb, later_mb - mb


def main():
    missed = False
    for version in sys.argv[1:] or ["24.11"]:
        with enforcing.start(version, "echo MaxJobCount=20000 >>/etc/slurm/slurm.conf") as cluster:
            enforcing.build_library_client(cluster)
            enforcing.install(cluster, TWENTY_RULES)
            ours = cluster.run("cat /etc/slurm/job_submit.lua").stdout.replace("\nreturn load_hooks(", "\nload_hooks(")
            cluster.write("rules.lua", ours + WRAPPER)
            cluster.write("empty.lua", EMPTY + WRAPPER)
            load(cluster, "empty")
            submit(cluster, "", 10_000)
            routed = f"{PLAIN} tres_per_job={enforcing.gres_prefix(version)}gpu:1"  # a rule sets two options
            # Memory comes first, since a leak could hide in the room that the timed jobs' records leave free.
            _, empty_mb = growth(cluster, "empty", (PLAIN, routed))
            kb, mb = growth(cluster, "rules", (PLAIN, routed))
            missed |= kb > MOST_LUA_KB or mb - empty_mb > MOST_MB
            for kind, request in (("plain", PLAIN), ("routed", routed)):
                rounds = [timed(cluster, "rules", request) - timed(cluster, "empty", request) for _ in range(ROUNDS)]
                print(f"{version}: 20 rules add {statistics.median(rounds):.2f} ms to a {kind} submission", flush=True)
                missed |= statistics.median(rounds) > MOST_MS
    return missed


if __name__ == "__main__":
    sys.exit(main())
