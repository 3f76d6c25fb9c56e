"""Requeues that really happen, explained from the logs that Slurm wrote at its default level."""

import json
import re

import pytest

from tests.cluster import harness
from tests.diagnose.requeue.scenes import FIXTURES, VERDICTS, verdict_of

pytestmark = [pytest.mark.cluster, pytest.mark.releases("20.11")]

PREEMPTION = """cat >>/etc/slurm/slurm.conf <<CONF
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=urgent Nodes=n[1-4] PriorityTier=10
KillWait=1
CONF"""
SETUP = rf"""{harness.VM_HARDWARE}
{PREEMPTION}
sed -i 's/Nodes=ALL/Nodes=n[1-4]/' /etc/slurm/slurm.conf
cat >>/etc/slurm/slurm.conf <<CONF
Prolog=/job/prolog
RequeueExit=42
BatchStartTimeout=1
NodeName=n5 NodeAddr=127.0.0.1 Port=17005 State=CLOUD RealMemory=1000
PartitionName=cloud Nodes=n5 Hidden=YES
ResumeProgram=/bin/true
SuspendProgram=/bin/true
ResumeTimeout=5
SuspendTime=3600
CONF
printf '#!/bin/sh\n! rm /job/fail-$SLURMD_NODENAME 2>/dev/null\n' >/job/prolog
chmod +x /job/prolog"""


@pytest.fixture(scope="module", params=harness.VERSIONS)
def staged(request):
    """The cluster after every scene, and each scene's job."""
    with harness.start(request.param, "wide", SETUP) as cluster:
        script = (harness.CHECKOUT / "tests/cluster/requeue_scenes.sh").read_text()
        done = cluster.run(script, user="root", timeout=600)
        jobs = dict(line.split() for line in done.stdout.splitlines())
        if request.config.getoption("--record"):
            record(cluster, jobs)
        assert set(jobs) == set(VERDICTS), done.stderr
        yield cluster, jobs


def record(cluster, jobs):
    folder = FIXTURES / cluster.version
    folder.mkdir(exist_ok=True)
    (folder / "jobs.json").write_text(json.dumps(jobs, sort_keys=True) + "\n")
    for name in cluster.run("cd /var/log/slurm; ls *.log", user="root").stdout.split():
        lines = cluster.run(f"cat /var/log/slurm/{name}", user="root").stdout.splitlines(keepends=True)
        kept = [line for line in lines if re.search(r"Job|JOB|job|\.batch|[Nn]odes? n", line) and "Invalid" not in line]
        (folder / name).write_text("".join(kept))


def why(cluster, arguments, user="root"):
    return json.loads(cluster.run(f"slurmkit why --json {arguments}", user=user).stdout)


def test_each_cause(staged):
    cluster, jobs = staged
    assert {scene: verdict_of(why(cluster, job)) for scene, job in jobs.items()} == VERDICTS


def test_all_requeues_are_grouped_from_rotated_logs_too(staged):
    cluster, _ = staged
    cluster.run("cd /var/log/slurm; gzip <slurmctld.log >slurmctld.log.1.gz; : >slurmctld.log", user="root")
    groups = why(cluster, "--since 1h")["groups"]
    assert {(group["cause"], group["node"]) for group in groups} == {verdict[:2] for verdict in VERDICTS.values()}
    assert groups[0]["node"] == "n2" and why(cluster, "--since 2099-01-01")["groups"] == []


def test_guard_stops_the_abandoned_copy(staged):
    cluster, jobs = staged
    printed = (cluster.folder / f"out-{jobs['carried-on']}").read_text()
    assert re.findall(r"^(?:before|after) \d", printed, re.M) == ["before 0", "after 1"]


ASK = "python -c 'import slurmkit; print(slurmkit.superseded())'"


def restart_the_next_requeued_job_soon(cluster):
    waiting = "squeue -h -t pd -o %i,%r | grep BeginTime"
    hurry = f"until job=$({waiting}); do sleep 0.5; done; sleep 2; scontrol update jobid=${{job%,*}} starttime=now"
    cluster.run(f"({hurry}) >/dev/null 2>&1 &", user="root")


