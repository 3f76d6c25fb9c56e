"""Rules that must not leak: values, accept, append, lists, partitions' defaults, and the search for ways round."""

import shlex
from dataclasses import replace
from datetime import timedelta

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from slurmkit.model.resources import Node, Partition
from slurmkit.notation.releases import NEWEST, Release
from slurmkit.notation.times import parse_duration, whole_minutes
from slurmkit.site import PolicyError
from slurmkit.site.cluster_facts import describe
from slurmkit.site.config.settings import parse_settings
from slurmkit.site.filters.render import render_rules
from slurmkit.site.filters.validate import failing_tests
from slurmkit.site.policy.ways_round import ways_round
from slurmkit.site.sandbox import LUA_VERSIONS, Sandbox, lua_source
from slurmkit.site.simulator import Simulator, Submission
from slurmkit.site.users import User
from tests.site.test_site_rules import QUIET, rule

NODES = {"least_mib": 64 * 1024, "most_mib": 64 * 1024, "most_cpus": 16, "most_gpus": 4, "cpus_per_core": 1}
NODES["schedules_memory"] = True
CLUSTER = {
    "default_partition": "cpu",
    "mib_per_cpu": 1024,
    "has_no_limits": True,
    "has_no_sole_qos": True,
    "partitions": {
        "cpu": {**NODES, "max_minutes": 240},
        "long": {**NODES, "default_minutes": 2880, "mib_per_node": 32 * 1024},
        "gpu": {**NODES, "most_mib_per_cpu": 4096},
    },
}
ANN = User("ann", frozenset({"staff"}), "physics", "normal")


def settings_of(text, enforce=False, cluster=CLUSTER, files=None):
    return replace(parse_settings(QUIET + text, carried=files or {}), enforce=enforce, cluster=cluster)


def outcomes(settings, command, release=NEWEST, environ=None, **how):
    lua, job_submit = render_rules(settings, release)
    submission = Submission(shlex.split(command), environ or {}, user=ANN, **how)
    return [Simulator(lua, release, version, job_submit=job_submit).submit(submission) for version in LUA_VERSIONS]


def submit(text, command, **how):
    """The outcome with the filter alone. It must be the same in every Lua, and in the controller with no filter."""
    first, *others = outcomes(settings_of(text), command, **how)
    assert all(other == first for other in others) and not first.failures
    for has_filter in (True, False):
        for enforced in outcomes(settings_of(text, enforce=True), command, has_filter=has_filter, **how):
            assert (enforced.refused, enforced.failures) == (first.refused, [])
            assert first.refused or (enforced.options, enforced.messages) == (first.options, first.messages)
    return first


VALUES = """[values]
most = 2.5
name = "gpu"
names = ["gpu", "long"]
counts = [1, 4]
each = { gpu = 4, long = 2 }
nested.gpu = { cpus = 3, "two words" = 1 }
allowed = { gpu = ["ann"], cpu = [] }
"""


@pytest.mark.parametrize(
    ("when", "options", "holds"),
    [
        ("gpus > most", "-G3", True),
        ("partition == name", "-p gpu", True),
        ("partition in names", "", False),
        ("partition not in each", "", True),
        ("nodes in counts", "-N4", True),
        ("nodes in counts", "-N2-3", False),
        ("nodes in counts", "-N2-4", None),
        ("cpus > each[partition] * gpus", "-p gpu -G1 -n1 -c5", True),
        ("cpus > each[partition] * gpus", "-G1 -n1 -c5", None),
        ('cpus == nested[partition]["cpus"]', "-p gpu -N1 -n3", True),
        ("user in allowed[partition]", "-p gpu", True),
        ("user in allowed[partition]", "", False),
        ('part(directory, "/", 2) == "b" and part(directory, "/", 3) == ""', "-D //a/b/", True),
        ('part(option("comment"), "--", 2) == "c"', "--comment=a-b--c", True),
        ('licenses("ab") == 3', "-L cab:5,ab:03", True),
        ('licenses("ab") == 0', "", True),
        ("memory_per_cpu_gb == 2", "-N1 -n2 -c2 --mem=8G", True),
        ("memory_per_cpu_gb == 2", "-n9 --mem-per-cpu=2G", True),
        ('account == "Physics" and matches(qos, "URG*")', "-A PHYSICS --qos=Urgent", True),
        ("time_minutes == 240 and memory_gb == 2", "-n1 -c2", True),
        ("time_minutes == 2880 and memory_gb == 32", "-p long", True),
        ("memory_gb == 64", "--mem=0", True),
        ("nodes == 3 and cpus == 6", "-C fast*3 -c2", True),
        ("nodes > 2", "-C [a*1&b*2]", None),
        ("cpus > 2", "--gpus=2 --ntasks-per-gpu=2", None),
        ("array_size == 9", "-a '[ 1-9]'", True),
        ("gpus == 1", "--gres=gpu:4,gpu:1", True),
        ('"tmp" in option("gres") and given("nodelist")', "--gres=gpu:1,tmp:5 -w n1", True),
        ('given("gpus")', "-G1", True),
        ("memory_gb == 64", "--mem-per-cpu=0 -p long", True),
    ],
)
def test_a_condition(when, options, holds):
    outcome = submit(VALUES + rule(when=when, warn="x"), f"sbatch {options} x")
    assert (bool(outcome.warned_by), bool(outcome.undecided)) == (holds is True, holds is None)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("values.gpus = 1", "has the name of a fact"),
        ('values."a-b" = 1', "cannot be a name"),
        ('values.a = [1, "x"]', "only texts or only numbers"),
        ('values.a = { x = 1, y = "z" }', "values.a.y is text, but values.a.x is a number"),
        ("values.a = 2020-01-01", "must be a number"),
        ("[values]\nenforce = true", "belongs above the first [table]"),
        (VALUES + rule(when="each > 1", warn="x"), "is a table of a number, but a number is needed"),
        (VALUES + rule(when="partition == names", warn="x"), "is a list of text"),
        (VALUES + rule(when='each["gpus"] > 1', warn="x"), 'did you mean "gpu"?'),
        (VALUES + rule(when="mots > 1", warn="x"), "did you mean most?"),
        (VALUES + rule(warn="{names}"), "`item in NAME`"),
        ('values.a = ["Physics"]\n' + rule(when="account in a", warn="x"), 'write "physics"'),
        (rule(append={"time": "5"}), "unknown key 'append.time'"),
        (rule(accept=True, refuse="x"), "make two rules"),
        (rule(unknown="deny", refuse="x"), 'it must be "accept" or "refuse"'),
        ('[[tests]]\ncommand = "scontrol update JobId=1 Partitoin=a"', "cannot tell what 'Partitoin=a' changes"),
    ],
    ids=lambda value: "" if "=" in value else value[:30],
)
def test_a_mistake_names_its_fix(text, words):
    with pytest.raises(PolicyError) as error:
        parse_settings(text)
    assert words in str(error.value)


