"""The [[tests]] of examples/policies, submitted to real Slurm by real users."""

import re
import shlex

import pytest

from slurmkit.notation.releases import Release
from slurmkit.notation.submission import as_filter_sees
from slurmkit.site.config.settings import load_settings
from tests.cluster import harness

pytestmark = [pytest.mark.cluster, pytest.mark.releases("20.11")]

PARTITIONS = {
    "gpu_centre": ["cpu", "gpu", "gpu-long", "interactive"],
    "university": ["short", "long", "wide", "bigmem"],
    "supercomputer": ["work", "whole", "debug"],
}
PEOPLE = {"user": "users", "admin": "hpc-staff", "forecaster": "forecast", "student": "students"}
SITE = "\n".join(
    [
        *(f"groupadd -f {group}; useradd -m -U -G {group} {user}" for user, group in PEOPLE.items()),
        *(
            f"echo PartitionName={name} Nodes=ALL >>/etc/slurm/slurm.conf"
            for names in PARTITIONS.values()
            for name in names
        ),
        "mkdir -p /scratch/user /software/gromacs",
    ]
)
SETUP = f"{SITE}\nslurmkit policy install | tail -1 >>/etc/slurm/slurm.conf"
# The lab's debug partition has no limit of its own.
EXPECTED = re.compile("^slurmkit: note: |unlimited time in partition debug")
# Where the controller's record shows an option.
FIELDS = {"partition": "Partition", "time": "TimeLimit", "mem": "MinMemoryNode", "mem-per-cpu": "MinMemoryCPU"}


@pytest.fixture(scope="module", params=harness.VERSIONS)
def cluster(request):
    with harness.start(request.param, "wide", SETUP) as cluster:
        cluster.run(f"{harness.ACCOUNTING}\nsacctmgr -i add qos urgent", user="root")
        yield cluster


def install(cluster, name):
    cluster.run(f"scontrol update PartitionName={PARTITIONS[name][0]} Default=YES", user="root")
    done = cluster.run(f"slurmkit policy install --config examples/policies/{name}.toml", user="root")
    assert "all tests pass" in done.stdout and all(EXPECTED.search(line) for line in done.stderr.splitlines())
    cluster.run("slurmkit policy check")


def submit(cluster, submission):
    """What the command printed, and the controller's record of the job if there is one."""
    command, *words = submission.words
    hold = ["--hold"] if command == "sbatch" else []
    script = f"cd {submission.directory}; SLURMKIT_POLICY_DEBUG=1 {shlex.join([command, '-J', 'tried', *hold, *words])}"
    done = cluster.run(script, user=submission.user.name, check=False)
    latest = "scontrol -o show job $(squeue -h -t all -n tried -o %A | sort -n | tail -1); scancel -n tried"
    return done, "" if done.returncode else cluster.run(latest, user="root").stdout


@pytest.mark.parametrize("name", PARTITIONS)
def test_real_slurm_does_what_the_tests_say(cluster, name):
    install(cluster, name)
    for test in load_settings(harness.CHECKOUT / f"examples/policies/{name}.toml").tests:
        done, record = submit(cluster, test.submission)
        said = {
            level: set(re.findall(rf"^slurmkit: {level}: .*\[(\w+)\]$", done.stderr, re.M))
            for level in ("refused", "warning")
        }
        written = dict(re.findall(r"^slurmkit: \w+: set --([\w-]+)=?(.*): the site's", done.stderr, re.M))
        assert said["refused"] == test.refused_by and bool(done.returncode) == bool(test.refused_by), (
            test,
            done.stderr,
        )
        assert test.warned_by in (None, said["warning"]), (test, done.stderr)
        assert test.becomes != {} or not written
        for option, value in (test.becomes or {}).items():
            assert (option in written) == (value is not None), (test, done.stderr)
            if value and option in FIELDS:
                shown = as_filter_sees(option, value, Release(cluster.version), "/").removesuffix("?")
                assert re.search(f" {FIELDS[option]}={shown}M? ", record), (test, record)


def test_a_rule_in_lua_reads_the_sites_own_file(cluster):
    install(cluster, "supercomputer")
    cluster.run("mkdir -p /var/lib/slurm-policy; echo user2 >/var/lib/slurm-policy/over-quota", user="root")
    warned = [
        "[over_quota]" in cluster.run("sbatch -H -A a --wrap true", user=user).stderr for user in ("user1", "user2")
    ]
    assert warned == [False, True]