def test_a_step_tells_its_run_by_its_sluid():
    body = f"""if [[ -z $SLURM_RESTART_COUNT ]]; then
          echo $SLURM_JOB_SLUID >first; scontrol requeue $SLURM_JOB_ID; sleep 600
        fi
        srun {ASK}; srun env SLURM_JOB_SLUID=$(cat first) {ASK}"""
    with harness.start("26.05", "wide") as cluster:
        restart_the_next_requeued_job_soon(cluster)
        assert cluster.job("sbatch", body).splitlines()[-2:] == ["False", "True"]


def test_guard_never_stops_a_healthy_job(staged):
    cluster, _ = staged
    child = f'sbatch -Q -J "x|PENDING" -o "$OUT" --open-mode=append -N2 --wrap "{ASK}; srun -N2 {ASK}"'
    body = f"""if [[ -z $SLURM_RESTART_COUNT ]]; then
          scontrol requeue $SLURM_JOB_ID; sleep 600
        fi
        {ASK}; env -u SLURM_RESTART_COUNT {ASK}; SLURM_CONF=/dev/null {ASK}
        bash /job/examples/guarded.sbatch
        {child}"""
    restart_the_next_requeued_job_soon(cluster)
    printed = [line for line in cluster.job("sbatch", body, timeout=300).splitlines() if "error" not in line]
    assert [line for line in printed if "CANCELLED" not in line] == [
        *("False", "False", "None", "working, after 1 restarts"),
        *["False"] * 3,
    ]
    assert cluster.run(ASK).stdout == "None\n"


THREE_REQUEUES = r"""set -e
as_user() { runuser -u user1 -- "$@"; }
job=$(as_user sbatch --parsable -J 'a|b' -w n1 --exclusive --open-mode=append --wrap 'echo running; sleep 600')
run() {
  until [[ $(grep -cs running slurm-$job.out) == $1 ]]; do
    waiting=$(squeue -h -t pd -j $job)
    sleep 2 # a launch in the second in which the credential was revoked is refused
    scontrol update nodename=n1 state=resume || true
    [[ -z $waiting ]] || scontrol update jobid=$job starttime=now || true
  done 2>/dev/null
  sleep 3
}
run 1; scontrol update nodename=n1 state=down reason=test
run 2; as_user sbatch -Q -o /dev/null -p urgent -w n1 --wrap true
run 3; scontrol requeue $job
run 4; scancel $job
until [[ $(sacct -nXD -j $job -o state | tail -1) == *CANCELLED* ]]; do sleep 0.5; done
echo $job
"""


def test_a_user_who_cannot_read_the_logs_gets_accountings_answer():
    with harness.start(harness.WITH_ACCOUNTING, "wide", PREEMPTION) as cluster:
        cluster.run(harness.ACCOUNTING, user="root", timeout=600)
        job = cluster.run(THREE_REQUEUES, user="root", timeout=600).stdout.strip()
        report = why(cluster, job, user="user1")
        assert (report["source"], report["job_id"]) == ("accounting", int(job))
        found = [(one["cause"], one["node"], one["script_ran"], one["ran_after_requeue"]) for one in report["requeues"]]
        assert found == [(cause, "n1", True, None) for cause in ("node_failure", "preempted", "not_logged")]
        assert re.search("Permission denied.*Without the daemons' logs", " ".join(report["notes"]))
        assert [one["cause"] for one in why(cluster, job)["requeues"]] == [cause for cause, *_ in found]

        cluster.run("pkill slurmdbd; while pgrep slurmdbd; do sleep 0.2; done", user="root")
        assert [one["cause"] for one in why(cluster, job, user="user1")["requeues"]] == [cause for cause, *_ in found]
        missing = cluster.run("slurmkit why 999", check=False)
        assert (
            missing.returncode == 2 and "job 999 is not in the queue, and accounting does not answer" in missing.stderr
        )
