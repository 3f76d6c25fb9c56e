"""The policy commands, on a directory."""

import json
import os
import pwd
import shutil

import pytest

from slurmkit.notation.releases import NEWEST
from slurmkit.site import PolicyError
from slurmkit.site.config.settings import Settings, parse_settings
from slurmkit.site.filters.render import render
from slurmkit.site.filters.validate import run_sample_commands
from tests.command import run_slurmkit
from tests.replay import write_tree
from tests.site.simulating import simulate

SITE = b"""\xef\xbb\xbf#!/usr/bin/lua\r
-- caf\xe9 ]] "\\\r
function slurm_cli_setup_defaults(options) options.qos = "site" return slurm.SUCCESS end
function slurm_cli_pre_submit(options) return options.account == "banned" and slurm.ERROR or slurm.SUCCESS end
function slurm_cli_post_submit() return slurm.SUCCESS end
"""


@pytest.fixture
def policy(tmp_path):
    def run(action, *arguments, version="24.11"):
        versioned = [] if action in ("uninstall", "show") else ["--slurm-version", version]
        return run_slurmkit("policy", action, "--conf-dir", tmp_path, *versioned, *arguments)

    (tmp_path / "slurm.conf").write_text("CliFilterPlugins=syslog # lua\n")
    return run


def enable(folder):
    (folder / "slurm.conf").write_text("Include more.conf\n")
    (folder / "more.conf").write_text("clifilterplugins = syslog,\\\ncli_filter/lua\r\n")


def kinds(done):
    return done.returncode, [finding["kind"] for finding in json.loads(done.stdout)["findings"]]


def test_check_names_an_included_file_that_it_cannot_read(policy, tmp_path):
    (tmp_path / "slurm.conf").write_text("Include gone.conf\n")
    policy("install")
    assert f"{tmp_path}/gone.conf, which cannot be read" in policy("check").stdout


def test_install_check_and_uninstall(policy, tmp_path):
    live = tmp_path / "cli_filter.lua"
    assert kinds(policy("check", "--json")) == (1, ["not_installed"])
    umask = os.umask(0o077)
    try:
        assert policy("install").stdout.endswith("\nCliFilterPlugins=syslog,lua\n")
    finally:
        os.umask(umask)
    assert live.read_text() == policy("render").stdout and live.stat().st_mode & 0o777 == 0o644
    assert kinds(policy("check", "--json")) == (1, ["not_enabled"])
    enable(tmp_path)
    assert "up to date" in policy("install").stdout and not list(tmp_path.glob("*backup*"))
    assert kinds(policy("check", "--json")) == (0, [])
    assert kinds(policy("check", "--json", version="25.05")) == (1, ["wrong_version"])
    (tmp_path / "slurmkit.toml").write_text('overlap = "all"')
    assert kinds(policy("check", "--json")) == (1, ["out_of_date"])

    assert "does nothing" in policy("uninstall").stdout
    assert simulate(live.read_bytes(), ["srun", "--pty", "sh"], {}, NEWEST).added == [{}]
    (tmp_path / "slurm.conf").write_text("")
    assert policy("uninstall").returncode == 0 and not live.exists()


def test_bad_settings_leave_the_installed_filter_as_it_was(policy, tmp_path):
    policy("install")
    (tmp_path / "bad.toml").write_text('gres_nome = "off"')
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    done = policy("install", "--config", tmp_path / "bad.toml")
    assert done.returncode == 2 and "bad.toml: unknown key 'gres_nome'; did you mean gres_none?" in done.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("linked", [False, True])
def test_the_sites_filter_keeps_running_and_comes_back_whole(policy, tmp_path, linked):
    live = tmp_path / "cli_filter.lua"
    if linked:
        live.symlink_to("ours.lua")
    live.write_bytes(SITE)
    enable(tmp_path)
    policy("install")
    policy("install", version="22.05")
    policy("install")
    assert policy("preview", "--no-job", "srun", "--pty", "sh").stdout == "srun --qos=site --overlap --pty sh\n"
    assert policy("preview", "--", "sbatch", "-A", "banned").returncode == 1
    policy("uninstall")
    assert (live.read_bytes(), live.is_symlink()) == (SITE, linked)


