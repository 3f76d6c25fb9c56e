"""What release 0.1.0 installed, and a program written for it, on real Slurm."""

import shutil

import pytest

from tests.cluster import harness
from tests.compatibility.release import STORED, keys_of, recorded, report_of

pytestmark = pytest.mark.cluster

# A step that holds its whole job, an srun that waits for it, and a busy process that is in no job.
BUSY_NODE = """
job=$(sbatch --parsable -o /dev/null -w n1 -n1 --wrap 'srun sleep 900 & srun sleep 900')
until [[ $(scontrol show step $job | grep -c -e State=PENDING -e Name=sleep) == 2 ]]; do sleep 0.2; done
until pgrep -fx '.*/sleep 900' >/dev/null; do sleep 0.2; done
timeout 30 sh -c 'while :; do :; done' >/dev/null 2>&1 &
echo $job $!
"""


@pytest.fixture(scope="module")
def lab():
    with harness.start("24.11", "wide") as cluster:
        shutil.copytree(STORED, cluster.folder / "stored")
        cluster.run("cp /etc/slurm/slurm.conf /job/slurm.conf", user="root")
        for name in ("gpu", "gpu-long", "big", "debug"):  # as the stored settings name them
            cluster.run(f"scontrol create PartitionName={name} Nodes=n4", user="root")
        yield cluster


@pytest.fixture
def site(lab):
    """The lab with the policy as 0.1.0 left it. Slurm's commands read slurm.conf each time that they start."""
    lab.run(
        """set -e
        install -m 644 stored/{slurmkit.toml,cli_filter.lua,cli_filter.site.lua} /etc/slurm
        echo CliFilterPlugins=lua >>/etc/slurm/slurm.conf""",
        user="root",
    )
    yield lab
    lab.run("cd /etc/slurm; cp /job/slurm.conf .; rm -f slurmkit* cli_filter* plugstack.conf", user="root")


def assert_the_policy_holds(cluster, time_limit):
    # The inner srun can start only if the policy lets it overlap, and --immediate makes it fail rather than wait.
    printed = cluster.job(
        "sbatch --gres=gpu:1",
        """squeue -h -j $SLURM_JOB_ID -o 'limit=%l comment=%k memory=%m'
        srun -n1 sh -c 'touch /tmp/held-$SLURM_JOB_ID; exec sleep 100' &
        until [[ -e /tmp/held-$SLURM_JOB_ID ]] || ! kill -0 $!; do sleep 0.1; done
        srun --immediate=5 sh -c 'echo "second step, gpus=$CUDA_VISIBLE_DEVICES."'
        kill $!; wait""",
    )
    assert f"limit={time_limit} comment=site memory=200M" in printed
    assert "[cpus_without_ntasks]" in printed and "second step, gpus=." in printed
    for options, reason in (("--gres=none --gpus=1", "[gres_none_with_gpus]"), ("-A closed", "account is closed")):
        refused = cluster.run(f"sbatch {options} --wrap true", check=False)
        assert refused.returncode != 0 and reason in refused.stderr


def test_the_old_filter_works_and_can_be_upgraded(site):
    assert_the_policy_holds(site, "4:00:00")
    found = report_of(site.run("slurmkit policy check --json", check=False))["findings"]
    assert [finding["kind"] for finding in found] in ([], ["out_of_date"])

    # A change shows that the filter was replaced, even by a slurmkit that would render the same text.
    site.run("sed -i s/4:00:00/5:00:00/ /etc/slurm/slurmkit.toml", user="root")
    site.run("slurmkit policy install --config /etc/slurm/slurmkit.toml && slurmkit policy check", user="root")
    assert_the_policy_holds(site, "5:00:00")


def test_the_plugin_takes_the_place_of_the_old_line_and_follows_the_old_settings(site):
    site.run("cp stored/plugstack.conf /etc/slurm && slurmkit spank install && slurmkit spank check", user="root")
    plugstack = site.run("cat /etc/slurm/plugstack.conf").stdout
    assert plugstack.count("slurmkit-spank.so") == 1 and "optional other.so verbose=1\n" in plugstack
    names = "SLURMKIT_TASK_CPUS PYTHON_CPU_COUNT LOKY_MAX_CPU_COUNT JULIA_CPU_THREADS OMP_NUM_THREADS MKL_NUM_THREADS"
    assert site.run(f"SLURMKIT_CPUS=3 srun -n1 printenv {names}").stdout.split() == ["3"] * 6


def test_the_program_runs(lab):
    options = "--job-name=old --nodelist=n[1-2] --ntasks-per-node=1 --cpus-per-task=2 --mem=1G --gres=gpu:1 --time=10"
    printed = lab.job(f"sbatch {options}", "python stored/program_on_cluster.py")
    assert printed.endswith("done\n"), printed


def busy_reports(cluster):
    """Each has something in every list, so that the keys inside show."""
    job_id, spinner = cluster.run(BUSY_NODE).stdout.split()
    try:
        # A job that is younger than the window is never called idle.
        commands = {"steps": f"slurmkit steps {job_id}", "top": f"sleep 2; slurmkit top {job_id} --window 1"}
        return {name: report_of(cluster.run(f"{command} --json", check=False)) for name, command in commands.items()}
    finally:
        cluster.run(f"kill {spinner}; scancel {job_id}")


def test_top_and_steps_keep_their_keys(lab):
    for name, report in busy_reports(lab).items():
        assert set(recorded("interface.json")["keys"][name]) - keys_of(report) == set(), name
