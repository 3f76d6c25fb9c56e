import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmkit.notation.gres import count_gres_gpus, count_typed_gpus, gpu_types, gpus_per_node, parse_gres
from slurmkit.slurm.step_gres import parse_granted


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("gpu:a100:2(IDX:0,3),nic:1", 2),
        ("gres/gpu=4", 4),
        ("gres:gpu", 1),
        ("none", 0),
        ("gpux:2", 0),
        ("gpu:a100:2,gpu:v100:2", 4),
        ("gpu:a100", 1),
        ("gpu:1g.5gb:3", 3),
        ("shard:gpu:4,gpu-mem:8", 0),
    ],
)
def test_gpus_in_each_notation(text, count):
    assert count_gres_gpus(text) == count


@given(st.lists(st.tuples(st.sampled_from(["", "a100:", "2080ti:", "1g.5gb:"]), st.integers(0, 64)), min_size=1))
def test_every_type_counts(items):
    total = sum(count for _, count in items)
    assert count_typed_gpus(",".join(f"{kind}{count}" for kind, count in items)) == total
    assert count_gres_gpus(",".join(f"gres/gpu:{kind}{count},nic:1" for kind, count in items)) == total


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({}, None),
        ({"gres": "none", "gpus": "2"}, 0),
        ({"gres": "nic:1"}, 0),
        ({"gres": "nic:1", "gpus-per-node": "a100:1,v100:2"}, 3),
        ({"gpus": "5"}, 3),
        ({"gpus-per-task": "2"}, 8),
        ({"tres-per-task": "cpu=2,gres/gpu=1"}, 4),
    ],
)
def test_gpus_on_a_node_of_two_with_four_tasks(options, count):
    assert gpus_per_node(options, nodes=2, tasks_per_node=4) == count


def test_each_gres_and_type_is_counted():
    text = "gpu:a100:2(S:0,1),gres/gpu:v100=1,gres:nic,bandwidth:no_consume:4K"
    assert parse_gres(text) == {"gpu": 3, "gpu:a100": 2, "gpu:v100": 1, "nic": 1, "bandwidth": 4096}


@given(
    st.lists(st.sampled_from(["gpu", "gpu:2", "gres/gpu=3", "gres:gpu:a100:4", "gpu:1(IDX:0,3)", "mps:50"])), st.text()
)
def test_the_count_of_gpus_agrees(items, noise):
    assert parse_gres(",".join(items)).get("gpu", 0) == count_gres_gpus(",".join(items))
    assert all(count >= 0 for count in parse_gres(noise).values())


@pytest.mark.parametrize(
    ("text", "kind", "is_granted"),
    [
        ("gpu:a100(CNT:2)", "a100", True),
        ("gpu:2080(CNT:2)", "2080", True),
        ("gpu(CNT:2)", "", True),
        ("gpu(IDX:0,3)", "", True),
        ("gpu:(null):2(IDX:0-1)", "", True),
        ("gpu:2(S:0-1)", "", False),
        ("gpu:a100:2(S:0,1)", "a100", False),
        ("gres/gpu:a100=2", "a100", False),
    ],
)
def test_every_reader_finds_the_same_two_gpus(text, kind, is_granted):
    assert count_gres_gpus(text) == 2
    assert gpu_types(text) == ((kind,) if kind else ())
    assert parse_gres(text) == {"gpu": 2} | ({f"gpu:{kind}": 2} if kind else {})
    assert parse_granted(text) == ({"gpu": {kind: 2}} if is_granted else {})
