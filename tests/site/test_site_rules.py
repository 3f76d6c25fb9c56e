"""[[rules]] and [[tests]], in the stand-in for Slurm. tests/cluster holds the stand-in to the real thing."""

import json
import shlex
from pathlib import Path

import pytest

from slurmkit.notation.releases import NEWEST, RELEASES
from slurmkit.site import PolicyError
from slurmkit.site.config.settings import load_settings, parse_settings
from slurmkit.site.filters.render import render
from slurmkit.site.filters.validate import failing_tests
from slurmkit.site.sandbox import LUA_VERSIONS
from slurmkit.site.simulator import Simulator, Submission
from slurmkit.site.users import User
from tests.command import run_slurmkit

EXAMPLES = sorted((Path(__file__).parents[2] / "examples/policies").glob("*.toml"))
QUIET = 'warnings.cpus_without_ntasks = "off"\n'


def rule(**keys):
    def value(one):
        return (
            "{" + ", ".join(f"{k} = {json.dumps(v)}" for k, v in one.items()) + "}"
            if isinstance(one, dict)
            else json.dumps(one)
        )

    return "[[rules]]\n" + "".join(f"{key} = {value(one)}\n" for key, one in ({"name": "r"} | keys).items())


def submit(settings, command, files=None, groups=(), **environ):
    """The outcome, which must be the same in every Lua."""
    lua = render(parse_settings(QUIET + settings, carried=files or {}), NEWEST).encode()
    submission = Submission(shlex.split(command), environ, user=User("ann", frozenset(groups)))
    first, *others = (Simulator(lua, NEWEST, version).submit(submission) for version in LUA_VERSIONS)
    assert all(other == first for other in others) or first.failures
    return first


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_the_examples_pass_their_tests_on_every_release(path):
    settings = load_settings(path)
    assert len(settings.tests) >= 10 and not any(failing_tests(settings, release) for release in RELEASES)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (rule(when="gpu > 0", warn="x"), "rule 'r': when, column 1: unknown name 'gpu'; did you mean gpus?"),
        (rule(when="gpus > 0 and mem > 1", warn="x"), "column 14: unknown name 'mem'; did you mean memory_gb?"),
        (rule(when="gpus = 0", warn="x"), "== to compare"),
        (rule(when="gpus", warn="x"), "is a number, but true or false is needed"),
        (rule(when="partition > 3", warn="x"), "is text, but a number is needed"),
        (rule(when='given("tiem")', warn="x"), 'did you mean "time"?'),
        (rule(when='command == "sbach"', warn="x"), 'did you mean "sbatch"?'),
        (rule(when='mathces(user, "a")', warn="x"), "did you mean matches?"),
        (rule(when="user.startswith('a')", warn="x"), "a rule cannot have"),
        (rule(warn="{nodse} nodes"), "warn, column 2: unknown name 'nodse'; did you mean nodes?"),
        (rule(when='given("t")', warn="x"), 'did you mean "time"?'),
        (rule(when='partition in ("gpu-long")', warn="x"), 'write ["gpu-long"]'),
        (rule(when="memory_gb > 100G", warn="x"), "numbers that have no unit"),
        (rule(warn="x", default_partition="a"), "it belongs above the first [table]"),
        (rule(warn="{nodes"), "has no partner"),
        (rule(default={"partitoin": "a"}), "did you mean default.partition?"),
        (rule(default={"mem": "{gpus} gigs"}), "once it is filled in"),
        (rule(default={"mem": "1G"}, set={"mem-per-cpu": "1G"}), "cannot go with"),
        (rule(when="gpus > 0"), "it does nothing"),
        (rule(refuse="x", warn="y"), "make two rules"),
        (rule(refuses="x"), "did you mean refuse?"),
        (rule(warn="x") * 2, "has this name"),
        (rule(name="overlap", warn="x"), "has this name"),
        ('[[tests]]\ncommand = "sbatch x"\nrefused_by = "overlp"', 'did you mean "overlap"?'),
        ('[[tests]]\ncommand = "ls"', "tests[1]: command cannot be 'ls'"),
        ("[rollout]", "names nobody"),
    ],
    ids=lambda value: "" if "\n" in value else value[:30],
)
def test_a_mistake_is_refused_with_its_place_and_the_nearest_name(text, words):
    with pytest.raises(PolicyError) as error:
        parse_settings(text)
    assert words in str(error.value)


