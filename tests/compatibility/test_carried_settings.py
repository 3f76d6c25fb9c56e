"""The filter and the plugin's line that commit b453ae7 installed, which carry their settings."""

import pytest

from slurmkit.site.config.settings import load_settings
from slurmkit.site.plugin import plugstack
from slurmkit.slurm.conf import SlurmConf
from tests.command import run_slurmkit
from tests.compatibility.release import STORED, report_of

CARRYING = STORED.with_name("release-b453ae7")
COMMANDS = ["sbatch --gres=gpu:2 x", "sbatch -n3 x", "sbatch -p gpu x", "sbatch -A closed x"]


@pytest.fixture
def policy(tmp_path):
    """Runs `slurmkit policy` on a node that has only the installed files."""
    for name in ("cli_filter.lua", "cli_filter.site.lua", "plugstack.conf"):
        (tmp_path / name).write_bytes((CARRYING / name).read_bytes())
    (tmp_path / "slurm.conf").write_text("CliFilterPlugins=lua\n")

    def run(action, *arguments):
        version = [] if action in ("show", "uninstall") else ["--slurm-version=24.11"]
        return run_slurmkit("policy", action, "--conf-dir", tmp_path, *version, *arguments)

    return run


def previews(policy):
    return [report_of(policy("preview", "--json", "--", *command.split())) for command in COMMANDS]


def test_an_upgrade_keeps_the_settings_the_lua_rule_and_the_sites_filter(policy, tmp_path):
    before = previews(policy)
    assert [one["refused"] for one in before] == [False, False, True, True] and "--mem=120G" in before[0]["command"]
    assert "installed" in policy("install").stdout and policy("check").returncode == 0
    assert previews(policy) == before
    assert policy("show").stdout == (CARRYING / "slurmkit.toml").read_text()
    assert policy("show", "even_tasks.lua").stdout == (CARRYING / "even_tasks.lua").read_text()
    policy("uninstall")
    assert (tmp_path / "cli_filter.lua").read_bytes() == (CARRYING / "cli_filter.site.lua").read_bytes()


@pytest.mark.usefixtures("policy")
def test_the_plugins_line_gives_back_its_settings(tmp_path):
    line = plugstack.registered(SlurmConf(tmp_path))
    assert line.settings().spank == load_settings(CARRYING / "slurmkit.toml").spank
