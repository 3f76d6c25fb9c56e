"""Validating a filter before it goes live: in every Lua that Slurm may have, and against the site's [[tests]]."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from slurmkit.findings import Finding
from slurmkit.notation.releases import Release
from slurmkit.site import PolicyError
from slurmkit.site.config.policy_tests import why_it_fails
from slurmkit.site.config.settings import Rollout, Settings, parse_settings
from slurmkit.site.filters.kinds import LuaFile
from slurmkit.site.filters.render import loadable, render_rules
from slurmkit.site.sandbox import LUA_VERSIONS, LuaError, Sandbox
from slurmkit.site.simulator import Simulator, Submission
from slurmkit.site.users import User

_IN_A_JOB = {"SLURM_JOB_ID": "1", "SLURM_JOB_CPUS_PER_NODE": "4"}
_SAMPLE_COMMANDS: tuple[tuple[list[str], dict[str, str]], ...] = (
    (["sbatch", "-c2", "job.sh"], {}),
    # Every fact is known here, so no error in a rule can pass for an unknown fact.
    ("sbatch -A a -q q -p p -N1 -n1 --gres=gpu:a:1 --mem=1G -t5 job.sh".split(), {}),
    (["salloc", "--gres=none", "--gpus=1"], {"SLURM_JOB_ID": "1"}),
    (["srun", "python", "-m", "tensorboard"], _IN_A_JOB),
    (["srun", "-n1", "hostname"], _IN_A_JOB | {"SLURM_CPUS_PER_TASK": "2"}),
    (["scontrol", "update", "JobId=1", "Partition=p", "NumTasks=2"], {}),
)


def run_sample_commands(
    lua: bytes, release: Release, rollout: Rollout | None = None, job_submit: bytes | None = None
) -> None:
    """Run a few commands through the filter in every Lua. Raises if a rule fails, unless for want of a cluster."""
    user = User((*rollout.users, "user")[0], frozenset(rollout.groups)) if rollout else User("user", frozenset())
    for lua_version in LUA_VERSIONS:
        simulator = Simulator(lua, release, lua_version, job_submit=job_submit)
        for words, environ in _SAMPLE_COMMANDS:
            simulator.sandbox.lacked_something = False
            for failure in simulator.submit(Submission(words, environ, user=user)).failures:
                if failure.part == "policy" or (failure.part == "rule" and not simulator.sandbox.lacked_something):
                    raise PolicyError(f"the filter fails in Lua {simulator.sandbox.version}: {failure.message}")


def _why_it_does_not_load(source: bytes, path: Path, kind: LuaFile, sandbox: Sandbox) -> str | None:
    sandbox.environ = os.environ
    try:
        status = sandbox.call(sandbox.compile(source, str(path)))
    except LuaError as error:
        return str(error)
    if isinstance(status, (int, float)) and status:
        return "it returns an error"
    if not sandbox.run(f"return {' or '.join(kind.hooks)}"):
        return f"it defines none of the functions that Slurm calls, such as {kind.hooks[-2]}"
    return None


def check_sites_own(source: bytes, path: Path, kind: LuaFile, lua_versions: Sequence[str]) -> Finding | None:
    """Load the site's own filter or job_submit.lua.

    Raises if it cannot load in any of these Luas. Returns a warning if only a real cluster could tell.
    """
    if not loadable(source).strip():
        return None
    sandboxes = [Sandbox(version) for version in lua_versions]
    causes = [_why_it_does_not_load(loadable(source), path, kind, sandbox) for sandbox in sandboxes]
    if not all(causes):
        return None
    for cause, sandbox in zip(causes, sandboxes):
        if sandbox.lacked_something:
            message = f"in a trial without Slurm, the site's own {kind.noun} did not load: {cause}"
            return Finding("site_filter_untried", message, "submit a job to see that it loads in Slurm")
    raise PolicyError(f"{path} does not load, so its rules would stop: {causes[0]}; correct it. Nothing was changed")


def simulator_of_rules(settings: Settings, release: Release) -> Simulator:
    """Return a simulator of the rules alone, without [rollout] and without the site's own Lua."""
    lua, job_submit = render_rules(replace(settings, rollout=None), release)
    return Simulator(lua, release, job_submit=job_submit)


def simulator_of_facts(settings: Settings, release: Release) -> Simulator:
    """Return a simulator whose `facts` are those that the first rule would see."""
    idle = parse_settings('rules = [{ name = "idle", when = false, warn = "never" }]')  # only rules bring in facts
    return simulator_of_rules(replace(settings, rules=idle.rules), release)


def failing_tests(settings: Settings, release: Release) -> list[Finding]:
    if not settings.tests:
        return []
    simulator = simulator_of_rules(settings, release)
    causes = (why_it_fails(test, simulator.submit(test.submission_for(release)), release) for test in settings.tests)
    return [Finding("test_failed", cause, "correct the rule or the test") for cause in causes if cause]


def doubtful_tests(settings: Settings, release: Release) -> list[Finding]:
    """Find the tests that may pass without trying what their author meant."""
    return [
        Finding("doubtful_test", f"{test.position}: {doubt}", "see that the command says what you meant")
        for test in settings.tests
        for doubt in test.submission.doubts(release)
    ]
