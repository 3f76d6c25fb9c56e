"""The packages that packaging/build makes, on real Slurm in a root that has no slurmkit."""

import re
import shutil

import pytest

from slurmkit.cli.group import COMMANDS
from tests.cluster import harness

pytestmark = [pytest.mark.cluster, pytest.mark.releases("24.11"), harness.DOWNLOADS]

SETTINGS = """enforce = {enforce}
spank.report = true
rules = [
  {{ name = "named", default.comment = "{name}" }},
  {{ name = "too_long", when = 'given("time") and time_minutes > 600', refuse = "too long for {name}" }},
]
"""
OWN_FILTER = """function slurm_cli_pre_submit() slurm.log_info("own filter") return 0 end
function slurm_cli_setup_defaults() return 0 end
function slurm_cli_post_submit() return 0 end
"""
OWN_JOB_SUBMIT = """function slurm_job_submit(job) job.admin_comment = "own script" return 0 end
function slurm_job_modify() return 0 end
"""
BUILD_MACHINE = """set -e
apt-get update -qq
mkdir -p tools/partial
apt-get install -y -qq --no-install-recommends -o Dir::Cache::archives=/job/tools rpm man-db
printf 'ClusterName=lab\nSlurmctldHost=localhost\n' >/etc/slurm/slurm.conf
"""
FRESH = "rm -r /opt/venv; cp /etc/slurm/slurm.conf /etc/slurm/plugstack.conf /job"
BARE = "chmod 0 $(realpath /usr/bin/python3 /usr/bin/cc)"
RESTART = """set -e
scontrol shutdown slurmctld
while pgrep -x slurmctld >/dev/null; do sleep 0.1; done
slurmctld
until [[ $(sinfo -h -o %t) == idle ]]; do sleep 0.2; done
"""
RPM = "rpm --nodeps"  # its database knows none of Debian's packages
INSTALL = {"deb": "dpkg -i", "rpm": f"{RPM} -U --oldpackage"}
REMOVE = {"deb": "dpkg --purge", "rpm": f"{RPM} -e"}
SUBMITTING = """while [[ ! -e stop ]]; do
  sbatch --test-only --wrap true 2>&1 | grep -v 'to start at\\|^slurmkit: '
  echo "status ${PIPESTATUS[0]}"
done >submissions
touch stopped
"""


def build_in(version, folder, commands):
    """Build with the network, and with no controller."""
    harness.copy_sources(folder / "source")
    shutil.copytree(harness.CHECKOUT / "packaging", folder / "source/packaging")
    for name, enforce in (("first", "true"), ("second", "true"), ("lenient", "false")):
        (folder / f"{name}.toml").write_text(SETTINGS.format(name=name, enforce=enforce))
    harness.run_without_cluster(version, folder, BUILD_MACHINE + commands)


@pytest.fixture(scope="module", params=harness.VERSIONS)
def built(request, tmp_path_factory):
    """A release, and a folder with a clone and with the packages that were built there."""
    folder = tmp_path_factory.mktemp("packages")
    commands = """chown -R user1 source
        runuser -u user1 -- source/packaging/build --config first.toml --revision 1 --output 1
        source/packaging/build --format deb --revision 2 --output 2"""
    build_in(request.param, folder, commands)
    return request.param, folder


@pytest.fixture
def cluster(built):
    version, folder = built
    with harness.start(version, "wide", FRESH) as cluster:
        shutil.copytree(folder, cluster.folder, symlinks=True, dirs_exist_ok=True)
        as_root(cluster, "dpkg -i tools/*.deb")
        assert cluster.run("command -v slurmkit", check=False).returncode
        yield cluster


def as_root(cluster, script, **options):
    return cluster.run(script, user="root", timeout=600, **options)


def enable(cluster):
    as_root(cluster, f"printf '%s=lua\\n' CliFilterPlugins JobSubmitPlugins >>/etc/slurm/slurm.conf; {RESTART}")


def build_site(cluster, name, revision, **options):
    """This build has the controller to ask, and no network."""
    arguments = f"--site-only --config {name}.toml --revision {revision} --output {revision}"
    return as_root(cluster, f"PIP_NO_INDEX=1 source/packaging/build {arguments}", **options)


def site(revision, kind="deb"):
    return f"{revision}/slurmkit-site-*.{kind}"


