"""Settings of format 1, and the files that 0.1.0 installed from them, under today's commands."""

import os
import re
import shlex

import pytest

from slurmkit.site.config.settings import load_settings, parse_settings
from tests.command import run_slurmkit
from tests.compatibility.release import STORED, recorded, report_of

RESULTS = recorded("results.json")
# Slurm 20.11 has warnings that later releases lack, so it takes two filters to show every level.
FILTERS = {"24.11": "cli_filter.lua", "20.11": "cli_filter-20.11.lua"}
SITES_FILTER = (STORED / "cli_filter.site.lua").read_bytes()


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder in place of /etc/slurm, as 0.1.0 left it."""
    for name in ("slurmkit.toml", "cli_filter.lua", "cli_filter.site.lua", "plugstack.conf"):
        restore(name, tmp_path / name)
    (tmp_path / "slurm.conf").write_text("CliFilterPlugins=lua\n")
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    return tmp_path


def restore(name, path):
    path.write_bytes((STORED / name).read_bytes().replace(b"/etc/slurm", os.fsencode(path.parent)))
    path.chmod(0o644)


def preview(case, *options):
    arguments = ("--json", "--slurm-version", case["slurm"], *options, *shlex.split(case["arguments"]))
    done = run_slurmkit("policy", "preview", *arguments, env=os.environ | case["variables"])
    report = report_of(done)
    return {
        "status": done.returncode,
        "command": shlex.join(report["command"]),
        "refused": report["refused"],
        "messages": report["messages"],
    }


def without_wording(result):
    """Today's rules may say it differently. Which of them spoke must stay."""
    return result | {"messages": [re.findall(r"\[(\w+)\]$", message) for message in result["messages"]]}


def lint(version, *options):
    report = report_of(run_slurmkit("lint", "--json", "--slurm-version", version, *options, STORED / "job.sbatch"))
    assert all(finding["message"] and finding["fix"] for finding in report["findings"])
    return [f"{finding['line']}: {finding['rule']}" for finding in report["findings"]]


def check(command):
    report = report_of(run_slurmkit(command, "check", "--json", "--slurm-version=24.11"))
    return [finding["kind"] for finding in report["findings"]]


def succeed(*arguments):
    done = run_slurmkit(*arguments)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", RESULTS["preview with the settings"])
def test_the_settings_mean_what_they_did(site, name):
    case = RESULTS["preview with the settings"][name]
    assert without_wording(preview(case, "--config", site / "slurmkit.toml")) == without_wording(case["result"])


def test_lint_follows_the_settings(site):
    assert lint("24.11", "--config", site / "slurmkit.toml") == RESULTS["lint"]["24.11"]


@pytest.mark.parametrize("name", RESULTS["preview with the filter"])
def test_preview_shows_what_the_old_filter_does(site, name):
    case = RESULTS["preview with the filter"][name]
    restore(FILTERS[case["slurm"]], site / "cli_filter.lua")
    assert preview(case) == case["result"]


@pytest.mark.parametrize("version", FILTERS)
def test_lint_has_the_old_filters_warnings_levels_and_defaults(site, version):
    restore(FILTERS[version], site / "cli_filter.lua")
    assert lint(version) == RESULTS["lint"][version]


def test_the_old_filter_counts_and_not_settings_that_were_changed_since(site):
    (site / "slurmkit.toml").write_text('overlap = "off"\n')
    case = RESULTS["preview with the filter"]["defaults and a warning"]
    assert preview(case) == case["result"]
    assert lint("24.11") == RESULTS["lint"]["24.11"]


def test_check_finds_nothing_worse_than_out_of_date(site):
    assert check("policy") in ([], ["out_of_date"])


def test_install_upgrades_the_filter_and_keeps_the_sites_own(site):
    # A change shows that the filter was replaced, even by a slurmkit that would render the same text.
    settings = site / "slurmkit.toml"
    settings.write_text(settings.read_text().replace('"4:00:00"', '"5:00:00"'))
    succeed("policy", "install", "--slurm-version=24.11", "--config", settings)
    assert check("policy") == []

    case = RESULTS["preview with the filter"]["defaults and a warning"]
    expected = case["result"] | {"command": case["result"]["command"].replace("4:00:00", "5:00:00")}
    assert without_wording(preview(case)) == without_wording(expected)
    assert preview(RESULTS["preview with the filter"]["the site's own refusal"])["refused"]

    succeed("policy", "uninstall")
    assert (site / "cli_filter.lua").read_bytes() == SITES_FILTER


@pytest.mark.parametrize("file_is", ["gone", "changed", "kept"])
@pytest.mark.parametrize("version", FILTERS)
def test_a_bare_install_keeps_what_config_gave_to_the_old_filter(site, version, file_is):
    given, original = site / "given.toml", load_settings(site / "slurmkit.toml")
    restore(FILTERS[version], site / "cli_filter.lua")
    (site / "cli_filter.lua").write_bytes(
        (site / "cli_filter.lua").read_bytes().replace(b"slurmkit.toml", b"given.toml")
    )
    (site / "slurmkit.toml").rename(given)
    if file_is == "gone":
        given.unlink()
    elif file_is == "changed":
        given.write_text('overlap = "off"')
    succeed("policy", "install", f"--slurm-version={version}")
    for case in RESULTS["preview with the filter"].values():
        if case["slurm"] == version:
            assert without_wording(preview(case)) == without_wording(case["result"])
    carried = parse_settings(run_slurmkit("policy", "show").stdout)
    assert (carried == original) is (file_is == "kept")
    assert sorted(map(repr, carried.defaults)) == sorted(map(repr, original.defaults))


def test_uninstall_restores_the_sites_filter_byte_for_byte(site):
    succeed("policy", "uninstall")
    assert (site / "cli_filter.lua").read_bytes() == SITES_FILTER


def test_spank_finds_the_old_line_and_takes_only_that_out(site):
    assert check("spank") == ["missing"]  # the compiled plugin is not stored
    plugin = site / "slurmkit-spank.so"
    plugin.touch()
    succeed("spank", "uninstall")
    assert (site / "plugstack.conf").read_text() == "# The site's own plugins\noptional other.so verbose=1\n"
    assert not plugin.exists()
