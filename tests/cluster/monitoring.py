"""Jobs for the monitor to look at, and ways of looking."""

import json
import re
import shlex
import time

from hostlist import expand_hostlist

from tests.cluster import harness

# It waits until `release` lets it go, so that setting a scene does not compete with it.
SPIN = "#!/bin/bash\ntouch /tmp/spinners/$$\nkill -STOP $$\nwhile :; do :; done\n"
# A login node that is another machine: it sees neither the nodes' processes nor their cgroups and sockets.
AFAR = """#!/bin/bash
exec unshare --pid --fork --mount-proc bash -c '
  mount -t tmpfs tmpfs /var/spool/slurm
  mount -t tmpfs tmpfs /sys/fs/cgroup
  setpriv --reuid=$0 --regid=$0 --init-groups env HOME=$(getent passwd $0 | cut -d: -f6) "$@"; exit' "$@"
"""
HIDEPID = """#!/bin/bash
exec unshare --mount bash -c 'mount -t proc -o hidepid=$0 proc /proc
  exec setpriv --reuid=$1 --regid=$1 --init-groups "${@:2}"' "$@"
"""
# The slurmkit command, held between loading and running until /tmp/go exists. It says when it has measured.
GATED = """#!/opt/venv/bin/python
import os, time
import slurmkit.cli.group, slurmkit.cli.top, slurmkit.cli.top_live, slurmkit.host.scan_twin
open(f"/tmp/loaded.{os.getpid()}", "w").close()
while not os.path.exists("/tmp/go"):
    time.sleep(0.5)
collector = slurmkit.cli.top.Collector
def finish(self, wait=collector.finish):
    wait(self)
    open(f"/tmp/looked.{os.getpid()}", "w").close()
collector.finish = finish
slurmkit.cli.main()
"""
PROGRAMS = {"spin": SPIN, "gated": GATED, "afar": AFAR, "hidepid": HIDEPID}

# The job of a well-known report: two servers in one job of one GPU, of which the second never starts.
ONE_GPU = "--nodes=1 --gpus-per-node=1 --cpus-per-gpu=6 --mem-per-gpu=500M"


def start(version, kind="wide", setup=""):
    return harness.start(version, kind, f"mkdir -m 1777 /tmp/spinners\n{setup}", programs=PROGRAMS)


def until(attempt, seconds=180):
    """The first true answer."""
    deadline = time.monotonic() + seconds
    while not (answer := attempt()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.3)
    return answer


def submit(cluster, options, body, user="user1"):
    script = cluster.write(f"scripts/{time.monotonic_ns()}", f"#!/bin/bash\n{body}\n")
    return int(cluster.run(f"sbatch --parsable -o /dev/null {options} {script}", user=user).stdout)


def allocate(cluster, options, user="user1"):
    """A job with no process at all."""
    return int(re.search(r"allocation (\d+)", cluster.run(f"salloc --no-shell {options}", user=user).stderr)[1])


def wait_for_steps(cluster, job_id, running, waiting=0):
    """Counts numbered steps."""

    def counts():
        shown = cluster.run(f"scontrol show step {job_id}", user="root", check=False).stdout
        return len(re.findall(r"^StepId=\S+\.\d", shown, re.M)), shown.count("State=PENDING")

    until(lambda: counts() == (running, waiting))


def wait_for_processes(cluster, name, count):
    """Their PIDs."""

    def found():
        pids = cluster.run(f"pgrep -x {shlex.quote(name)}", user="root", check=False).stdout.split()
        return len(pids) >= count and [*map(int, pids)]

    return until(found)


def wait_for_spinners(cluster, count):
    until(lambda: cluster.run("pgrep -c -r T -x spin", check=False).stdout.strip() == str(count))


def release(cluster, count):
    wait_for_spinners(cluster, count)
    cluster.run("kill -CONT $(ls /tmp/spinners)", user="root")


def clear(cluster):
    cluster.run("kill -9 $(ls /tmp/spinners); rm -f /tmp/spinners/*; scancel -p batch", user="root", check=False)
    until(lambda: not cluster.run("squeue -h", user="root").stdout)


def report(cluster, command, user="user1"):
    done = cluster.run(f"{command} --json", user=user, check=False, timeout=900)
    assert done.returncode in (0, 1) and "Traceback" not in done.stderr, done.stderr
    return json.loads(done.stdout) | {"status": done.returncode, "stderr": done.stderr}


def rows(top):
    return {(row["job_id"], row["node"]): row for row in top["jobs"]}


def kinds(row):
    return {finding["kind"] for finding in row["findings"]}


def numbers(cpu_list):
    return [int(number) for number in expand_hostlist(f"[{cpu_list.strip()}]")]


def cpu_ids_in(shown):
    lines = re.findall(r"^     Nodes=(\S+) CPU_IDs=(\S+)", shown, re.M)
    return {node: numbers(ids) for nodes, ids in lines for node in expand_hostlist(nodes)}


def scontrol_cpu_ids(cluster, job_id):
    return cpu_ids_in(cluster.run(f"scontrol -d show job {job_id}", user="root").stdout)


def pids_in(listing, node):
    found = {}
    for pid, job_id, step in re.findall(r"^(\d+) +(\d+) +(\w+)", listing, re.M):
        found.setdefault((int(job_id), node), {})[int(pid)] = step
    return found


def slurms_pids(cluster, nodes):
    """{(job id, node): {PID: step}}, as slurmstepd has them."""
    found = {}
    for node in nodes:
        found |= pids_in(cluster.run(f"scontrol listpids '*' {node}", user="root", check=False).stdout, node)
    return found


def steps_of(row):
    return {pid: step["step"] for step in row["steps"] for pid in step["pids"]}


def hang_two_servers(cluster):
    """The report's script. From 22.05 its --overlap is enough, so there the script is as it was before that advice."""
    srun = "srun --resv-ports=1" + " --overlap" * (cluster.version == "20.11")
    body = f"{srun} sleep 900 &\nuntil squeue -hs -j $SLURM_JOB_ID | grep -q sleep; do sleep 1; done\n{srun} sleep 901"
    job_id = submit(cluster, ONE_GPU, body)
    wait_for_steps(cluster, job_id, running=1, waiting=1)
    return job_id


def assert_explains_two_servers(cluster, steps):
    (waiting,) = steps["waiting"]
    assert steps["status"] == 1 and waiting["command"][-2:] == ["sleep", "901"] and waiting["srun_host"].startswith("n")
    assert "sleep\x00901" in cluster.run(f"cat /proc/{waiting['srun_pid']}/cmdline").stdout
    assert "gpus" in waiting["short_of"] and waiting["held_by"] == ["0"]
    assert ("--gres=none" if cluster.version == "20.11" else "--overlap") in waiting["flags"]
    assert [step["gpus"] for step in steps["steps"] if step["step"] == "0"] == [1]