def test_accept_ends_the_sites_rules_and_not_its_defaults():
    later = rule(name="no", refuse="x") + '[[defaults]]\noptions.qos = "q"'
    assert submit(rule(when='in_group("staff")', accept=True) + later, "sbatch x").added == [{"qos": "q"}]
    assert submit(rule(when="gpus > 1", accept=True) + later, "sbatch -n2 --gres=gpu x").refused


@pytest.mark.parametrize(
    ("option", "value", "given", "result"),
    [
        ("exclude", "n7", "", "n7"),
        ("exclude", "n7", "-x n[1-2]", "n[1-2],n7"),
        ("exclude", "n7", "-x n7,n8", "n7,n8"),
        ("constraint", "ib", "-C a", "a&ib"),
        ("constraint", "ib", "-C 'a|ib'", "(a|ib)&ib"),
        ("constraint", "ib", "-C '(a|b)&ib'", "(a|b)&ib"),
        ("constraint", "x|y", "-C '[a|b]'", "[a|b]&(x|y)"),
        ("licenses", "fs:1,db", "-L fs:5", "fs:5,db"),
    ],
)
def test_append_joins_the_users_value(option, value, given, result):
    assert submit(rule(append={option: value}), f"sbatch {given} x").options[0][option] == result


@pytest.mark.parametrize("action", ["append", "set"])
@pytest.mark.parametrize(("given", "prefer"), [("--prefer=a", "a&ib"), ("-C ib --prefer='a|b'", "(a|b)&ib")])
def test_a_job_prefers_no_nodes_that_lack_a_rules_feature(action, given, prefer):
    options = submit(rule(**{action: {"constraint": "ib"}}), f"sbatch {given} x").options[0]
    assert (options["constraint"], options["prefer"]) == ("ib", prefer)


@pytest.mark.parametrize("given", ["a*2", "[a*1&b*1]", "[a*2]&ib"])
def test_no_feature_is_joined_to_a_count_of_nodes(given):
    outcome = submit(rule(append={"constraint": "ib"}), f"sbatch -C '{given}' x")
    assert outcome.added == [{}] and "a count of nodes" in outcome.passed["r"]
    assert submit(rule(append={"constraint": "ib"}, unknown="refuse"), f"sbatch -C '{given}' x").refused


@pytest.mark.parametrize("given", ["--gres=gpu:2", "--gpus-per-node=2"])
@pytest.mark.parametrize("has_filter", [True, False])
def test_a_gres_that_is_appended_leaves_the_jobs_gpus(given, has_filter):
    text = rule(append={"gres": "tmp:10"}) + rule(name="two", when='gpus == 2 and "tmp" in option("gres")', warn="x")
    for outcome in outcomes(settings_of(text, enforce=True), f"sbatch {given} x", has_filter=has_filter):
        assert outcome.warned_by == {"two"} and "tmp:10" in outcome.options[0]["gres"]


