"""Installing the policy and the plugin on a real cluster: what is refused, what is kept, and who is affected."""

import json

import pytest

from tests.cluster import harness
from tests.shapes import NEST

pytestmark = [pytest.mark.cluster, pytest.mark.releases("24.11")]

SETUP = """
echo PartitionName=debug Nodes=ALL MaxTime=30 >>/etc/slurm/slurm.conf
groupadd early; usermod -aG early user2
cp /etc/slurm/slurm.conf /job/slurm.conf
"""
ENABLE = "echo CliFilterPlugins=lua >>/etc/slurm/slurm.conf"
PLUGINS = "$(dirname $(find /usr/lib -name cli_filter_lua.so))"


@pytest.fixture(scope="module", params=harness.VERSIONS)
def lab(request):
    with harness.start(request.param, "wide", SETUP) as cluster:
        yield cluster


@pytest.fixture
def cluster(lab):
    yield lab
    lab.run("cd /etc/slurm; cp /job/slurm.conf .; rm -rf slurmkit* cli_filter* plugstack.conf*", user="root")


def as_root(cluster, script):
    return cluster.run(script, user="root", check=False)


def report(cluster, command, settings=None):
    config = "" if settings is None else f"--config {cluster.write('site.toml', settings)}"
    done = as_root(cluster, f"slurmkit {command} --json {config}")
    assert done.stdout, done.stderr
    found = json.loads(done.stdout)
    assert done.returncode == bool(found["findings"])
    return found


def kinds(found, key="findings"):
    return [finding["kind"] for finding in found[key]]


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ('[[defaults]]\noptions.time = "1:00:00"', "time_over_limit"),
        (
            'rules = [{ name = "r", when = "gpus > 7", default = { partition = "debug", time = 45 } }]',
            "time_over_limit",
        ),
        ('rules = [{ name = "r", when = "gpus > 7", default.partition = "degub" }]', "sets_unknown_partition"),
    ],
    ids=["default", "rule", "partition"],
)
def test_settings_that_would_strand_jobs_are_refused(cluster, settings, kind):
    assert kinds(report(cluster, "policy install", settings)) == [kind]
    assert kinds(report(cluster, "policy check")) == ["not_installed"]
    assert kinds(report(cluster, "policy install --force", settings), "warnings") in ([kind], [kind, "lowers_default"])
    as_root(cluster, ENABLE)
    assert kinds(report(cluster, "policy check")) == [kind]
    assert report(cluster, "policy install", f"overlap = 'off'\n{settings}")["changed"]  # no worse than before


def test_a_time_over_the_limit_really_strands_the_job(cluster):
    report(cluster, "policy install --force", '[[defaults]]\noptions.time = "1:00:00"')
    as_root(cluster, ENABLE)
    script = """job=$(sbatch --parsable -p debug --wrap true)
        until squeue -h -j $job -o %r | grep -x PartitionTimeLimit; do sleep 0.2; done
        scancel $job"""
    assert cluster.run(script, timeout=60).stdout == "PartitionTimeLimit\n"
    fitting = '[[defaults]]\noptions.time = "1:00:00"\n[[defaults]]\npartition = "debug"\noptions.time = 30'
    assert kinds(report(cluster, "policy install", fitting), "warnings") == ["lowers_default"]
    assert not report(cluster, "policy check")["findings"]


def test_names_that_never_match_are_pointed_out(cluster):
    settings = """default_partition = "debug"
        rules = [{ name = "r", when = 'matches(partition, "dbg*") or in_group("erly")', warn = "x" }]
        defaults = [{ partition = "bacth", options.time = 5 }]"""
    found = report(cluster, "policy install", settings)
    assert kinds(found, "warnings") == [*["unknown_partition"] * 2, "wrong_default_partition", "unknown_group"]
    assert found["changed"] and '"batch"' in found["warnings"][0]["fix"]
    settings = """default_partition = "debug"
        rules = [{ name = "r", when = 'partition == "batch" or partition == "deb*"', warn = "x" }]"""
    assert kinds(report(cluster, "policy install", settings), "warnings") == [
        "unknown_partition",
        "wrong_default_partition",
    ]


