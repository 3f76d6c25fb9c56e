"""What 20 rules cost the controller, on real Slurm with 10,000 jobs queued. Needs the lab: python -m benchmarks.enforce

A library client submits jobs that name a reservation which does not exist. Slurm refuses them after the rules have run,
so the queue stays as it is. A wrapper around the hook adds up its CPU time, in turns for an empty script and for
slurmkit's. Exits 1 if the rules add more than 0.2 ms, or if Lua's memory grows over 100,000 submissions.
"""

import itertools
import statistics
import sys

from benchmarks.twenty_rules import TWENTY_RULES
from tests.cluster import enforcing

MOST_MS, MOST_KB, ROUNDS = 0.2, 50, 7
EMPTY = "function slurm_job_submit() return 0 end function slurm_job_modify() return 0 end"
# It answers a job named "report" with the mean time since the last report, and with Lua's memory.
WRAPPER = """
local hook, seconds, calls = slurm_job_submit, 0, 0
function slurm_job_submit(job, ...)
  if job.name == "report" then
    collectgarbage()
    slurm.log_user("report %f %f", seconds * 1000 / calls, collectgarbage("count"))
    seconds, calls = 0, 0
    return slurm.ERROR
  end
  local began = os.clock()
  local status = hook(job, ...)
  seconds, calls = seconds + os.clock() - began, calls + 1
  return status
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
            for kind, request in (("plain", PLAIN), ("routed", routed)):
                rounds = [timed(cluster, "rules", request) - timed(cluster, "empty", request) for _ in range(ROUNDS)]
                print(f"{version}: 20 rules add {statistics.median(rounds):.2f} ms to a {kind} submission", flush=True)
                missed |= statistics.median(rounds) > MOST_MS
            # slurmctld's threads take their memory during these, with any script.
            submit(cluster, PLAIN, 25_000)
            load(cluster, "rules")
            _, kb, mb = submit(cluster, routed, 5_000)
            submit(cluster, PLAIN, 50_000)
            _, later_kb, later_mb = submit(cluster, routed, 50_000)
            print(f"{version}: over 100,000 more, Lua goes from {kb:.0f} to {later_kb:.0f} kB,", end=" ")
            print(f"and slurmctld from {mb:.0f} to {later_mb:.0f} MB", flush=True)
            load(cluster, "empty")
            last_mb = submit(cluster, PLAIN, 50_000)[2]
            print(f"{version}: over 50,000 more with the empty script, it goes on to {last_mb:.0f} MB")
            missed |= later_kb - kb > MOST_KB
    return missed


if __name__ == "__main__":
    sys.exit(main())