@pytest.mark.parametrize(
    ("keys", "options", "left"),
    [
        ({"when": 'partition == "gpu"', "refuse": "x"}, "-p gpu,cpu,long", {"partition": "cpu,long"}),
        ({"when": 'partition != "x"', "refuse": "x"}, "-p gpu,cpu", None),
        ({"when": 'partition == "gpu"', "refuse": "x"}, "-p gpu,", None),
        ({"when": "time_minutes > 240", "refuse": "x"}, "-p long,cpu", {"partition": "cpu"}),
        ({"when": 'qos == "urgent"', "refuse": "x"}, "--qos=urgent,low", {"qos": "low"}),
        ({"when": 'qos == "a" and partition == "gpu"', "refuse": "x"}, "-p gpu,cpu -q a,b", {"partition": "cpu"}),
        ({"when": 'partition == "gpu"', "set": {"qos": "g"}}, "-p gpu,cpu", {"partition": "cpu"}),
        ({"when": 'partition == "gpu"', "set": {"qos": "g"}}, "-p gpu,cpu -q g", {}),
        ({"when": 'partition == "gpu"', "set": {"time": "5"}}, "-p gpu,cpu -t 9", {"partition": "cpu"}),
        ({"when": 'partition == "gpu"', "default": {"qos": "g"}}, "-p gpu,cpu", {}),
        ({"when": "each[partition] > 3", "refuse": "x", "unknown": "refuse"}, "-p cpu,long", {"partition": "long"}),
        ({"when": "each[partition] > 3", "refuse": "x", "unknown": "refuse"}, "-p cpu,gpu", None),
        ({"when": 'partition == "cpu" and time_minutes > 240', "refuse": "x"}, "-p long,cpu", {"partition": "long"}),
        ({"when": 'partition == "cpu" and time_minutes > 240', "refuse": "x"}, "-p cpu,long", {}),
        ({"when": 'partition == "cpu" and time_minutes > 240', "refuse": "x"}, "-p long,cpu -t5", {}),
        ({"set": {"time": "{each[partition]}"}}, "-p gpu,long -t 9", {"partition": "gpu", "time": "4"}),
        ({"set": {"time": "{each[partition]}"}}, "-p gpu,long -t 2", {"partition": "long"}),
        ({"set": {"time": "{min(each[partition], 2)}"}}, "-p gpu,long -t 9", {"time": "2"}),
        ({"set": {"qos": "{partition}"}}, "-p gpu,long", {"partition": "gpu", "qos": "gpu"}),
        ({"default": {"comment": "{partition}"}}, "-p gpu,long", {}),
        ({"default": {"time": "{min(each[partition], 2)}"}}, "-p gpu,long", {"time": "2"}),
    ],
)
def test_a_job_loses_the_partitions_and_qos_that_a_rule_forbids(keys, options, left):
    outcome = submit(VALUES + rule(**keys), f"sbatch {options} x")
    assert (None if outcome.refused else outcome.added[0]) == left


@pytest.mark.parametrize(
    ("options", "added"),
    [
        ("-p gpu -t 9", {"time": "4", "nice": "4"}),
        ("-p gpu,cpu -t 9", {"partition": "cpu"}),
        ("-p long,gpu -t 9", {"partition": "long", "time": "2", "nice": "2"}),
        ("-p gpu,long -t 1", {}),
    ],
)
@pytest.mark.parametrize("enforce", [False, True])
def test_a_cap_in_lua_holds_for_each_of_several_partitions(options, added, enforce):
    source = """return { name = "r", level = "change", run = function(job)
      local most = job:value("each")[job.partition]
      if most and job.time_minutes > most then job:set("time", most) job:default("nice", most) end
    end }"""
    settings = settings_of(VALUES + '[[rules]]\nlua = "r.lua"', enforce, files={"r.lua": source})
    for outcome in outcomes(settings, f"sbatch {options} x"):
        assert (outcome.added, outcome.failures) == ([added], [])


@pytest.mark.parametrize(
    ("value", "options", "added"),
    [
        ('job.partition ~= "gpu" and "plain"', "-p cpu,gpu", {}),
        ('job.partition ~= "gpu" and "plain"', "-p cpu,long", {"comment": "plain"}),
        ('job:value("names")[job.partition] and "named"', "-p gpu,long", {"comment": "named"}),
        ("job.partition", "-p gpu,long", {}),
        ("job.partition", "-p gpu", {"comment": "gpu"}),
        ("job.qos", "-q a,b", {}),
    ],
)
@pytest.mark.parametrize("level", ["change", "warn"])
@pytest.mark.parametrize("enforce", [False, True])
def test_a_default_in_lua_is_set_if_each_partition_and_qos_gives_it(value, options, added, level, enforce):
    source = f"""return {{ name = "r", level = "{level}", run = function(job)
      local value = {value}
      if value then job:default("comment", value) end
    end }}"""
    settings = settings_of(VALUES + '[[rules]]\nlua = "r.lua"', enforce, files={"r.lua": source})
    for outcome in outcomes(settings, f"sbatch {options} x"):
        assert (outcome.added, outcome.failures) == ([added], [])


DROP_GPU = rule(name="drop", when='partition == "gpu"', refuse="closed")
TOO_LONG = 'partition == "cpu" and time_minutes > 240'


