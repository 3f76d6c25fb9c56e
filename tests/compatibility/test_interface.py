"""Today's names, parameters, flags and JSON keys include those of 0.1.0."""

import json
import operator
import os
import pkgutil
import sys

import pytest

import slurmkit
from tests.command import run_slurmkit
from tests.compatibility.release import IN_A_JOB, STORED, flags_of, keys_of, parameters_of, recorded, report_of

INTERFACE = recorded("interface.json")
LOGS = STORED.parent / "requeue/24.11"


def test_every_name_is_still_public():
    assert set(INTERFACE["names"]) - set(slurmkit.__all__) == set()


@pytest.mark.parametrize(("name", "old"), INTERFACE["parameters"].items(), ids=INTERFACE["parameters"])
def test_parameters_keep_their_kinds_defaults_and_places(name, old):
    new = parameters_of(operator.attrgetter(name)(slurmkit))
    assert {parameter: new.get(parameter) for parameter in old} == old
    positional = [parameter for parameter, form in old.items() if "POSITIONAL" in form]
    assert list(new)[: len(positional)] == positional
    added = {parameter: form for parameter, form in new.items() if parameter not in old}
    assert all("=" in form or form.startswith("VAR_") for form in added.values()), f"old calls do not give {added}"


@pytest.mark.parametrize("name", INTERFACE["bases"])
def test_classes_keep_their_bases(name):
    bases = {pkgutil.resolve_name(base) for base in INTERFACE["bases"][name]}
    assert bases - set(getattr(slurmkit, name).__mro__) == set()


@pytest.mark.parametrize("command", INTERFACE["flags"])
def test_commands_keep_their_flags(command):
    assert set(INTERFACE["flags"][command]) - flags_of(command) == set()


# Each of these has something in every list of its report, so that the keys inside show.


def explain(folder):
    return run_slurmkit("explain", "--json", env=os.environ | IN_A_JOB)


def lint(folder):
    return run_slurmkit("lint", "--json", "--slurm-version=24.11", STORED / "job.sbatch")


def policy_check(folder):
    return run_slurmkit("policy", "check", "--json", "--slurm-version=24.11", "--conf-dir", folder)


def policy_preview(folder):
    return run_slurmkit("policy", "preview", "--json", "--slurm-version=24.11", "--", "sbatch", "-c2", "job.sh")


def spank_check(folder):
    return run_slurmkit("spank", "check", "--json", "--slurm-version=24.11", "--conf-dir", folder)


def run(folder):
    return run_slurmkit("run", "--json", "-j1", "-", input="exit 3\n")


def why_job(folder):
    job = json.loads((LOGS / "jobs.json").read_text())["missing"]
    log = (LOGS / "slurmctld.log").read_text()
    stamp = next(line for line in log.splitlines() if f"JobId={job} " in line).split()[0]
    return run_slurmkit("why", job, "--json", "--log=-", input=f"{log}{stamp} a site's plugin saw JobId={job}\n")


def why_all(folder):
    return run_slurmkit("why", "--json", "--log", LOGS / "slurmctld.log")


def pid(folder):
    if sys.platform != "linux":
        pytest.skip("/proc is Linux's")
    return run_slurmkit("pid", "--json", os.getpid())


REPORTS = (explain, lint, policy_check, policy_preview, spank_check, run, why_job, why_all, pid)


@pytest.mark.parametrize("make", REPORTS)
def test_reports_keep_their_keys(make, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))  # not this machine's own policy
    assert set(INTERFACE["keys"][make.__name__]) - keys_of(report_of(make(tmp_path))) == set()
