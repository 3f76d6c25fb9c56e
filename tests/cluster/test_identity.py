"""A job is known by its cluster, its id and when it was submitted: two clusters, a federation and reused ids."""

import json
import re

import pytest

from tests.cluster import harness, monitoring

pytestmark = [pytest.mark.cluster, pytest.mark.slow]

SECOND_CLUSTER = (harness.LAB.parent / "second_cluster.sh").read_text()
SETUP = "printf '%s\\n' MinJobAge=2 JobAcctGatherType=jobacct_gather/linux >>/etc/slurm/slurm.conf"
ACCOUNTING = harness.ACCOUNTING.replace("DbdHost=localhost", "DbdHost=localhost MaxQueryTimeRange=2-00:00:00")
SLEEP = "'srun sleep 900'"


@pytest.fixture(scope="module")
def site():
    """On each cluster, job 1 has ended and job 2 runs. Only "other" has job 3, which is held."""
    with harness.start(harness.WITH_ACCOUNTING, "wide", SETUP) as cluster:
        cluster.run(ACCOUNTING + SECOND_CLUSTER, user="root", timeout=300)
        cluster.run(f"sbatch -J old -D /tmp --mem=8G --wrap true; sbatch -J here -D /tmp --wrap {SLEEP}", user="user2")
        cluster.run(f"""export SLURM_CLUSTERS=other
            sbatch -J failed --mem=1G --wrap 'exit 3'; sbatch -J there --wrap {SLEEP}; sbatch -J held -H --wrap true""")
        wait_for(cluster, "sacct -aLXnP -j 1,2,3 -o state | sort | xargs", "COMPLETED FAILED PENDING RUNNING RUNNING")
        wait_for(cluster, "squeue -M lab,other -h -t all -o %i | xargs", "^2 [23] [23]$")
        yield cluster


def wait_for(cluster, line, pattern):
    monitoring.until(lambda: re.search(pattern, cluster.run(line, user="root", check=False).stdout), 120)


def report(cluster, line, **options):
    return json.loads(cluster.run(f"{line} --json", **options).stdout)


def refusal(cluster, line):
    done = cluster.run(line, check=False)
    assert done.returncode == 2, done.stdout
    return " ".join(done.stderr.split())


@pytest.mark.parametrize("form", ["SLURM_CLUSTERS=other slurmkit {}", "SLURM_CLUSTERS=lab slurmkit {} -M OTHER"])
def test_each_command_reads_the_cluster_that_is_named(site, form):
    usage, why = report(site, form.format("usage 1")), report(site, form.format("why 1"))
    assert (usage["name"], usage["user"], usage["state"], usage["cluster"]) == ("failed", "user1", "FAILED", "other")
    assert (why["state"], why["cluster"]) == ("FAILED", "other") and "status 3" in why["verdict"]["summary"]
    running = report(site, form.format("usage 2"))
    assert (running["name"], [node["node"] for node in running["by_node"]]) == ("there", ["m1"])
    assert "Its processes have" in running["measured"]["memory"]
    assert "running on m1" in report(site, form.format("why 2"))["verdict"]["summary"]
    assert {node for step in report(site, form.format("steps 2"))["steps"] for node in step["nodes"]} == {"m1"}
    top = report(site, form.format("top 2 --window 0.2"), check=False)
    assert [(job["name"], job["node"]) for job in top["jobs"]] == [("there", "m1")]
    assert [job["name"] for job in report(site, form.format("usage --since 1h"))["jobs"]] == ["failed", "there"]
    assert report(site, form.format("policy replay --since 1h"))["jobs"] == 3


def test_this_machines_cluster_is_the_default_and_can_be_named(site):
    for option in ("", "-M lab"):
        usage = report(site, f"slurmkit usage 1 {option}")
        assert (usage["name"], usage["cluster"]) == ("old", None)


@pytest.mark.parametrize("names", ["lab,other", "all"])
def test_of_several_clusters_the_one_that_has_the_job_answers(site, names):
    variable = f"SLURM_CLUSTERS={names}"
    assert report(site, f"{variable} slurmkit why 3")["verdict"]["kind"] == "held"
    assert report(site, f"{variable} slurmkit usage 3")["name"] == "held"
    for command in ("why 1", "why 2", "usage 1", "usage 2", "steps 2"):
        assert "lab, other each have a job" in refusal(site, f"{variable} slurmkit {command}")
    both = report(site, f"{variable} slurmkit usage --since 1h --user user1,user2")["jobs"]
    assert [(job["cluster"], job["job_id"]) for job in both] == [(None, 1), (None, 2), ("other", 1), ("other", 2)]
    code = "import slurmkit; print([(job.cluster, job.name) for job in slurmkit.jobs()], slurmkit.job(3).name)"
    printed = site.run(f"{variable} python -c '{code}'").stdout
    assert printed == "[(None, 'here'), ('other', 'there'), ('other', 'held')] held\n"