def test_rules_run_in_order_and_tell_the_user_of_a_route_or_an_override():
    settings = rule(when="gpus > 0", default={"partition": "gpu", "mem": "{gpus_per_node * 1.5}G"})
    settings += rule(name="cap", when='partition == "gpu" and memory_gb > 1', set={"time": "60"})
    outcome = submit(settings, "sbatch --gres=gpu -t 2:00:00 x")
    assert outcome.added == [{"partition": "gpu", "mem": "1536M", "time": "60"}]
    assert outcome.messages == [
        "slurmkit: the site's policy set --partition=gpu. [r]",
        "slurmkit: the site's policy set --time=60 in place of 02:00:00. [cap]",
    ]
    assert submit(settings, "sbatch --gres=gpu -p gpu --mem=2G -t 1:00:00 x").messages == []


@pytest.mark.parametrize(
    ("values", "options", "reason"),
    [
        ({"mem": "4G"}, "--mem-per-cpu=1G", "it conflicts with --mem-per-cpu"),
        ({"mem": "4G"}, "-n1 : --mem-per-cpu=1G", "it would conflict with --mem-per-cpu in a later component"),
        ({"mem": "{gpus * 60}G"}, "", "it cannot be 0G"),
        ({"cpus-per-task": "{tasks / 2}"}, "-n3", "it cannot be 1.5"),
        ({"time": "{nodes - 2}"}, "", "it cannot be -1"),
        ({"account": "{job_name}"}, "-J 'a b'", "it cannot be a b"),
        ({"mem-per-gpu": "1G"}, "", "the job has no GPUs"),
        ({"cpus-per-gpu": 4}, "-G1 -n8", "the job has more tasks than that gives it CPUs"),
    ],
)
def test_a_value_that_slurm_would_refuse_is_not_set(values, options, reason):
    outcome = submit(rule(set=values), f"sbatch {options} x")
    assert not any(outcome.added) and outcome.not_set[0].reason == reason and not outcome.messages


@pytest.mark.parametrize(
    ("action", "first", "second", "expected"),
    [
        ({"default": {"nice": 50}}, "", "", {"nice": "0"}),
        ({"default": {"nice": 50}}, "", "--nice=50", {"nice": "50"}),
        ({"default": {"comment": "gpu"}}, "", "", {}),
        ({"default": {"job-name": "gpu"}}, "", "", {"job-name": "x"}),
        ({"set": {"time": "60"}}, "-t 600", "", {"time": "10:00:00"}),
        ({"set": {"time": "60"}}, "-t 600", "-Qt60", {"time": "01:00:00", "quiet": "set"}),
        ({"set": {"mem": "1G"}}, "--mem=0", "", {"mem": "0?"}),
    ],
)
def test_a_later_component_gets_what_it_would_without_the_rule(action, first, second, expected):
    outcome = submit(rule(when="gpus > 0", **action), f"sbatch -G1 {first} : {second} : x")
    assert outcome.options[1] == outcome.options[2] == expected and "warning" not in str(outcome.messages)


def test_the_user_is_told_of_a_default_that_cannot_be_kept_from_a_later_component():
    settings = rule(when="gpus > 0", default={"mem": "60G"})
    assert submit(settings, "salloc -G1 : -n1 : -n2").messages == [
        "slurmkit: warning: Slurm carries the site's --mem=60G over to later components. "
        "Fix: give each its own --mem. [r]"
    ]
    assert submit(settings, "salloc -G1 : --mem=60G").messages == submit(settings, "salloc -G1 : -G1").messages == []


