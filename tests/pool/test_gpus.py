import os
import signal
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import slurmkit
from slurmkit.notation.devices import VISIBLE_DEVICES
from slurmkit.pool.agent.gpus import CUDA, HIP, ROCR, device_variables, own_indexes, workers_for_gpus
from slurmkit.pool.placements.sbatch_options import gpu_options
from slurmkit.pool.placements.scaling import first_free_index
from tests.pool.pipelines import on_every_worker


@given(st.integers(1, 16), st.sampled_from([0.1, 0.25, 0.3, 1 / 3, 0.5, 0.9, 1, 2, 3, 4]))
def test_no_gpu_is_given_out_for_more_than_the_whole_of_it(gpus, share):
    ids = {CUDA: [f"GPU-{number}" for number in range(gpus)]}
    own = [
        device_variables(ids, False, own_indexes(gpus, share, worker))[CUDA].split(",")
        for worker in range(workers_for_gpus(gpus, share))
    ]
    users = Counter(device for devices in own for device in devices)
    assert all(len(set(devices)) == max(share, 1) for devices in own)
    assert all(count * min(share, 1) <= 1 < (count + 1) * min(share, 1) for count in users.values())
    assert gpus - len(users) < max(share, 1)


@pytest.mark.parametrize(
    ("ids", "is_amd", "second"),
    [
        ({ROCR: "4,5"}, True, {ROCR: "5"}),
        ({ROCR: "4,5", CUDA: "4,5"}, False, {ROCR: "5", CUDA: "5"}),
        ({ROCR: "4,5", CUDA: "4,5"}, True, {ROCR: "5", CUDA: "0"}),
        ({ROCR: "4,5,6", HIP: "0,2"}, False, {ROCR: "6", HIP: "0"}),
        ({HIP: "2,3"}, True, {HIP: "3"}),
        ({"ZE_AFFINITY_MASK": "0.0,0.1"}, False, {"ZE_AFFINITY_MASK": "0.1"}),
    ],
)
def test_amds_other_variables_count_within_rocr(ids, is_amd, second):
    assert device_variables({name: text.split(",") for name, text in ids.items()}, is_amd, [1]) == second


@pytest.mark.parametrize(
    ("variable", "ids", "share", "expected"),
    [
        (CUDA, "GPU-a,MIG-b,7", 1, ["GPU-a", "MIG-b", "7"]),
        (ROCR, "2,3", 0.5, ["2", "3", "2", "3"]),
        ("ZE_AFFINITY_MASK", "0.0,0.1,1.0,1.1,2.0", 2, ["0.0,0.1", "1.0,1.1"]),
    ],
)
def test_each_worker_keeps_its_own_gpus_through_a_restart(variable, ids, share, expected, monkeypatch, tmp_path):
    def look():
        return int(os.environ["SLURMKIT_WORKER_INDEX"]), os.environ[variable], slurmkit.gpus()

    for name in VISIBLE_DEVICES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, ids)
    with slurmkit.Executor(where="local", gpus_per_worker=share) as pool:
        for _ in range(2):
            seen = sorted(on_every_worker(pool, tmp_path, look))
            assert seen == [(index, own, max(share, 1)) for index, own in enumerate(expected)]
            os.kill(pool.submit(os.getpid).result(), signal.SIGKILL)


def test_a_worker_that_is_to_have_no_gpu_sees_none(monkeypatch):
    monkeypatch.setenv(CUDA, "0,1")
    with slurmkit.Executor(1, where="local", gpus_per_worker=0) as pool:
        assert pool.submit(slurmkit.gpus).result() == 0


def test_worker_jobs_ask_for_gpus_unless_the_user_has():
    assert gpu_options(["-t", "5"], 0.5) == ["--gres=gpu:1"]
    assert gpu_options(["--gres=tmp:5"], 2) == ["--gres=tmp:5,gpu:2"]
    assert gpu_options(["--gres=gpu:a100:1"], 1) == gpu_options(["-G1"], 1) == gpu_options([], None) == []


def test_agents_on_one_node_take_the_lowest_free_indexes():
    assert [first_free_index([(4, 2), (0, 2)], count) for count in (1, 2, 3)] == [2, 2, 6]