@pytest.mark.parametrize(
    ("text", "options", "added"),
    [
        (rule(when=TOO_LONG, refuse="x") + DROP_GPU, "-p gpu,long,cpu", {"partition": "long"}),
        (rule(when=TOO_LONG, set={"time": 240}) + DROP_GPU, "-p gpu,long,cpu", {"partition": "long"}),
        (rule(when=TOO_LONG, refuse="x") + DROP_GPU, "-p gpu,cpu,long", {"partition": "cpu,long"}),
        (rule(when=TOO_LONG, refuse="x") + DROP_GPU, "-p gpu,long,cpu -t5", {"partition": "long,cpu"}),
        (rule(when=TOO_LONG, refuse="x"), "-p gpu,long,cpu", {}),
        (
            rule(when=TOO_LONG, refuse="x") + DROP_GPU + rule(name="rest", accept=True),
            "-p gpu,long,cpu",
            {"partition": "long"},
        ),
        (
            rule(name="any", accept=True) + rule(when=TOO_LONG, refuse="x") + DROP_GPU,
            "-p gpu,long,cpu",
            {},
        ),
        (
            rule(when=TOO_LONG, refuse="x") + DROP_GPU + rule(name="short", default={"time": 5}),
            "-p gpu,long,cpu",
            {"partition": "long,cpu", "time": "5"},
        ),
        (
            rule(when=TOO_LONG, set={"time": 240})
            + DROP_GPU
            + '[[defaults]]\npartition = "cpu"\noptions.time = "5:00:00"',
            "-p gpu,cpu",
            {"partition": "cpu", "time": "240"},
        ),
        (
            rule(when="memory_gb > 8", refuse="x") + DROP_GPU + '[[defaults]]\npartition = "cpu"\noptions.mem = "9G"',
            "-p gpu,cpu",
            None,
        ),
    ],
    ids=lambda value: "" if "\n" in str(value) else None,
)
def test_a_cap_holds_for_the_default_that_a_job_gets_once_it_has_lost_a_partition(text, options, added):
    for enforce, has_filter in ((False, True), (True, True), (True, False)):
        for outcome in outcomes(settings_of(text, enforce), f"sbatch {options} x", has_filter=has_filter):
            got = None if outcome.refused else outcome.added[0]
            if got and got.get("time", "").count(":") == 2:  # as the controller shows it
                got = got | {"time": str(whole_minutes(parse_duration(got["time"])))}
            assert (got, outcome.failures) == (added, [])


@pytest.mark.parametrize(("partitions", "left"), [("long,cpu", {"partition": "long"}), ("cpu,long", {})])
def test_an_accept_must_hold_with_the_first_partitions_default_time_too(partitions, left):
    text = rule(name="fits", when='partition == "long" or time_minutes <= 240', accept=True)
    assert submit(text + rule(when=TOO_LONG, refuse="x"), f"sbatch -p {partitions} x").added == [left]


def test_a_job_with_no_time_has_that_of_the_sites_defaults_unless_it_skips_them():
    text = rule(when="time_minutes > 60", refuse="x") + '[[defaults]]\noptions.time = "0:30:00"'
    assert not submit(text, "sbatch x").refused
    for enforce in (False, True):
        assert outcomes(settings_of(text, enforce), "sbatch x", environ={"SLURMKIT_POLICY_SKIP": "defaults"})[0].refused


def test_a_rule_that_chooses_the_partition_does_not_go_by_anothers_default():
    assert submit(rule(when="time_minutes > 60", default={"partition": "long"}), "sbatch x").added == [{}]


def test_a_partition_that_schedules_memory_by_itself_gives_a_job_a_nodes_memory():
    own = Partition("own", False, None, select_parameters="CR_CORE_MEMORY")
    node = Node(
        "n", "n", "n", frozenset(), "", frozenset({"own", "plain"}), frozenset(), 4, 0, 1, 8192, 8192, 0, {}, ""
    )
    cluster = describe({"selecttypeparameters": "CR_CORE"}, [own, Partition("plain", True, None)], [node])
    settings = settings_of(rule(when="memory_gb == 8", refuse="x"), cluster=cluster)
    assert [outcomes(settings, f"sbatch -p {name} x")[0].refused for name in ("own", "plain")] == [True, False]


WHOLE_NODES = CLUSTER | {"partitions": {"cpu": {**NODES, "gives_whole_nodes": True}, "gpu": NODES}}


@pytest.mark.parametrize(
    ("options", "gib"),
    [
        ("--mem-per-cpu=2G", "2 to 32"),
        ("-G1 --mem-per-gpu=2G", "2 to 8"),
        ("", "1 to 16"),
        ("--mem=2G", "2"),
        ("-p gpu --mem-per-cpu=2G", "2"),
        ("-p gpu --mem-per-cpu=2G --exclusive", "2 to 32"),
    ],
)
@pytest.mark.parametrize("enforce", [False, True])
def test_a_job_with_whole_nodes_may_get_memory_for_each_of_their_cpus(options, gib, enforce):
    for outcome in outcomes(settings_of(rule(warn="{memory_gb}"), enforce, WHOLE_NODES), f"sbatch {options} x"):
        assert outcome.messages == [f"slurmkit: warning: {gib}. [r]"]