def test_a_computed_value_breaks_no_job_that_works(cluster):
    settings = (
        'rules = [{ name = "r", when = "gpus > 0", default = { mem = "{gpus_per_node * 60}G", cpus-per-gpu = 4 } }]'
    )
    report(cluster, "policy install", settings)
    as_root(cluster, ENABLE)
    assert cluster.job("sbatch -G2", "echo $SLURM_MEM_PER_NODE") == f"{120 * 1024}\n"
    assert cluster.job("sbatch -G8", "echo $SLURM_JOB_NUM_NODES") == "4\n"  # no node has 480 GB
    assert cluster.job("sbatch -G1 -n8", "srun echo ok").count("ok") == 8
    assert "ok" in cluster.job("sbatch -n1", f"{NEST} -G1 --wrap 'srun -n1 echo ok'").splitlines()


@pytest.mark.parametrize(
    ("name", "kind"), [("cli_filter_lua", "no_lua_plugin"), ("serializer_json", "no_json_serializer")]
)
def test_a_slurm_that_cannot_run_the_filter_is_found_before_it_is_enabled(cluster, name, kind):
    if cluster.version == "20.11" and kind == "no_json_serializer":
        pytest.skip("Slurm 20.11 has no serializer plugins")
    folder = as_root(cluster, f"echo {PLUGINS}").stdout.strip()
    as_root(cluster, f"mv {folder}/{name}.so /tmp")
    try:
        assert kinds(report(cluster, "policy install")) == [kind]
        assert kinds(report(cluster, "policy check")) == [kind, "not_installed"]
        as_root(cluster, f"slurmkit policy install --force; {ENABLE}")
        done = cluster.run("sbatch --test-only -c2 --wrap true", check=False)
        assert done.returncode or "[cpus_without_ntasks]" not in done.stderr
    finally:
        as_root(cluster, f"mv /tmp/{name}.so {folder}")


def test_a_site_filter_must_suit_the_lua_that_this_slurm_has(cluster):
    source = "function slurm_cli_pre_submit() return 0 // 1 end"  # Lua 5.3
    done = as_root(
        cluster, f"cp {cluster.write('own.lua', source)} /etc/slurm/cli_filter.site.lua; slurmkit policy install"
    )
    assert done.returncode == 2 and "cli_filter.site.lua:1:" in done.stderr


@pytest.mark.parametrize("rollout", ['groups = ["early"]', 'users = ["user2"]'])
def test_the_rollout_limits_the_policy_and_the_plugin(cluster, rollout):
    report(cluster, "policy install", f'rules = [{{ name = "r", warn = "hello {{user}}" }}]\n[rollout]\n{rollout}')
    as_root(cluster, f"{ENABLE}; slurmkit spank install")
    left_alone, included = (cluster.run("srun env", user=user) for user in ("user1", "user2"))
    assert not left_alone.stderr and "SLURMKIT_TASK_CPUS" not in left_alone.stdout
    assert "hello user2" in included.stderr and "SLURMKIT_TASK_CPUS" in included.stdout


def test_the_plugin_keeps_its_settings_and_notices_a_change(cluster):
    assert report(cluster, "spank install", 'spank.variables = ["MINE"]')["changed"]
    untouched = "stat -c '%i %y' /etc/slurm/{plugstack.conf,slurmkit-spank.so}"
    before = as_root(cluster, untouched).stdout
    assert not report(cluster, "spank install")["changed"] and not report(cluster, "spank check")["findings"]
    assert "+optional" in report(cluster, "spank install --dry-run", 'spank.variables = ["OTHER"]')["diff"][-1]
    assert kinds(report(cluster, "spank check")) == ["out_of_date"] and as_root(cluster, untouched).stdout == before
    as_root(cluster, "rm /job/site.toml /etc/slurm/slurmkit-spank.so; slurmkit spank install")
    assert cluster.run("SLURMKIT_CPUS=3 srun printenv MINE").stdout == "3\n"


def test_a_bare_install_keeps_the_variables_of_a_line_from_the_first_release(cluster):
    as_root(
        cluster,
        "cd /etc/slurm; echo optional $PWD/slurmkit-spank.so variables=MINE >plugstack.conf; echo >slurmkit.toml",
    )
    as_root(cluster, "slurmkit spank install")
    assert (
        cluster.run("SLURMKIT_CPUS=3 srun printenv MINE").stdout == "3\n"
        and not report(cluster, "spank check")["findings"]
    )


