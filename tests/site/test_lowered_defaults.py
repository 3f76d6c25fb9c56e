"""The warning for a default below Slurm's own. tests/cluster/test_replay.py has it from a real controller."""

from dataclasses import replace

import pytest

from slurmkit.notation.releases import NEWEST
from slurmkit.site.config.settings import parse_settings
from slurmkit.site.policy.lowered_defaults import lowered_defaults

NODES = {"least_mib": 64000, "most_mib": 64000, "most_cpus": 16, "cpus_per_core": 1}
NODES["schedules_memory"] = True
CLUSTER = {
    "default_partition": "batch",
    "mib_per_cpu": 3000,
    "partitions": {
        "batch": {"default_minutes": 2880, "max_minutes": 10080, **NODES},
        "short": {"max_minutes": 120, "mib_per_node": 1000, **NODES},
        "gpu": {"most_gpus": 4, **NODES},
    },
}


def warnings(text, cluster=CLUSTER):
    found = lowered_defaults(replace(parse_settings(text), cluster=cluster), NEWEST)
    assert all(one.kind == "lowers_default" and "policy replay" in one.fix for one in found)
    return [one.message for one in found]


def rule(when, action):
    return f"[[rules]]\nname = 'r'\nwhen = '''{when} '''\n{action}"


@pytest.mark.parametrize("top", ["", "enforce = true"])
def test_it_names_both_values(top):
    assert warnings(f"{top}\n[[defaults]]\noptions = {{ time = '4:00:00', mem-per-cpu = '2000M' }}") == [
        "[[defaults]] sets --time=4:00:00, so `sbatch program` gets 4:00:00, "
        "where Slurm gives it 2-00:00:00 in partition batch",
        "[[defaults]] sets --mem-per-cpu=2000M, so `sbatch program` gets 2000M, "
        "where Slurm gives it 3000M in partitions batch, gpu",
        "[[defaults]] sets --time=4:00:00, so `sbatch --partition=gpu program` gets 4:00:00, "
        "where Slurm gives it unlimited time in partition gpu",
    ]


@pytest.mark.parametrize(
    ("when", "action", "expected"),
    [
        ('partition == "short"', "default = { time = 60 }", "gives it 2:00:00 in partition short"),
        ('partition == "short"', "default = { time = 120 }", None),
        ('partition == "short"', "set = { time = 60 }", None),
        ('partition == "short"', "default = { mem-per-cpu = '500M' }", "gets 500M, where Slurm gives it 1000M"),
        ('partition == "batch"', "default = { mem = '4G' }", "--cpus-per-task=16 program` gets 4G, where"),
        ('partition == "batch"', "default = { mem-per-cpu = '3000M' }", None),
        ('partition == "gpu" and gpus > 0', "default = { mem = '{gpus}G' }", "gets 1G, where Slurm gives it 3000M"),
        ('partition == "gpu" and gpus > 0', "default = { mem-per-gpu = '1G' }", "gets 1G, where Slurm gives it 3000M"),
        ('not given("partition")', "default = { partition = 'short', time = 120 }", None),
        ('partition == "gpu" and interactive', "default = { time = 60 }", None),
        ('partition == "batch" and interactive', "default = { time = 60 }", "`salloc program` gets 1:00:00"),
        (
            'partition == "short" and user == "ann"',
            "default = { time = 60 }",
            "may get 1:00:00, where Slurm gives it 2:",
        ),
        ('partition == "short" and in_group("a")', "default = { time = 120 }", None),
        ('partition == "gpu" and interactive and user == "ann"', "default = { time = 60 }", None),
    ],
)
def test_a_rules_default(when, action, expected):
    found = warnings(rule(when, action))
    assert len(found) == bool(expected) and all(expected in one and one.startswith("rule r ") for one in found), found


def test_with_no_default_of_its_own_slurm_gives_a_whole_node():
    cluster = {key: value for key, value in CLUSTER.items() if key != "mib_per_cpu"}
    (found,) = warnings("[[defaults]]\npartition = 'batch'\noptions = { mem = '4G' }", cluster)
    assert "Slurm gives it 64000M" in found


def test_nothing_is_said_of_an_unknown_cluster():
    assert warnings("[[defaults]]\noptions = { time = 1 }", {}) == []