def test_a_rule_that_chooses_the_partition_does_not_go_by_anothers_whole_nodes():
    settings = settings_of(rule(when="memory_gb < 8", default={"partition": "gpu"}), cluster=WHOLE_NODES)
    assert outcomes(settings, "sbatch --mem-per-cpu=2G x")[0].added == [{"partition": "gpu"}]


def test_the_search_gives_a_job_the_memory_that_another_rule_wants():
    text = rule(name="memory", when='not given("mem")', refuse="x") + rule(when="cpus > 8", refuse="x")
    found = ways_round(settings_of(text, cluster=WHOLE_NODES), NEWEST)
    assert any("rule r, since Slurm grants it a whole node" in one.message for one in found)


@pytest.mark.parametrize(
    ("change", "fact"),
    [
        ({"has_no_limits": False}, "time_minutes"),
        ({"mib_per_cpu": 0, "partitions": {"cpu": {"most_mib": 4096}}}, "memory_gb"),
    ],
)
def test_a_default_that_slurm_may_not_apply_is_unknown(change, fact):
    cluster = {key: value for key, value in (CLUSTER | change).items() if value}
    (outcome, *_) = outcomes(
        settings_of(rule(when=f"{fact} > 0.5 and {fact} > 2", refuse="x"), cluster=cluster), "sbatch x"
    )
    assert outcome.undecided == {"r": {fact}}


@pytest.mark.parametrize(
    ("keys", "options", "added"),
    [
        ({"set": {"time": "60"}}, "-t 600 --time-min=300", {"time": "60", "time-min": "60"}),
        ({"set": {"time": "60"}}, "-t 600 --time-min=30 --deadline=now+1day", {"time": "60"}),
        ({"set": {"exclude": "n7"}}, "-w n1", {"exclude": "n7"}),
        ({"set": {"nodes": 1}}, "-N2 -w n[1-2]", {"nodes": "1"}),
        ({"set": {"gpus": 1}}, "--gres=tmp:5", {"gpus": "1"}),
        ({"default": {"nodes": 1}}, "-n16", {"nodes": "1"}),
        ({"default": {"nodes": 1}}, "-n17", {}),
        ({"default": {"nodes": 1}}, "-n4 --ntasks-per-node=2", {}),
        ({"default": {"nodes": 4}}, "-n2", {}),
        ({"default": {"time": "60"}}, "--time-min=300", {}),
    ],
)
def test_an_option_yields_only_where_it_must(keys, options, added):
    assert submit(rule(**keys), f"sbatch {options} x").added == [added]


def test_a_user_is_told_of_cpus_that_are_lowered_in_tres_per_task():
    settings = settings_of(rule(when="cpus_per_task > 4", set={"cpus-per-task": 4}), enforce=True)
    for outcome in outcomes(settings, "sbatch -n1 --tres-per-task=cpu=8 x"):
        assert outcome.messages == [
            "slurmkit: the site's policy set --cpus-per-task=4 in place of --tres-per-task=cpu=8. [r]"
        ]


def test_a_rule_that_sets_an_option_need_not_tell_who_gave_it():
    settings = settings_of(rule(when='partition == "gpu"', set={"time": 30}), enforce=True)
    for outcome in outcomes(settings, "scontrol update JobId=1 Partition=gpu", updated_job=["-t60"]):
        assert (outcome.added, outcome.explanations()) == ([{"time": "00:30:00"}], [])


def test_unknown_refuses_and_says_what_would_settle_it():
    outcome = submit(rule(when="gpus > 2", refuse="x", unknown="refuse"), "sbatch -n4 --gres=gpu:1 x")
    assert outcome.refused and "cannot tell gpus for this job. Fix: give one number for --nodes" in outcome.messages[0]
    cap = rule(when="gpus > 2", set={"gpus": 2}, unknown="refuse")
    assert "must set --gpus, but it conflicts with --gres" in submit(cap, "sbatch --gres=gpu:4 x").messages[0]


def test_only_the_filter_can_tell_the_controller_of_a_terminal():
    settings = settings_of(rule(when="interactive and time_minutes > 60", refuse="x", log=True), enforce=True)
    assert [outcomes(settings, command)[0].refused for command in ("srun --pty x", "srun x", "salloc")] == [
        True,
        False,
        True,
    ]
    assert outcomes(settings, "srun --pty x", has_filter=False)[0].undecided.keys() == {"r"}
    assert outcomes(settings_of(rule(when='command != "sbatch"', refuse="x"), True), "srun x", has_filter=False)[
        0
    ].refused