def test_a_filter_that_fails_is_not_let_through():
    lua = render(Settings(), NEWEST)
    for damaged in (lua[:-500], lua.replace('job:any("overlap"', 'job:nothing("overlap"')):
        with pytest.raises(PolicyError, match=r"fails in Lua 5\.1"):
            run_sample_commands(damaged.encode(), NEWEST)


def test_a_trial_of_the_sites_filter_changes_nothing(policy, tmp_path):
    (tmp_path / "cli_filter.lua").write_text(f'os.execute("touch {tmp_path}/ran")')
    assert "own filter did not load" in policy("install").stderr
    assert not (tmp_path / "ran").exists()


def test_preview_needs_no_cluster():
    done = run_slurmkit("policy", "preview", "--json", "--job", "--gres=gpu:1", "--", "srun", "tensorboard", "a b")
    assert json.loads(done.stdout)["command"] == ["srun", "--overlap", "--gres=none", "tensorboard", "a b"]
    assert run_slurmkit("policy", "preview", "--", "ls").returncode == 2


@pytest.mark.parametrize(
    "files",
    [
        {"slurm.conf": "ClusterName=Big\nInclude %c.conf", "big.conf": "CliFilterPlugins=lua"},
        {"slurm.conf": "Include d/a.conf", "d/a.conf": "Include d/b.conf", "d/b.conf": 'CliFilterPlugins="a, lua"'},
        {"slurm.conf": "Include d/a.conf", "d/a.conf": "Include b.conf", "d/b.conf": "CliFilterPlugins=lua"},
        {"slurm.conf": "Include only-on-the-nodes.conf"},
        {"slurm.conf": "Include slurm.conf"},
        {
            "slurm.conf": "Include d/a.conf",
            "d/a.conf": "Include b.conf",
            "d/b.conf": "CliFilterPlugins=lua",
            "b.conf": "",
        },
        {},
    ],
    ids=["%c", "from-the-top", "from-beside", "missing", "a-loop", "two-candidates", "no-slurm.conf"],
)
def test_uninstall_leaves_a_filter_wherever_lua_may_be_enabled(policy, tmp_path, monkeypatch, files):
    monkeypatch.setenv("PATH", "")  # so that no Slurm on this machine settles a doubt
    policy("install")
    (tmp_path / "slurm.conf").unlink()
    write_tree(f"{tmp_path}/", files)
    assert "does nothing" in policy("uninstall").stdout and (tmp_path / "cli_filter.lua").exists()


REFUSING = """# Ours.
[[rules]]
lua = "closed.lua"
[[tests]]
command = "sbatch -A closed x"
refused_by = "closed"
"""
CLOSED = 'return { name = "closed", level = "refuse", run = function(job) return job.account == "closed" and "no" end }'


@pytest.fixture
def elsewhere(tmp_path_factory):
    """Settings that are not beside slurm.conf."""
    folder = tmp_path_factory.mktemp("settings")
    write_tree(f"{folder}/", {"site.toml": REFUSING, "closed.lua": CLOSED})
    return folder / "site.toml"


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def test_the_filter_keeps_its_settings_through_an_upgrade(policy, tmp_path, elsewhere):
    enable(tmp_path)
    policy("install", "--config", elsewhere)
    shutil.rmtree(elsewhere.parent)
    assert kinds(policy("check", "--json")) == (0, ["can_be_passed"])  # by a default account
    assert kinds(policy("check", "--json", version="25.05")) == (1, ["wrong_version"])
    assert policy("install", version="25.05").returncode == policy("check", version="25.05").returncode == 0
    assert "[closed]" in policy("preview", "--", "sbatch", "-A", "closed", version="25.05").stderr
    assert (policy("show").stdout, policy("show", "closed.lua").stdout) == (REFUSING, CLOSED)
    policy("install", "--config", os.devnull)
    assert policy("preview", "--", "sbatch", "-A", "closed").returncode == 0