@pytest.mark.parametrize("command", ["why 1", "usage 1", "usage --since 1h", "policy replay"])
def test_a_cluster_that_does_not_exist_is_named(site, command):
    assert "there is no cluster 'third'" in refusal(site, f"slurmkit {command} -M third")


def test_a_suggested_command_goes_to_the_jobs_cluster(site):
    (step,) = report(site, "slurmkit why -M other 3")["verdict"]["next_steps"]
    site.run(step.split("`")[1])
    wait_for(site, "sacct -M other -XnP -j 3 -o state", "COMPLETED")


def test_a_job_asks_its_own_cluster_about_itself(site):
    """The other cluster has a job of the same id, which is held."""
    code = "import slurmkit; print(slurmkit.superseded())"
    body = f"export SLURM_CLUSTERS=other; python -c '{code}'; slurmkit usage --json | grep '\"name\"'; slurmkit steps"
    body += "; slurmkit why $SLURM_JOB_ID"
    site.run("sbatch -W -o /dev/null --wrap true; sbatch -M other -H --wrap true")
    printed = site.job("sbatch -J own", body)
    assert printed.startswith('False\n  "name": "own",\n') and "4.batch" in printed
    assert "Job 4 is running on n" in printed
    ask = "slurmkit why $SLURM_JOB_ID; python -c 'import slurmkit; print(slurmkit.job(5).cluster)'"
    site.run("sbatch -H --wrap true")
    printed = site.run(
        f"salloc -Q -J ask -M other {site.write('ask.sh', f'#!/bin/bash{chr(10)}{ask}')}; scancel 5"
    ).stdout
    assert printed.startswith("Job 5 is running on m1") and printed.endswith("other\n")
    site.run("scancel -M other 4")


def test_a_long_period_is_read_within_the_sites_longest_query(site):
    """Job 1 is moved back so that it spans several of the shorter queries."""
    days = "time_submit - 5 * 86400"
    moved = (
        f"update other_job_table set time_eligible = {days}, time_start = {days}, time_submit = {days} where id_job = 1"
    )
    site.run(f"mariadb slurm_acct_db -e '{moved}'", user="root")
    assert "Too wide" in site.run("sacct -M other -S now-7days", check=False).stderr
    names = [job["name"] for job in report(site, "slurmkit usage -M other --since 7d")["jobs"]]
    assert sorted(names) == ["ask", "failed", "held", "there"]
    # Only the queue shows a job that was cancelled while it was held, so it must not leave between the two replays.
    wait_for(site, "squeue -M other -h -t all -o %i | grep -cx 4", "^0")
    replay = "slurmkit policy replay -M other --since"
    assert report(site, f"{replay} 30d")["jobs"] == report(site, f"{replay} 1h")["jobs"] + 1


def test_a_cluster_whose_controller_has_stopped_is_still_one_of_all(site):
    stop = "pid=$(cat /run/other-slurmctld.pid); kill $pid; while kill -0 $pid 2>/dev/null; do sleep 0.2; done"
    site.run(stop, user="root")
    wait_for(site, "sacctmgr -nP show cluster other format=controlport", "^0")
    for command in ("why", "usage"):
        assert "lab, other each have a job" in refusal(site, f"slurmkit {command} -M all 1")
    assert "failed" in [job["name"] for job in report(site, "slurmkit usage -M all --since 7d")["jobs"]]
    site.run("SLURM_CONF=/etc/slurm2/slurm.conf slurmctld", user="root")
    wait_for(site, "squeue -M other -h -o %j", "there")


def test_a_job_that_shrank_or_was_requeued_keeps_what_it_used(site):
    shrink = "srun sleep 2; scontrol update jobid=$SLURM_JOB_ID NumNodes=1; sleep 2"
    shrunk = site.run(f"sbatch --parsable -W -N3 -D /tmp --wrap '{shrink}'").stdout.strip()
    again = site.run("sbatch --parsable --wrap 'sleep 2; scontrol requeuehold $SLURM_JOB_ID; sleep 900'").stdout.strip()
    wait_for(site, f"squeue -h -j {again} -o '%T %r'", "PENDING .*held")
    assert "It was requeued" in site.run(f"slurmkit usage {again}").stdout
    site.run(f"scancel {again}")
    wait_for(site, f"sacct -DXnP -j {shrunk},{again} -o state | xargs", "RESIZING COMPLETED REQUEUED CANCELLED")
    usage = report(site, f"slurmkit usage {shrunk}")
    assert (usage["nodes"], usage["suggest"]) == (3, {}) and usage["elapsed_seconds"] >= 4
    assert not any("No step ran" in note for note in usage["notes"])
    usage = report(site, f"slurmkit usage {again}")
    assert (usage["state"], usage["nodes"]) == ("CANCELLED", 1) and usage["elapsed_seconds"] >= 2
    assert "while it waited to run again" in report(site, f"slurmkit why {again}")["verdict"]["summary"]