def test_a_rule_in_lua_that_reads_files_stays_in_the_filter():
    source = 'return { name = "r", level = "refuse", run = function(job) return os.getenv("NO") end }'
    settings = settings_of('[[rules]]\nlua = "r.lua"', enforce=True, files={"r.lua": source})
    assert outcomes(settings, "sbatch x", environ={"NO": "1"})[0].refused
    assert b'getenv("NO")' not in render_rules(settings, NEWEST)[1]
    assert "a client with no filter gets past rule r" in ways_round(settings, NEWEST)[0].message


@pytest.mark.parametrize(
    ("keys", "job", "change", "result"),
    [
        ({"when": 'partition == "gpu" and gpus == 0', "refuse": "x"}, "", "Partition=gpu", None),
        ({"when": 'partition == "gpu" and gpus == 0', "refuse": "x"}, "-p gpu --gres=gpu", "Gres=gpu:0", None),
        ({"when": 'partition == "gpu" and gpus == 0', "refuse": "x"}, "-p gpu", "JobName=a TimeLimit=5", {}),
        ({"when": 'partition == "gpu" and gpus == 0', "refuse": "x"}, "-p gpu", "Partition=gpu", {}),
        ({"command": "sbatch", "when": "cpus > 4", "refuse": "x"}, "", "NumTasks=5", None),
        ({"when": 'command == "sbatch" and cpus > 4', "refuse": "x"}, "", "CPUsPerTask=5", None),
        ({"command": "salloc", "when": "cpus > 4", "refuse": "x"}, "", "NumTasks=5", {}),
        ({"when": 'given("qos")', "refuse": "x"}, "", "QOS=a", None),
        ({"when": "time_minutes > 300", "refuse": "x"}, "", "Partition=gpu", None),
        ({"when": "time_minutes > 300", "refuse": "x"}, "-t 5", "Partition=gpu", {}),
        ({"when": "memory_gb > 8", "refuse": "x"}, "", "Partition=long", None),
        ({"when": "memory_gb > 8", "refuse": "x"}, "--mem=2G", "Partition=long", {}),
        ({"when": "nodes > 2", "refuse": "x"}, "", "Features=fast*3", None),
        ({"when": "cpus > 16", "refuse": "x", "unknown": "refuse"}, "-n4", "NumTasks=2", {}),
        ({"when": "cpus > 16", "refuse": "x", "unknown": "refuse"}, "-n1 -c4", "CPUsPerTask=2", {}),
        ({"when": "cpus > 16", "refuse": "x", "unknown": "refuse"}, "-n1 -c4", "NumTasks=5", None),
        ({"command": "update", "refuse": "x"}, "", "Comment=a", None),
        ({"set": {"qos": "low"}}, "-q low", "QOS=high", {"qos": "low"}),
        ({"when": "memory_gb > 2", "set": {"mem": "2G"}}, "", "MinMemoryNode=9000", {"mem": "2G"}),
        ({"when": 'partition == "gpu"', "default": {"comment": "a"}}, "", "Partition=gpu", {}),
        ({"append": {"exclude": "n7"}}, "-x n7", "ExcNodeList=n1", {"exclude": "n1,n7"}),
        ({"append": {"exclude": "n7"}}, "-x n7", "ExcNodeList=", {"exclude": "n7"}),
        ({"append": {"constraint": "ib"}}, "", "Prefer=a", {"prefer": "a&ib"}),
    ],
)
def test_an_update(keys, job, change, result):
    settings = settings_of(rule(**keys), enforce=True)
    for outcome in outcomes(settings, f"scontrol update JobId=1 {change}", updated_job=job.split()):
        assert (None if outcome.refused else outcome.added[0]) == result and not outcome.failures


IN_LUA = """return { name = "r", level = "change", unknown = "%s", run = function(job)
  if job.partition ~= "cpu" then job:%s("%s", "%s") end
end }"""


@pytest.mark.parametrize(
    ("action", "option", "job", "change", "added", "lacks"),
    [
        ("append", "constraint", "--prefer=a", "Partition=gpu", {"constraint": "n7"}, "Prefer"),
        ("set", "constraint", "--prefer=a", "Partition=gpu", {"constraint": "n7"}, "Prefer"),
        ("append", "constraint", "--prefer=a -C n7", "Partition=gpu", {}, "Prefer"),
        ("append", "constraint", "--prefer=a -C n7", "Partition=gpu,long", {}, "Prefer"),
        ("append", "constraint", "--prefer=a -C n7", "Partition=gpu,cpu", {"partition": "cpu"}, None),
        ("append", "constraint", "--prefer=a", "Partition=gpu Prefer=", {"constraint": "n7"}, None),
        ("append", "constraint", "-C n7", "Partition=gpu Prefer=a", {"prefer": "a&n7"}, None),
        ("append", "constraint", "-p long -C n7", "Partition=gpu", {}, None),
        ("append", "constraint", "-p long,gpu -C n7", "Features=a", {"constraint": "a&n7"}, None),
        ("append", "constraint", "-p long,cpu -C n7", "Partition=gpu,cpu", {}, None),
        ("append", "constraint", "-p long", "JobName=a", {}, None),
        ("append", "exclude", "", "Partition=gpu", {}, "ExcNodeList"),
        ("append", "exclude", "", "Partition=gpu ExcNodeList=", {"exclude": "n7"}, None),
        ("append", "exclude", "-p long -x n7", "Partition=gpu", {}, None),
        ("set", "exclude", "", "Partition=gpu", {"exclude": "n7"}, None),
    ],
)
@pytest.mark.parametrize("unknown", ["accept", "refuse"])
@pytest.mark.parametrize("in_lua", [False, True])
def test_an_update_may_hide_an_option_that_a_rule_must_join(action, option, job, change, added, lacks, unknown, in_lua):
    text = rule(when='partition != "cpu"', unknown=unknown, **{action: {option: "n7"}})
    files = {"r.lua": IN_LUA % (unknown, action, option, "n7")}
    settings = settings_of('[[rules]]\nlua = "r.lua"' if in_lua else text, enforce=True, files=files)
    for outcome in outcomes(settings, f"scontrol update JobId=1 {change}", updated_job=job.split()):
        assert (outcome.refused, outcome.failures) == (bool(lacks) and unknown == "refuse", [])
        if outcome.refused:
            assert f"Fix: add {lacks}= to the update" in outcome.messages[-1]
        else:
            assert (outcome.added, bool(outcome.passed), outcome.undecided) == ([added], bool(lacks), {})