def run_job(cluster):
    """Return the output of a job that shows its comment and its step's share."""
    return cluster.job(
        "sbatch", 'echo "comment=$(squeue -h -j $SLURM_JOB_ID -o %k)"; srun env | grep ^SLURMKIT_TASK_CPUS'
    )


def assert_in_force(cluster, name):
    printed = run_job(cluster)
    assert f"comment={name}\n" in printed and "SLURMKIT_TASK_CPUS=" in printed and "slurmkit: It used:" in printed
    assert f"too long for {name}" in cluster.run("sbatch --test-only -t 601 --wrap true", check=False).stderr


def controllers_answer(cluster):
    """Return what the controller alone says of a job that is too long."""
    unfiltered = "grep -v CliFilter /etc/slurm/slurm.conf >/tmp/own.conf; export SLURM_CONF=/tmp/own.conf"
    return cluster.run(f"{unfiltered}; sbatch --test-only -t 601 --wrap true", check=False).stderr


@pytest.mark.parametrize("kind", ["deb", "rpm"])
def test_submissions_go_on_while_a_site_is_installed_upgraded_and_removed(cluster, kind):
    build_site(cluster, "second", 2)
    build_site(cluster, "lenient", 3)
    as_root(cluster, f"{BARE}; {INSTALL[kind]} {site(1, kind)}")
    enable(cluster)
    assert_in_force(cluster, "first")
    cluster.run(f"bash {cluster.write('submitting', SUBMITTING)} >/dev/null 2>&1 &")

    for revision, name in ((2, "second"), (1, "first")):  # an upgrade, and the way back
        as_root(cluster, f"{INSTALL[kind]} {site(revision, kind)}")
        assert_in_force(cluster, name)
        assert f"too long for {name}" in controllers_answer(cluster)
    as_root(cluster, f"{INSTALL[kind]} {site(3, kind)}")
    assert_in_force(cluster, "lenient")
    assert "to start at" in controllers_answer(cluster)
    as_root(cluster, f"{INSTALL[kind]} {site(2, kind)} && {REMOVE[kind]} slurmkit-site-{cluster.version}")
    assert run_job(cluster) == "comment=(null)\n" and "to start at" in controllers_answer(cluster)

    cluster.run("touch stop; until [[ -e stopped ]]; do sleep 0.1; done")
    answers = [line for line in (cluster.folder / "submissions").read_text().splitlines() if "slurmkit: " not in line]
    assert len(answers) > 50 and set(answers) == {"status 0"}
    as_root(cluster, RESTART)  # slurm.conf still enables both files
    assert run_job(cluster) == "comment=(null)\n"
    left = as_root(cluster, "diff plugstack.conf /etc/slurm; find /etc /usr /var -name '*slurmkit*'", check=False)
    assert left.stdout == ""


def test_the_command_is_installed_upgraded_and_removed(cluster):
    build_site(cluster, "second", 2)
    as_root(cluster, f"chmod 0 $(realpath /usr/bin/cc); dpkg -i 1/slurmkit_*.deb {site(2)}")
    enable(cluster)
    cluster.write("shadow/click.py", "raise SystemExit('a module of the user')")
    for revision in (1, 2):
        as_root(cluster, f"dpkg -i {revision}/slurmkit_*.deb")
        assert cluster.run("dpkg-query -W slurmkit").stdout.endswith(f"-{revision}\n")
        assert "up to date" in cluster.run("PYTHONPATH=shadow slurmkit policy check && slurmkit spank check").stdout
        body = 'eval "$(slurmkit usage --trap)"; slurmkit memory; echo "echo ran on \\$(hostname)" | slurmkit run -'
        printed = cluster.job("sbatch --mem=1G --export=ALL,SLURMKIT_POLICY_SKIP=report", body)
        assert f"{2**30}\n" in printed and "ran on n" in printed and "It used:" in printed

    page = cluster.run("man slurmkit-policy-install").stdout
    assert "\n       Example:\n         sudo slurmkit policy install --config site.toml\n" in page
    completing = """source /usr/share/bash-completion/completions/slurmkit
        COMP_WORDS=(slurmkit policy ins) COMP_CWORD=2
        _slurmkit_completion slurmkit; echo "${COMPREPLY[@]}" """
    assert cluster.run(completing).stdout == "install\n"

    as_root(cluster, "slurmkit --help && dpkg --purge slurmkit")
    assert as_root(cluster, "find /usr -name 'slurmkit*' -o -name _slurmkit | grep -v site", check=False).stdout == ""
    assert_in_force(cluster, "second")