def restart_with_new_ids(site):
    """As after a cold start, or once ids have wrapped."""
    site.run("scancel -u user1; scancel -u user2; while [[ $(squeue -h) ]]; do sleep 0.2; done", user="root")
    wait_for(site, "sacct -aXnP -s running | wc -l", "^0")
    site.run(
        """pid=$(cat /run/slurmctld.pid); scontrol shutdown slurmctld; while kill -0 $pid; do sleep 0.2; done
        echo FirstJobId=100 >>/etc/slurm/slurm.conf; rm /var/spool/slurm/job_state*; slurmctld -i; sleep 6
        until [[ $(sinfo -h -o %t) == idle ]]; do sleep 0.2; done""",
        user="root",
    )


def test_an_id_that_was_used_before_names_only_the_latest_job(site):
    restart_with_new_ids(site)
    assert site.run("sbatch --parsable -W -D /tmp -a 1-3 --wrap 'exit 1'", user="user2", check=False).stdout == "100\n"
    restart_with_new_ids(site)
    assert site.run("sbatch --parsable -H -J new --wrap true").stdout == "100\n"
    assert report(site, "slurmkit why 100")["verdict"]["kind"] == "held"
    site.run("scontrol release 100")
    wait_for(site, "squeue -h -t all | wc -l; sacct -aDXnP -j 100 -o state | sort | xargs", "^0\nCOMPLETED( FAILED){3}")
    usage, why = report(site, "slurmkit usage 100"), report(site, "slurmkit why 100")
    assert (usage["name"], usage["user"], usage["state"]) == ("new", "user1", "COMPLETED")
    assert (why["verdict"]["kind"], why["verdict"]["tasks"], why["requeues"]) == ("completed", [], [])
    assert report(site, "slurmkit usage 100_2")["user"] == "user2"
    recent = report(site, "slurmkit usage --since 1h --user user1,user2")["jobs"]
    assert sorted(job["display_id"] for job in recent if job["job_id"] == 100) == ["100", "100_3"]
    restart_with_new_ids(site)
    site.run("sbatch -H -a 2-6 -J newest --wrap true; scancel 100")
    wait_for(site, "sacct -aDXnP -j 100 -o state", "CANCELLED")
    assert [report(site, f"slurmkit usage 100_{task}")["name"] for task in (1, 2)] == ["wrap", "newest"]


def test_a_federations_job_is_found_where_it_runs(site):
    site.run("sacctmgr -i add federation both clusters=lab,other", user="root")
    wait_for(site, "scontrol show federation", "Synced:Yes")
    site.run("scontrol update partition=batch state=down", user="root")
    body = "until [ -e /job/go ]; do sleep 0.2; done; exit 3"
    job = site.run(f"sbatch --parsable -J moved --wrap '{body}'").stdout.strip()
    wait_for(site, f"sacct -aDLXnP -j {job} -o state | xargs", "REVOKED RUNNING")

    assert "running on m1" in report(site, f"slurmkit why {job}")["verdict"]["summary"]
    usage = report(site, f"slurmkit usage {job}")
    assert (usage["state"], usage["cluster"], usage["by_node"][0]["node"]) == ("RUNNING", "other", "m1")
    assert report(site, f"slurmkit steps {job}")["steps"][0]["nodes"] == ["m1"]
    assert "add -M other" in refusal(site, f"slurmkit top {job}")
    code = (
        f"import slurmkit as s; print([(j.state, j.cluster) for j in (s.job({job}), *s.jobs()) if j.job_id == {job}])"
    )
    for variable in ("", "SLURM_CLUSTERS=all"):
        assert site.run(f"{variable} python -c '{code}'").stdout == f"{[('RUNNING', 'other')] * 2}\n"

    after = site.run(f"sbatch --parsable -d afterok:{job} --wrap true").stdout.strip()
    wait_for(site, f"squeue -h -j {after} -o %r", "Dependency")
    assert f"Job {job} is running" in report(site, f"slurmkit why {after}")["verdict"]["summary"]
    waiting = site.run("sbatch --parsable --exclusive --wrap true").stdout.strip()
    wait_for(site, f"squeue -h -j {waiting} -o %r", "PartitionDown")
    verdict = report(site, f"slurmkit why -M all {waiting}")["verdict"]
    assert verdict["never_starts"] is None and "another may start it" in verdict["summary"]
    site.run(f"scancel {after} {waiting}")

    site.write("go", "")
    wait_for(site, f"sacct -aDLXnP -j {job} -o state | xargs", "REVOKED FAILED")
    for _ in ("while a controller has it", "once only accounting has it"):
        assert "exited with status 3" in report(site, f"slurmkit why {job}")["verdict"]["summary"]
        assert report(site, f"slurmkit usage {job}")["state"] == "FAILED"
        wait_for(site, f"squeue -M other -h -t all -o %i | grep -c {job}", "^0")
    recent = report(site, "slurmkit usage --since 1h --name moved")["jobs"]
    assert [(one["state"], one["cluster"]) for one in recent] == [("FAILED", "other")]