@pytest.mark.parametrize(("partition", "refused"), [("long", True), ("cpu", False)])
def test_only_a_job_that_an_accept_spared_may_lack_a_feature_in_its_prefer(partition, refused):
    text = rule(name="spare", when='partition == "long"', accept=True)
    settings = settings_of(text + rule(append={"constraint": "ib"}, unknown="refuse"), enforce=True)
    for outcome in outcomes(settings, "scontrol update JobId=1 Partition=gpu", updated_job=["-Cib", "-p", partition]):
        assert (outcome.refused, outcome.failures) == (refused, [])


def test_a_release_with_no_prefer_hides_none():
    settings = settings_of(rule(when='partition == "gpu"', append={"constraint": "ib"}, unknown="refuse"), enforce=True)
    for outcome in outcomes(settings, "scontrol update JobId=1 Partition=gpu", Release("20.11"), updated_job=["-t5"]):
        assert (outcome.refused, outcome.added) == (False, [{"constraint": "ib"}])


@pytest.mark.parametrize(
    ("job", "which", "refused", "unknown"),
    [("-a1-9", "1", True, False), ("-a1-9", "1_[1-6]", False, True), ("", "1", False, False)],
)
def test_a_task_that_is_updated_by_itself_is_not_taken_for_an_array_of_one(job, which, refused, unknown):
    settings = settings_of(rule(when='partition == "gpu" and array_size > 4', refuse="x"), enforce=True)
    for outcome in outcomes(settings, f"scontrol update JobId={which} Partition=gpu", updated_job=job.split()):
        assert (outcome.refused, bool(outcome.undecided), outcome.failures) == (refused, unknown, [])


def test_an_update_keeps_an_accept_that_still_holds_and_meets_the_later_rules_once_it_ends():
    text = rule(name="debug", when='partition == "long"', accept=True) + rule(when="nodes > 2", refuse="x")
    refused = [
        outcomes(settings_of(text, enforce=True), f"scontrol update JobId=1 {change}", updated_job=["-plong", "-N3"])[
            0
        ].refused
        for change in ("NumNodes=4", "Partition=cpu")
    ]
    assert refused == [False, True]


def test_a_qos_from_the_sites_defaults_is_a_fact():
    assert submit(rule(when='qos == "high"', refuse="x") + '[[defaults]]\noptions.qos = "high"', "sbatch x").refused


def test_a_job_with_a_reservation_may_not_go_to_the_default_partition():
    assert submit(rule(when='partition == "cpu"', refuse="x"), "sbatch --reservation=a x").undecided == {
        "r": {"partition"}
    }


def test_a_job_with_hundreds_of_partitions_is_refused_at_once():
    names = ",".join(f"p{number}" for number in range(20))
    assert (
        "over 200 pairs"
        in submit(rule(when='qos == "a"', set={"time": 5}), f"sbatch -p {names} -q {names} x").messages[0]
    )
    (outcome, *_) = outcomes(settings_of("", enforce=True), f"sbatch -p {names * 50} x")
    assert outcome.messages == ["slurmkit: refused: the job's partition is too long."]


def test_a_test_can_update_a_job_and_give_the_default_account():
    tests = """
    [[tests]]
    command = "scontrol update JobId=1 Partition=gpu"
    job = "-A guest"
    refused_by = "r"
    [[tests]]
    command = "sbatch -p gpu x"
    default_account = "guest"
    refused_by = "r"
    """
    text = rule(when='account == "guest" and partition == "gpu"', refuse="x") + tests
    assert [len(failing_tests(settings_of(text, enforce), NEWEST)) for enforce in (True, False)] == [0, 2]


