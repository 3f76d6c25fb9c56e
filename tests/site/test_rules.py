"""Each rule, in the stand-in for Slurm. tests/cluster/test_policy.py holds the stand-in to the real thing."""

import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmkit.notation.gres import count_gres_gpus
from slurmkit.notation.options import parse_command_line
from slurmkit.notation.releases import Release
from slurmkit.notation.srun_variables import OPTION_OF_VARIABLE
from slurmkit.site.config.settings import parse_settings
from slurmkit.site.filters.render import render
from slurmkit.site.job_shape import predict_batch_variables
from slurmkit.site.sandbox import LUA_VERSIONS, lua_value
from tests.site.simulating import simulate


def run(command, job=None, settings="", slurm="24.11", environ=None, files=None):
    """The outcome, which must be the same in every Lua."""
    version = Release(slurm)
    lua = render(parse_settings(settings), version).encode()
    options = parse_command_line("sbatch", (job or "").split(), version)[0].options
    variables = {} if job is None else predict_batch_variables(options, version)
    outcomes = [
        simulate(lua, shlex.split(command), variables | (environ or {}), version, files=files, lua_version=lua_version)
        for lua_version in LUA_VERSIONS
    ]
    assert all(outcome == outcomes[0] for outcome in outcomes)
    assert not outcomes[0].failures and not any("failed" in message for message in outcomes[0].messages)
    return outcomes[0]


def added(*arguments, **keywords):
    return run(*arguments, **keywords).added[0]


@pytest.mark.parametrize(
    ("command", "first_mode"),
    [
        ("srun --pty bash", "helpers"),
        ("srun --resv-ports=1 ./server", "helpers"),
        ("srun /opt/bin/tensorboard", "helpers"),
        ("srun prog", "whole-job"),
        ("srun -N2 -n4 -c2 --mem=1G --gres=gpu:2 prog", "whole-job"),
        ("srun -n2 -c4 prog", "whole-job"),
        ("srun --mem=0 prog -n1", "whole-job"),
        *(
            (f"srun {smaller} prog", "all")
            for smaller in ("-n2", "-c1", "-N1", "-w n2", "--exact", "--mem=500M", "--gres=gpu:1", "--mem-per-cpu=1")
        ),
        ("srun --exclusive --pty bash", None),
        ("srun --pty a : --exclusive b", None),
        ("srun --interactive --pty bash", None),
        ("sbatch job.sh", None),
    ],
)
def test_each_overlap_mode_adds_to_the_one_before(command, first_mode):
    modes = ["off", "helpers", "whole-job", "all"]
    job = "-N2 -n4 -c2 --mem=1G --gres=gpu:2"
    overlapping = [mode for mode in modes if "overlap" in added(command, job, f'overlap = "{mode}"')]
    assert overlapping == (modes[modes.index(first_mode) :] if first_mode else [])


def parent(title):
    return {"/proc/9/stat": "9 (a) b) S 5 0", "/proc/5/cmdline": f"slurmstepd: [{title}]"}


@pytest.mark.parametrize(
    ("step_id", "files", "nested"),
    [
        ("0", {}, True),
        ("-5", {}, False),
        ("4294967290", {}, False),
        ("0", parent("1.0"), True),
        ("0", parent("1.batch"), False),
        ("0", parent("2.0"), False),
        ("0", {"/proc/self/cgroup": "0::/slurmstepd.scope/job_1/step_batch/user\n"}, False),
    ],
)
def test_an_srun_inside_a_step_overlaps(step_id, files, nested):
    environ = {"SLURM_STEP_ID": step_id, "SLURM_TASK_PID": "9"}
    assert ("overlap" in added("srun prog", "", environ=environ, files=files)) is nested