def test_a_rule_that_needs_an_unknown_fact_does_not_fire():
    settings = rule(when="not memory_gb < 4", refuse="x") + rule(name="some", when="gpus > 0", warn="x")
    outcome = submit(settings, "sbatch -n4 --gres=gpu:1 x")  # 1 to 4 GPUs
    assert (outcome.refused, outcome.warned_by, outcome.undecided) == (False, {"some"}, {"r": {"memory_gb"}})


def test_an_unknown_value_cancels_neither_a_refusal_nor_the_other_options():
    refusal = submit(rule(when="gpus > 0", refuse="{gpus} GPUs", fix="ask {account}"), "sbatch -n4 --gres=gpu:1 x")
    assert refusal.messages == ["slurmkit: refused: 1 to 4 GPUs. Fix: ask ? [r]"] and not refusal.undecided
    routed = submit(rule(when="gpus > 0", default={"partition": "gpu", "mem": "{gpus_per_node}G"}), "sbatch -n2 -G2 x")
    assert routed.added == [{"partition": "gpu"}]
    assert routed.explanations() == ["rule r did not do all that it says, since it cannot tell gpus_per_node"]


def test_a_refusal_holds_only_if_it_holds_in_every_partition():
    settings = rule(when='matches(partition, "gpu*")', refuse="x")
    assert [submit(settings, f"sbatch -p {names} x").refused for names in ("gpu,gpu2", "gpu,cpu", "cpu,gpu")] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize("word", ["r", "all"])
@pytest.mark.parametrize("skippable", [False, True])
def test_a_user_can_skip_a_sites_rule_only_if_it_allows_that(word, skippable):
    outcome = submit(rule(refuse="x", skippable=skippable), "sbatch x", SLURMKIT_POLICY_SKIP=word)
    assert outcome.refused is not skippable


def test_rules_leave_steps_alone_unless_they_name_them():
    for keys, refused in (({}, False), ({"command": "step"}, True), ({"when": 'command == "step"'}, True)):
        assert submit(rule(refuse="x", **keys), "srun x", SLURM_JOB_ID="1").refused is refused


def test_everyone_outside_the_rollout_is_left_alone():
    for rollout, applies in (('groups = ["staff"]', True), ('users = ["ann"]', True), ('users = ["bo"]', False)):
        outcome = submit(f"{rule(warn='x')}[rollout]\n{rollout}", "srun --pty sh", groups=["staff"])
        assert (bool(outcome.messages), bool(outcome.added[0]), outcome.left_alone) == (applies, applies, not applies)


def lua_rule(body, level="refuse"):
    source = f'return {{ name = "mine", level = "{level}", run = function(job) {body} end }}'
    return '[[rules]]\nlua = "mine.lua"', {"mine.lua": source}


def test_a_rule_in_lua_has_the_same_facts_and_checks():
    settings, files = lua_rule('if job.gpus > 1 then job:default("mem", job.gpus .. "G") end', "change")
    assert submit(settings, "sbatch -N2 --gpus-per-node=2 x", files).added == [{"mem": "4G"}]
    assert submit(settings, "sbatch --gpus=2 --mem-per-cpu=1G x", files).added == [{}]
    unknown = submit(settings, "sbatch -n4 --gres=gpu x", files)
    assert (unknown.messages, unknown.undecided) == ([], {"mine": {"gpus"}})


@pytest.mark.parametrize("body", ['error("boom")', "return job.qos or strng.len(1)", 'return job.given("time")'])
def test_a_rule_in_lua_that_throws_blocks_nothing(body):
    settings, files = lua_rule(body)
    outcome = submit(settings, "sbatch x", files)
    assert not outcome.refused and "rule mine failed" in outcome.messages[0]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("return {", "mine.lua:1:"),
        ("return 1", "must end with"),
        (
            '-- job:set("no")\nreturn job:given("tiem")',
            "mine.lua:2: Slurm has no option 'tiem'; did you mean \"time\"?",
        ),
        ("x = 1 // 2", "5.1 to 5.4"),
        ("while true do end", "too long"),
    ],
)
def test_a_bad_lua_file_is_named(source, words):
    with pytest.raises(PolicyError) as error:
        parse_settings('[[rules]]\nlua = "mine.lua"', carried={"mine.lua": source})
    assert words in str(error.value)