def test_the_sites_own_lua_is_never_dropped(cluster):
    cluster.write("cli_filter.lua", OWN_FILTER)
    cluster.write("job_submit.lua", OWN_JOB_SUBMIT)
    as_root(cluster, "install -m 644 *.lua /etc/slurm")
    enable(cluster)
    unchanged = "cmp cli_filter.lua /etc/slurm/cli_filter.lua && cmp job_submit.lua /etc/slurm/job_submit.lua"

    def assert_both_run():
        printed = cluster.job("sbatch", "scontrol show job $SLURM_JOB_ID")
        assert "AdminComment=own script" in printed and "own filter" in cluster.run("srun true").stderr

    refused = as_root(cluster, f"dpkg -i {site(1)}", check=False)  # built where there was no such Lua
    assert refused.returncode and "would stop the rules in /etc/slurm/cli_filter.lua" in refused.stderr
    as_root(cluster, f"{unchanged} && chmod 600 /etc/slurm/job_submit.lua")
    assert "users cannot read /etc/slurm/job_submit.lua" in build_site(cluster, "second", 2, check=False).stderr
    as_root(cluster, "chmod 644 /etc/slurm/job_submit.lua")
    build_site(cluster, "second", 2)
    as_root(cluster, f"dpkg -i {site(2)}")
    assert_in_force(cluster, "second")
    assert_both_run()
    assert "cli_filter.site.lua" in as_root(cluster, f"dpkg -i {site(1)}", check=False).stderr
    assert_in_force(cluster, "second")
    as_root(cluster, f"dpkg --remove slurmkit-site-{cluster.version} && {unchanged}")
    as_root(cluster, RESTART)
    assert_both_run()


def test_settings_that_do_not_fit_the_cluster_are_not_packaged(cluster):
    cluster.write("wrong.toml", 'rules = [{ name = "r", when = "gpus > 0", default.partition = "nowhere" }]')
    done = build_site(cluster, "wrong", 9, check=False)
    assert done.returncode == 1 and "nowhere" in done.stderr and not (cluster.folder / "9").exists()


def test_a_full_disk_leaves_the_old_policy_in_force(cluster):
    build_site(cluster, "second", 2)
    as_root(
        cluster, "cp -a /etc/slurm /tmp; mount -t tmpfs -o size=1m,mode=755 tmpfs /etc/slurm; cp -a /tmp/slurm /etc"
    )
    as_root(cluster, f"dpkg -i {site(1)}")
    enable(cluster)
    before = as_root(cluster, "fallocate -l 40k /etc/slurm/gap; cat /dev/zero >/etc/slurm/full; ls /etc/slurm").stdout
    failed = as_root(cluster, f"rm /etc/slurm/gap; dpkg -i {site(2)}", check=False)  # room for half a file
    assert failed.returncode and "No space left" in failed.stderr
    assert as_root(cluster, "ls /etc/slurm").stdout == before.replace("gap\n", "")
    as_root(cluster, RESTART)
    assert_in_force(cluster, "first")
    as_root(cluster, "rm /etc/slurm/full; dpkg --configure --pending")
    assert_in_force(cluster, "second")


def test_a_package_for_another_release_stops_no_job_and_gives_way(cluster, tmp_path):
    other = "22.05" if cluster.version != "22.05" else "24.11"
    build_in(other, tmp_path, "source/packaging/build --site-only --config second.toml --output other")
    shutil.copytree(tmp_path / "other", cluster.folder / "other")
    refused = as_root(cluster, f"dpkg -i {site('other')}", check=False)
    assert refused.returncode and "depends on slurm-wlm-basic-plugins" in refused.stderr
    as_root(cluster, "dpkg --force-depends --configure --pending")
    enable(cluster)
    for damage in ("true", "rm /usr/lib/slurmkit-site/slurmkit-spank.so"):
        as_root(cluster, damage)
        assert "ran" in cluster.job("sbatch", "srun echo ran").splitlines()
    assert "conflicting packages" in as_root(cluster, f"dpkg -i {site(1)}", check=False).stderr
    as_root(cluster, f"dpkg --remove slurmkit-site-{other} && dpkg -i {site(1)}")
    assert_in_force(cluster, "first")

    as_root(cluster, f"dpkg --purge slurmkit-site-{cluster.version} && {RPM} -i {site('other', 'rpm')}")
    as_root(cluster, f"{RPM} -i --replacefiles {site(1, 'rpm')} && {RPM} -e slurmkit-site-{other}")  # dnf's order
    assert_in_force(cluster, "first")