@pytest.mark.parametrize(
    ("command", "dropped"),
    [
        ("tensorboard --logdir x", True),
        ("python3.11 -u -X dev -m tensorboard.main", True),
        ("python -umtensorboard", True),
        ("python train.py --logger tensorboard", False),
        ("python train.py -m tensorboard", False),
        ("python -c pass -m tensorboard", False),
        ("python -m tensorboard_trainer", False),
        ("/opt/tensorboard/train", False),
        ("httpXserver", False),
        ("--gres=gpu:1 tensorboard", False),
        ("-G1 tensorboard", False),
        ("tensorboard : train", False),
    ],
)
def test_helpers_lose_their_gpus_with_one_line(command, dropped):
    outcome = run(f"srun {command}", "--gpus=1")
    assert (outcome.added[0].get("gres") == "none") is dropped
    assert len(outcome.messages) == dropped


def test_gres_none_modes():
    assert added("srun prog", "--gres=gpu:1", 'gres_none = "unrequested"') == {"gres": "none"}
    assert added("srun orted", "--gres=gpu:1", 'gres_none = "unrequested"') == {}
    assert added("srun prog", "--gpus-per-task=1", 'gres_none = "unrequested"') == {}
    assert added("srun tensorboard", "--gres=gpu:1", 'gres_none = "off"') == {"overlap": "set"}
    assert run("srun tensorboard", "").messages == []
    assert "gres" in added("srun ./my-board.sh", "--gres=gpu:1", 'helpers = ["my-*.sh"]')


@pytest.mark.parametrize(
    ("job", "command", "passed"),
    [
        ("-n2 -c4", "srun prog", True),
        ("-c4", "srun prog", True),
        ("-n2 -c4", "srun --exact -n1 prog", True),
        ("-n2 -c4", "srun -c1 prog", False),
        ("-n1 -c8", "srun -n4 prog", False),
        ("-n1 -c8", "srun --exact -n1 prog", False),
        ("-n2 -c4", "srun orted", False),
        ("--ntasks-per-node=2 -c4", "srun --ntasks-per-node=4 prog", False),
    ],
)
def test_cpus_per_task_is_passed_on_where_it_fits(job, command, passed):
    for slurm in ("21.08", "22.05", "23.02", "23.11"):
        expected = {"cpus-per-task": "4"} if passed and slurm in ("22.05", "23.02") else {}
        assert added(command, job, slurm=slurm) == expected


DEFAULTS = """default_partition = "cpu"
[[defaults]]
options = { time = 60, mem = "1G" }
[[defaults]]
command = "sbatch"
partition = ["gpu", "cpu"]
options = { time = "4:00:00" }
[[defaults]]
command = "step"
options = { label = true }
"""


@pytest.mark.parametrize(
    ("command", "job", "expected"),
    [
        ("salloc -p gpu", None, {"time": "60", "mem": "1G"}),
        ("sbatch -p gpu --mem-per-cpu=1G x", None, {"time": "4:00:00"}),
        ("sbatch --mem=0 x", None, {"time": "4:00:00"}),
        ("sbatch -p gpu,long --mem=0 x", None, {"time": "60"}),
        ("sbatch -t5 --mem=5 x", None, {}),
        ("srun x", "", {"label": "set"}),
    ],
)
def test_site_defaults(command, job, expected):
    assert added(command, job, DEFAULTS) == expected


@pytest.mark.parametrize(
    ("rule", "job", "fires", "silent"),
    [
        ("cpus_without_ntasks", None, "sbatch -c1 x", "sbatch -c1 -n1 x"),
        ("inherited_variables", "--mem=1G", "sbatch --mem-per-cpu=1G x", "sbatch --mem=2G x"),
        ("inherited_variables", "-n4", "salloc", "salloc -n2"),
        ("gres_none_with_gpus", "", "srun --gres=none --gpus=1 x", "srun --gres=none x"),
        ("gres_none_with_gpus", "--gpus-per-node=1", "srun --gres=none x", "srun x"),
        ("mem_per_gpu", None, "sbatch --mem-per-gpu=1G x", "sbatch --mem=1G x"),
        ("blocking_helper", "", "srun tensorboard", "srun train"),
    ],
)
def test_each_warning_can_be_off_a_refusal_or_skipped(rule, job, fires, silent):
    def outcome(command, level, **environ):
        result = run(command, job, f'warnings.{rule} = "{level}"', "20.11", environ)
        return [finding.kind for finding in result.findings], result.refused

    assert outcome(fires, "warn") == ([rule], False)
    assert outcome(fires, "refuse") == ([rule], True)
    assert outcome(fires, "off") == outcome(silent, "refuse") == ([], False)
    assert outcome(fires, "refuse", SLURMKIT_POLICY_SKIP=f"overlap, {rule}") == ([], False)