def test_an_edited_file_is_noticed_but_installed_only_when_named(policy, tmp_path, elsewhere):
    enable(tmp_path)
    policy("install", "--config", elsewhere)
    elsewhere.write_text(f"# Only a comment.\n{REFUSING}")
    assert kinds(policy("check", "--json")) == (0, ["can_be_passed"])
    elsewhere.write_text('overlap = "off"')
    assert f"install --config {elsewhere}" in policy("check").stdout
    assert f"{elsewhere} differs" in policy("install").stderr and policy("show").stdout == REFUSING


def test_a_configless_node_is_healthy_and_loses_nothing(policy, tmp_path, tmp_path_factory):
    enable(tmp_path)
    write_tree(f"{tmp_path}/", {"slurmkit.toml": REFUSING, "closed.lua": CLOSED})
    (tmp_path / "cli_filter.lua").write_bytes(SITE)
    policy("install")
    cache = tmp_path_factory.mktemp("conf-cache")
    for name in ("slurm.conf", "more.conf", "cli_filter.lua"):
        shutil.copy(tmp_path / name, cache)
    assert run_slurmkit("policy", "check", "--conf-dir", cache, "--slurm-version=24.11").returncode == 0
    (tmp_path / "slurmkit.toml").unlink()
    assert json.loads(policy("install", "--json").stdout)["changed"] is False


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (b"function (", "cli_filter.site.lua:1:"),
        (SITE + b"return -1", "returns an error"),
        (b"-- cut", "defines none"),
        (None, "is missing"),
    ],
    ids=["syntax", "returns an error", "no hook", "absent"],
)
def test_a_broken_site_filter_is_refused_and_the_working_one_stays(policy, tmp_path, source, words):
    enable(tmp_path)
    (tmp_path / "cli_filter.lua").write_bytes(SITE)
    policy("install")
    aside = tmp_path / "cli_filter.site.lua"
    aside.unlink()
    if source:
        aside.write_bytes(source)
    before, done = contents(tmp_path), policy("install", version="25.05")
    assert done.returncode == 2 and words in done.stderr and contents(tmp_path) == before
    policy("uninstall")
    assert simulate((tmp_path / "cli_filter.lua").read_bytes(), ["sbatch", "-A", "banned"], {}, NEWEST).refused


@pytest.mark.parametrize(
    ("source", "refuses"),
    [("function (", False), ("function slurm_cli_pre_submit() return -1 end", True)],
    ids=["syntax", "one hook"],
)
def test_uninstall_puts_no_filter_in_place_that_slurm_could_not_load(policy, tmp_path, source, refuses):
    enable(tmp_path)
    policy("install")
    (tmp_path / "cli_filter.site.lua").write_text(source)
    policy("install")
    policy("uninstall")
    assert simulate((tmp_path / "cli_filter.lua").read_bytes(), ["sbatch"], {}, NEWEST).refused is refuses


def test_an_empty_site_filter_drops_it(policy, tmp_path):
    enable(tmp_path)
    (tmp_path / "cli_filter.lua").write_bytes(SITE)
    policy("install")
    (tmp_path / "cli_filter.site.lua").write_text("")
    assert policy("install").returncode == policy("preview", "--", "sbatch", "-A", "banned").returncode == 0
    assert "does nothing" in policy("uninstall").stdout


def test_a_failing_test_stops_the_install(policy, tmp_path, elsewhere):
    elsewhere.write_text(REFUSING.replace("-A closed", "-A open"))
    done = policy("install", "--config", elsewhere, "--force", "--json")
    assert kinds(done) == (1, ["test_failed"]) and not (tmp_path / "cli_filter.lua").exists()
    assert (rendered := policy("render", "--config", elsewhere)).returncode == 1 and not rendered.stdout


def test_a_test_that_may_try_nothing_is_pointed_out(policy, elsewhere):
    elsewhere.write_text('[[tests]]\ncommand = "sbatch --gpuz=1 gone.sh"')
    done = policy("install", "--config", elsewhere)
    assert done.returncode == 0 and "no option --gpuz=1" in done.stderr and "no script gone.sh" in done.stderr