def test_the_site_deb_holds_slurm_to_its_release(built):
    version, folder = built
    script = f"""dpkg -i {site(1)} >/dev/null
        mkdir -p /tmp/next/DEBIAN && cd /tmp
        dpkg -s slurm-wlm-basic-plugins | grep -E '^(Package|Architecture|Maintainer|Description):' >next/DEBIAN/control
        echo 'Version: 99.05.0-1' >>next/DEBIAN/control
        dpkg-deb --build next >/dev/null
        apt-get install --simulate ./next.deb"""
    assert f"Remv slurmkit-site-{version}" in harness.run_without_cluster(version, folder, script)


def test_the_rpms_hold_the_same_files_as_the_debs(cluster):
    for deb, rpm in (("1/slurmkit_*.deb", "1/slurmkit-[0-9]*.rpm"), (site(1), site(1, "rpm"))):
        script = f"""set -e; rm -rf /tmp/deb /tmp/rpm; mkdir /tmp/rpm
            dpkg-deb -x {deb} /tmp/deb
            rpm2archive - <$(echo {rpm}) | tar -xz -C /tmp/rpm
            diff -r --no-dereference /tmp/deb /tmp/rpm
            rpm -qp --queryformat '[%{{FILEMODES:perms}} %{{FILEUSERNAME}} %{{FILENAMES}}\n]' {rpm}"""
        files = [line.split() for line in as_root(cluster, script).stdout.splitlines()]
        assert {(mode, owner) for mode, owner, _ in files} <= {
            (mode, "root") for mode in ("drwxr-xr-x", "-rw-r--r--", "-rwxr-xr-x", "lrwxrwxrwx")
        }
        names, needs = {name for _, _, name in files}, cluster.run(f"rpm -qp --requires {rpm}").stdout
        assert all("slurmkit" in name for name in names)
        leaks = as_root(cluster, "grep -rlE '/job/source|/tmp/tmp.{8}/(site|command)' /tmp/rpm", check=False)
        assert leaks.stdout == ""
        if "site" in rpm:
            assert {f"/usr/lib/slurmkit-site/{name}" for name in ("cli_filter.lua", "slurmkit-spank.so")} <= names
            assert not re.search("python|gcc", needs)
        else:
            assert {"/usr/bin/slurmkit", *(f"/usr/share/man/man1/slurmkit-{name}.1.gz" for name in COMMANDS)} <= names
            assert any(name.endswith("slurmkit/host/_native.abi3.so") for name in names)
            assert re.search(r"^/usr/bin/python3\.\d+$", needs, re.M)


def test_the_playbook_installs_everything_once(built):
    version, folder = built
    shutil.copy(harness.CHECKOUT / "examples/ansible.yml", folder)
    script = """set -e
        export LC_ALL=C.UTF-8
        rm -r /opt/venv
        python3 -m venv /tmp/ansible && /tmp/ansible/bin/pip install -q ansible-core
        export PATH=$PATH:/tmp/ansible/bin ANSIBLE_PYTHON_INTERPRETER=/usr/bin/python3
        printf '[slurm]\\nlocalhost ansible_connection=local\\n' >/tmp/inventory
        touch /etc/slurm/slurm.conf
        play() {
          ansible-playbook -i /tmp/inventory ansible.yml -e slurmkit_packages=/job/1 "$@" >/tmp/log 2>&1 ||
            { cat /tmp/log; exit 1; }
          echo "$(grep -o 'changed=[0-9]*' /tmp/log) $(dpkg-query -W -f '${Package} ' 'slurmkit*' 2>/dev/null)"
        }
        play --check; play; play; play --check
        slurmkit policy show | cmp - first.toml
        slurmkit spank check"""
    both = f"slurmkit slurmkit-site slurmkit-site-{version}"
    assert [line.strip() for line in harness.run_without_cluster(version, folder, script).splitlines()] == [
        "changed=2",
        f"changed=3 {both}",
        f"changed=0 {both}",
        f"changed=0 {both}",
        f"The plugin is registered and built for Slurm {version}.",
    ]
