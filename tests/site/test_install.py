"""The policy commands, on a directory."""

import json
import os

import pytest

from slurmkit.notation.releases import NEWEST
from slurmkit.site import PolicyError
from slurmkit.site.render import render
from slurmkit.site.settings import Settings
from slurmkit.site.simulate import simulate
from slurmkit.site.trial import try_out
from tests.command import run_slurmkit
from tests.replay import write_tree

SITE = b"""\xef\xbb\xbf#!/usr/bin/lua\r
-- caf\xe9 ]] "\\\r
function slurm_cli_setup_defaults(options) options.qos = "site" return slurm.SUCCESS end
function slurm_cli_pre_submit(options) return options.account == "banned" and slurm.ERROR or slurm.SUCCESS end
function slurm_cli_post_submit() return slurm.SUCCESS end
"""


@pytest.fixture
def policy(tmp_path):
    def run(action, *arguments, version="24.11"):
        versioned = [] if action == "uninstall" else ["--slurm-version", version]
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
            try_out(damaged.encode(), NEWEST)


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