@pytest.mark.parametrize(
    ("expectation", "words"),
    [
        ('refused_by = "r"', "should be refused by r, but is refused by no rule"),
        ('warned_by = "r"', "should be warned by r"),
        ('becomes.partition = "cpu"', "should have --partition=cpu, but has --partition=gpu"),
        ("becomes.partition = false", "should have no --partition"),
        ("becomes = {}", "should stay as it is, but is changed by r"),
    ],
)
def test_a_failing_test_says_what_happened(expectation, words):
    settings = parse_settings(f'{rule(default={"partition": "gpu"})}[[tests]]\ncommand = "sbatch x"\n{expectation}')
    (finding,) = failing_tests(settings, NEWEST)
    assert words in finding.message and finding.message.startswith("tests[1], `sbatch x`")


def preview(tmp_path, settings, *arguments):
    (tmp_path / "site.toml").write_text(settings)
    return run_slurmkit("policy", "preview", "--slurm-version=24.11", "--config=site.toml", *arguments, cwd=tmp_path)


def test_preview_reads_the_script_and_says_what_it_could_not_tell(tmp_path):
    (tmp_path / "job.sh").write_bytes(
        b"\xef\xbb\xbf#!/bin/sh\r\n\r\n#SBATCH --gres=gpu:2 # caf\xc3\xa9\r\nx\r\n#SBATCH -p a\r\n"
    )
    settings = rule(when="gpus > 0", default={"partition": "gpu"}, set={"time": 5}) + rule(
        name="m", when="memory_gb > 1", warn="x"
    )
    done = preview(tmp_path, settings, "--", "sbatch", "-t", "9", "job.sh", "-t")
    assert done.stdout == "sbatch --partition=gpu -t 9 --time=5 job.sh -t\n"
    assert "rule m did not fire, since it cannot tell memory_gb" in done.stderr
    (facts,) = json.loads(preview(tmp_path, settings, "--facts", "--json", "--", "sbatch", "-n2", "job.sh").stdout)[
        "facts"
    ]
    assert (facts["gpus"], facts["gpus_per_node"], facts["memory_gb"], facts["job_name"]) == ([2, 4], 2, None, "job.sh")
    assert "no script gone.sh" in preview(tmp_path, settings, "--", "sbatch", "gone.sh").stderr


def test_preview_of_a_heterogeneous_script(tmp_path):
    (tmp_path / "job.sh").write_text("#!/bin/sh\n#SBATCH -n1\n#SBATCH hetjob\n#SBATCH --gpus=1\n")
    done = preview(tmp_path, rule(when="gpus > 0", default={"partition": "gpu"}), "--", "sbatch", "job.sh")
    assert done.stdout == "sbatch : --partition=gpu job.sh\n"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("x = " + "1" * 5000, "thousands of digits"),
        ("a" + ".a" * 3000 + " = 1", "over 32 parts"),
        ("a = " + "[" * 5000, "nested"),
    ],
    ids=["integer", "dotted key", "nesting"],
)
def test_absurd_settings_are_refused_in_a_line(tmp_path, text, words):
    done = preview(tmp_path, text, "--", "sbatch", "x")
    assert done.returncode == 2 and words in done.stderr and len(done.stderr.splitlines()) == 1


def test_a_huge_file_is_not_read(tmp_path):
    with (tmp_path / "huge.toml").open("wb") as file:
        file.truncate(2 << 30)
    for path in (tmp_path / "huge.toml", Path("/dev/zero")):
        with pytest.raises(PolicyError, match="over the limit of 1 MiB"):
            load_settings(path)