def test_check_runs_the_tests_too(policy, tmp_path):
    enable(tmp_path)
    (tmp_path / "cli_filter.lua").write_text(
        render(parse_settings('tests = [{ command = "sbatch -c2 x", warned_by = [] }]'), NEWEST)
    )
    assert kinds(policy("check", "--json", version=NEWEST)) == (1, ["test_failed"])


def test_install_says_whether_anything_changed_and_a_dry_run_changes_nothing(policy, tmp_path, elsewhere):
    def changed(*options):
        return json.loads(policy("install", "--json", "--config", elsewhere, *options).stdout)["changed"]

    assert changed()
    before = contents(tmp_path)
    assert not changed() and not changed("--dry-run")
    elsewhere.with_name("closed.lua").write_text(CLOSED.replace('"no"', '"never"'))
    elsewhere.write_text(f'overlap = "all"\n{REFUSING}')
    printed = policy("install", "--dry-run", "--config", elsewhere).stdout
    assert '\n+overlap = "all"\n' in printed and "+++ closed.lua (new)" in printed and "would install" in printed
    assert changed("--dry-run") and contents(tmp_path) == before


def test_a_staging_root_does_not_leak(tmp_path):
    conf = "Include /etc/slurm/more.conf"
    write_tree(
        f"{tmp_path}/",
        {"etc/slurm/slurm.conf": conf, "etc/slurm/more.conf": "CliFilterPlugins=lua", "opt/site.toml": ""},
    )
    options = ("--root", tmp_path, "--slurm-version=24.11")
    assert run_slurmkit("policy", "install", *options, "--config", tmp_path / "opt/site.toml").returncode == 0
    lua = (tmp_path / "etc/slurm/cli_filter.lua").read_text()
    assert str(tmp_path) not in lua and '"/opt/site.toml"' in lua
    assert run_slurmkit("policy", "check", *options, "--conf-dir=/etc/slurm").returncode == 0


def test_a_damaged_filter_does_not_lose_the_settings_in_silence(policy, tmp_path, elsewhere):
    policy("install", "--config", elsewhere)
    live = tmp_path / "cli_filter.lua"
    live.write_bytes(live.read_bytes()[:-900])
    assert policy("install").returncode == 0 and policy("show").stdout == REFUSING
    live.write_bytes(live.read_bytes()[:-900])
    elsewhere.unlink()
    assert (done := policy("install")).returncode == 2 and "give them with --config" in done.stderr


PRIVATE = """# secret: the vendor's price
[[rules]]
lua = "late.lua"   # secret

[[tests]]
command = "sbatch --wrap true"
user = "secret"
warned_by = "late"
"""
LATE = """--[==[ secret ]] secret
]==] local text = "a -- b" .. [[ --c]] -- secret
return { name = "late", level = "warn", run = function() return text end }
"""


@pytest.mark.parametrize("hidden", ["site.toml", "late.lua"])
def test_the_filter_has_no_comment_or_test_of_private_settings(policy, tmp_path, hidden):
    write_tree(f"{tmp_path}/", {"site.toml": PRIVATE, "late.lua": LATE})
    enable(tmp_path)
    policy("install", "--config", tmp_path / "site.toml")
    assert "secret" in (live := tmp_path / "cli_filter.lua").read_text()
    (tmp_path / hidden).chmod(0o600)
    assert kinds(policy("check", "--json")) == (1, ["out_of_date"])
    assert "all tests pass" in policy("install").stdout
    assert "secret" not in live.read_text() and policy("show").stdout == PRIVATE
    assert kinds(policy("check", "--json")) == (0, [])
    (tmp_path / "site.toml").unlink()  # as for a user, who cannot read it
    assert "secret" not in policy("show").stdout + policy("show", "late.lua").stdout
    assert kinds(policy("check", "--json")) == (0, []) and "nothing changed" in policy("install").stdout
    assert "a -- b --c" in policy("preview", "--", "sbatch", "--wrap", "true").stderr


def test_render_names_a_group_that_it_cannot_find(policy, tmp_path):
    (tmp_path / "slurmkit.toml").write_text("""rules = [{ name = "a", when = 'in_group("absent")', warn = "b" }]""")
    assert "knows no group 'absent'" in policy("render").stderr