@pytest.mark.parametrize(
    ("text", "enforce", "words"),
    [
        (rule(when="gpus > 2", refuse="x"), False, "gets past rule r, since the rule cannot tell gpus"),
        (
            rule(when="gpus > 2", refuse="x"),
            False,
            "--exclusive job.sh` gets past rule r, since Slurm grants it a whole",
        ),
        (
            rule(when='account == "a"', refuse="x"),
            False,
            "`sbatch job.sh` gets past rule r, since the rule cannot tell",
        ),
        (rule(when="memory_gb > 8", set={"mem": "8G"}), False, "must set --mem, but it conflicts with --mem-per-cpu"),
        (rule(when="interactive", refuse="x", unknown="refuse"), True, "from a client with another filter gets past"),
        (rule(when="cpus > 8 and not exclusive", refuse="x"), True, "and then `scontrol update JobId=ID"),
        (rule(when="cpus > 8", refuse="x", unknown="refuse"), True, "since Slurm grants it a whole node"),
        (
            rule(when="cpus > 8", refuse="x", unknown="refuse")
            + rule(name="time", when="time_minutes > 5", refuse="x", unknown="refuse")
            + rule(name="memory", when="memory_gb > 0.01", refuse="x", unknown="refuse"),
            True,
            "rule r, since Slurm grants it a whole node",
        ),
        (rule(when="cpus > 8", refuse="x", unknown="refuse"), True, "since Slurm grants it CPUs for its memory"),
        (
            rule(when='qos == "high"', refuse="x") + rule(name="gpus", when="gpus > 0", default={"qos": "high"}),
            True,
            "`sbatch --gpus=1 job.sh` gets past rule r, since it gets --qos=high only afterwards",
        ),
        (rule(append={"constraint": "ib"}), True, "'--constraint=feature*2' job.sh` gets past rule r"),
        (rule(when='partition == "gpu" and array_size > 4', refuse="x"), True, "JobId=ID_[1-5]' Partition=gpu`"),
        (
            rule(when='partition == "gpu"', append={"constraint": "ib"}),
            True,
            "`sbatch --prefer=feature job.sh`, and then `scontrol update JobId=ID Partition=gpu`, gets past rule r",
        ),
        (
            rule(when='partition == "gpu" and cpus > 2', set={"constraint": "ib"}),
            True,
            "since the rule must set --prefer, but an update does not show",
        ),
        (rule(refuse="x", skippable=True), True, "SLURMKIT_POLICY_SKIP=r gets past"),
        (rule(command="sbatch", set={"export": "NONE"}), True, "must set --export, but only the cli_filter can"),
        (
            rule(when="time_minutes > 300", refuse="x") + rule(name="route", default={"partition": "long"}),
            False,
            "since it gets --partition=long only afterwards",
        ),
        (
            rule(name="needed", when='not given("time")', refuse="x") + rule(when='qos == "a"', refuse="x"),
            False,
            "`sbatch --time=1 job.sh` gets past rule r",
        ),
    ],
    ids=lambda value: value[-40:] if isinstance(value, str) and "\n" not in value else "",
)
def test_the_search_finds_a_way_round(text, enforce, words):
    assert words in "\n".join(found.message for found in ways_round(settings_of(text, enforce), NEWEST))


@pytest.mark.parametrize(
    "keys",
    [
        {"when": 'account == "a"', "refuse": "x"},
        {"when": 'partition == "gpu" and gpus == 0', "refuse": "x"},
        {"when": "nodes > 2", "refuse": "x", "unknown": "refuse"},
        {"when": "time_minutes > 60", "set": {"time": "60"}},
        {"when": 'partition == "gpu" and time_minutes > 60', "set": {"time": "60"}},
        {"when": 'partition == "gpu"', "append": {"constraint": "ib"}, "unknown": "refuse"},
        {"when": 'partition == "gpu"', "append": {"exclude": "n7"}, "unknown": "refuse"},
        {"append": {"exclude": "n7"}},
        {"when": "gpus > 2", "warn": "x"},
    ],
)
def test_a_rule_that_holds_has_no_way_round(keys):
    assert ways_round(settings_of(rule(**keys), enforce=True), Release("24.11")) == []


@seed(24)
@given(st.from_regex(r"\A([0-9]{1,3}-)?[0-9]{1,4}(:[0-9]{1,3}){0,2}\Z"))
def test_lua_reads_a_time_as_python_does(text):
    duration = parse_duration(text) or timedelta()
    assert VALUES_IN_LUA[b"minutes"](text.encode()) == (whole_minutes(duration) or float("inf"))


@seed(24)
@given(st.binary(max_size=30), st.dictionaries(st.binary(min_size=1, max_size=9), st.binary(max_size=9), max_size=3))
def test_any_comment_and_options_come_through_the_filters_note(comment, options):
    parts = LUA.table({b"given": LUA.table(options), **{part: LUA.table({}) for part in (b"before", b"told", b"job")}})
    rest, note = NOTE[b"take"](NOTE[b"add"](comment, parts))
    assert (rest or b"", dict(note[b"given"].items())) == (comment, options)


LUA = Sandbox()
VALUES_IN_LUA, NOTE = LUA.run(lua_source("values")), LUA.run(lua_source("note"))