def test_debug_says_what_each_rule_did():
    environ = {"SLURMKIT_POLICY_DEBUG": "1", "SLURMKIT_POLICY_SKIP": "gres_none"}
    messages = run("srun tensorboard", "--gpus=1", environ=environ).messages
    assert "slurmkit: overlap: set --overlap: tensorboard is a helper" in messages
    assert "slurmkit: gres_none: skipped by SLURMKIT_POLICY_SKIP" in messages
    assert "slurmkit: inherited_variables: nothing to do" in messages
    assert added("srun tensorboard", "--gpus=1", environ={"SLURMKIT_POLICY_SKIP": "all"}) == {}


@given(st.binary() | st.text('"\\]]\n\r0-é').map(str.encode), st.sampled_from(LUA_VERSIONS))
def test_any_text_stays_text_in_lua(data, lua_version):
    runtime = pytest.importorskip(f"lupa.lua{lua_version}").LuaRuntime(encoding=None)
    assert runtime.eval(lua_value(data).encode()) == data


WORDS = "-n -n2 -c0 -N 1-3 --mem=x --mem=2K --gres=none --gres= --pty --exact : -- python -m tensorboard - --ex é \x1b"
VALUES = st.sampled_from(["", "0", "2", "x", "4(x0),", "-1", "9" * 30, "0,1"])
VARIABLES = [*OPTION_OF_VARIABLE, "SLURM_JOB_CPUS_PER_NODE", "SLURM_STEP_ID", "SLURM_TASK_PID"]


@given(
    st.sampled_from(["srun", "sbatch"]),
    st.lists(st.sampled_from(WORDS.split(" ")), max_size=5),
    st.fixed_dictionaries({}, optional=dict.fromkeys(VARIABLES, VALUES)),
)
def test_no_command_line_or_environment_breaks_a_rule(command, words, environ):
    outcome = run(shlex.join([command, *words]), None, 'overlap = "whole-job"', "22.05", environ)
    assert not outcome.refused


@given(st.lists(st.tuples(st.sampled_from(["gpu", "gpu:a100", "gpu:2080ti", "nic"]), st.integers(0, 3)), min_size=1))
def test_lua_counts_the_gpus_in_a_gres_as_python_does(items):
    gres = ",".join(f"{name}:{count}" if count else name for name, count in items)
    count = count_gres_gpus(gres)
    for granted, is_whole_job in ((count, True), (count + 1, False)):
        options = added(
            f"srun --gres={gres} prog", "", 'overlap = "whole-job"', environ={"SLURM_GPUS_ON_NODE": str(granted)}
        )
        assert ("overlap" in options) is is_whole_job


def test_a_warning_comes_back_as_values_whatever_its_words():
    (finding,) = run("sbatch -c '2. Fix: no. [other]' x").findings
    assert (finding.kind, finding.fix) == ("cpus_without_ntasks", "add --ntasks=1")


@pytest.mark.parametrize(
    ("slurm", "command", "warns"),
    [("24.11", "sbatch x", True), ("24.11", "sbatch --stepmgr x", False), ("26.05", "sbatch x", False)],
)
def test_an_inherited_step_manager(slurm, command, warns):
    messages = [finding.message for finding in run(command, "", slurm=slurm, environ={"SLURM_STEPMGR": "n1"}).findings]
    assert any("SLURM_STEPMGR" in message for message in messages) is warns