ENFORCING = 'enforce = true\nrules = [{ name = "closed", when = \'partition == "old"\', refuse = "closed" }]\n'


def test_enforce_installs_the_controllers_file_and_never_leaves_it_missing(policy, tmp_path):
    live, settings = tmp_path / "job_submit.lua", tmp_path / "slurmkit.toml"
    (tmp_path / "slurm.conf").write_text("CliFilterPlugins=lua\nJobSubmitPlugins=require_timelimit\n")
    settings.write_text(ENFORCING)
    assert "would install" in policy("install", "--dry-run").stdout and not live.exists()
    assert policy("install").stdout.endswith("\nJobSubmitPlugins=require_timelimit,lua\n")
    assert live.read_text() == policy("render", "--job-submit").stdout
    assert "not_enabled" in kinds(policy("check", "--json"))[1]

    (tmp_path / "slurm.conf").write_text("CliFilterPlugins=lua\nJobSubmitPlugins=lua\n")
    before = contents(tmp_path)
    assert policy("check").returncode == policy("install").returncode == 0 and contents(tmp_path) == before
    assert (
        policy(
            "preview", "--user=nobody", "--job=-pnew", "--", "scontrol", "update", "job=1", "partition=old"
        ).returncode
        == 1
    )
    for damage, kind in ((live.read_text()[:-200], "does_not_load"), ("", "not_installed")):
        live.write_text(damage)
        assert kind in kinds(policy("check", "--json"))[1]
        stamp = live.stat().st_mtime
        assert (
            policy("install").returncode == policy("check").returncode == 0 and live.stat().st_mtime >= int(stamp) + 1
        )

    settings.write_text(ENFORCING.replace("true", "false"))
    assert "now does nothing; take lua out of JobSubmitPlugins" in policy("install").stdout
    assert "function slurm_job_modify() return 0 end" in live.read_text() and policy("check").returncode == 0
    assert "enforce = true" in policy("render", "--job-submit").stderr


def test_a_sites_filter_may_find_its_modules_beside_itself(policy, tmp_path):
    enable(tmp_path)
    own = """package.path = debug.getinfo(1, "S").source:match("^@(.*/)") .. "?.lua;" .. package.path
    local limits = require("limits")
    function slurm_cli_pre_submit(options) return options.account == limits.closed and -1 or 0 end"""
    write_tree(f"{tmp_path}/", {"cli_filter.lua": own, "limits.lua": 'return { closed = "old" }'})
    assert (policy("install").returncode, policy("install").stderr) == (0, "")
    assert [policy("preview", "--", "sbatch", "-A", name, "--wrap=x").returncode for name in ("old", "new")] == [1, 0]


OWN_JOB_SUBMIT = "function slurm_job_submit() return 0 end\nfunction slurm_job_modify() return 0 end\n"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_slurms_user_can_always_read_a_private_job_submit(policy, tmp_path):
    live = tmp_path / "job_submit.lua"
    write_tree(
        f"{tmp_path}/", {"slurm.conf": "SlurmUser=nobody", "slurmkit.toml": ENFORCING, live.name: OWN_JOB_SUBMIT}
    )
    live.chmod(0o600)
    for action in ("install", "uninstall"):
        assert policy(action).returncode == 0
        assert (live.stat().st_uid, live.stat().st_mode & 0o777) == (pwd.getpwnam("nobody").pw_uid, 0o600)
    assert live.read_text() == OWN_JOB_SUBMIT


def test_uninstall_puts_back_no_broken_script_in_place_of_a_damaged_file(policy, tmp_path):
    live = tmp_path / "job_submit.lua"
    write_tree(f"{tmp_path}/", {"slurmkit.toml": ENFORCING, live.name: OWN_JOB_SUBMIT})
    policy("install")
    write_tree(f"{tmp_path}/", {live.name: live.read_text()[:-200], "job_submit.site.lua": f"{OWN_JOB_SUBMIT}if"})
    assert "job_submit.lua now does nothing" in policy("uninstall").stdout
    assert (tmp_path / "job_submit.site.lua").exists()