def test_a_plugin_that_users_cannot_read_is_found(cluster):
    as_root(cluster, "mkdir -p /opt/plugins; slurmkit spank install --plugin-dir /opt/plugins")
    for path in ("/opt/plugins", "/opt/plugins/slurmkit-spank.so"):
        as_root(cluster, f"chmod o-rx {path}")
        for user in ("root", "user1"):
            (finding,) = json.loads(cluster.run("slurmkit spank check --json", user=user, check=False).stdout)[
                "findings"
            ]
            assert finding["kind"] == "unreadable"
        assert kinds(report(cluster, "spank install"), "warnings") == ["unreadable"] * (path == "/opt/plugins")
        as_root(cluster, finding["fix"])
        assert not report(cluster, "spank check")["findings"]


def test_python_is_told_of_two_cpus_at_least(cluster):
    show = "printenv SLURMKIT_TASK_CPUS PYTHON_CPU_COUNT LOKY_MAX_CPU_COUNT"
    pool = "python -c 'import multiprocessing, os; multiprocessing.Pool(os.cpu_count() - 1); print(\"ok\")'"
    clean = "python -c 'import slurmkit; print(\"PYTHON_CPU_COUNT\" in slurmkit.clean_env())'"
    as_root(cluster, "slurmkit spank install")
    body = f"{show}; {pool}; {clean}; SLURMKIT_CPUS=5 srun {show}"
    printed = cluster.job("sbatch --export=ALL,SLURMKIT_CPUS=1", body)
    assert printed.split() == ["1", "2", "1", "ok", "False", "5", "5", "5"]
    report(cluster, "spank install", "spank.min_python_cpu_count = 1")
    assert cluster.run(f"SLURMKIT_CPUS=1 srun {show}").stdout.split() == ["1"] * 3


def test_a_staging_root_does_not_leak_into_plugstack_conf(cluster):
    stage = "rm -rf /tmp/stage; mkdir -p /tmp/stage/etc/slurm; cp /etc/slurm/slurm.conf /tmp/stage/etc/slurm"
    as_root(cluster, f"{stage}; slurmkit spank install --root /tmp/stage --plugin-dir /opt/staged")
    assert (
        as_root(cluster, "cat /tmp/stage/etc/slurm/plugstack.conf").stdout == "optional /opt/staged/slurmkit-spank.so\n"
    )
    assert not report(cluster, "spank check --root /tmp/stage")["findings"]
    as_root(cluster, "cp -r /tmp/stage/. /")
    assert cluster.run("SLURMKIT_CPUS=3 srun printenv SLURMKIT_TASK_CPUS").stdout == "3\n"


@pytest.mark.parametrize("command", ["policy", "spank"])
def test_a_read_only_directory_is_named_as_such(cluster, command):
    install = f"slurmkit {command} install"
    read_only = f"unshare -m sh -c 'mount -o bind,ro /etc/slurm /etc/slurm; {install}'"
    assert "/etc/slurm is on a read-only file system" in as_root(cluster, read_only).stderr
    assert "/etc/slurm is read-only for you" in cluster.run(install, check=False).stderr
    as_root(cluster, install)
    assert "nothing changed" in as_root(cluster, read_only).stdout


def test_two_releases_share_one_plugstack_conf():
    """As in a rolling upgrade: each release has its own plugin directory, and both read the same line."""
    lines = set()
    for version in ("22.05", "24.11"):
        shared = f"echo '{lines.copy().pop()}' >/etc/slurm/plugstack.conf" if lines else ""
        with harness.start(version, "wide", shared) as cluster:
            if lines:
                assert (
                    kinds(report(cluster, "spank check")) == ["missing"]
                    and cluster.run("srun echo ran").stdout == "ran\n"
                )
            report(cluster, "spank install" if lines else "spank install --side-by-side")
            lines.add(as_root(cluster, "grep slurmkit /etc/slurm/plugstack.conf").stdout.strip())
            done = cluster.run("SLURMKIT_CPUS=3 srun printenv SLURMKIT_TASK_CPUS")
            assert (done.stdout, done.stderr) == ("3\n", "") and not report(cluster, "spank check")["findings"]
    assert lines == {"optional slurmkit-spank.so"}
