"""Reading NVML through NVIDIA's own binding, and telling which GPUs are a job's."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmkit.host import Host
from slurmkit.host.nvml import GpuUse
from slurmkit.notation.gres import gpu_indices
from slurmkit.usage.live import window
from slurmkit.usage.live.gpus import gpus_of_job
from tests.usage.machines import process, usage, working

STAND_IN = Path(__file__).with_name("stand_in_nvml.c")
READ = """import json
from slurmkit.host.nvml import gpu_reader
with gpu_reader() as read:
    print(json.dumps(read()))"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="the stand-in needs Linux and a compiler")
@pytest.mark.parametrize(("driver", "reserve"), [("NEW_DRIVER", 0), ("OLD_DRIVER", 500 << 20)])
def test_nvml(tmp_path, driver, reserve):
    def read():
        environ = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
        return json.loads(subprocess.check_output([sys.executable, "-c", READ], env=environ, timeout=60))

    build = ["cc", "-shared", "-fPIC", f'-DSTATE="{tmp_path}/state"', STAND_IN, "-o", tmp_path / "libnvidia-ml.so.1"]
    subprocess.run([*build, f"-D{driver}"], check=True, timeout=120)
    assert read() == []  # the library is there, and its driver is not
    (tmp_path / "state").write_text("31 87 1024 4242 0\n30 0 0 0 1\n")
    assert read() == [
        [31, "GPU-31", "Stand-in", 87, (1 << 30) + reserve, 40 << 30, [4242], False],
        [30, "GPU-30", "Stand-in MIG", None, reserve, 40 << 30, [], True],
    ]


def gpu(minor, pids=(), is_split=False):
    return GpuUse(minor, f"GPU-{minor}", "A", 0, 0, 1, list(pids), is_split)


MINE, THEIRS = [50], [60]
# Its GRES, what NVML shows, the counts of device files and of Slurm's GPUs, whether it is seen from inside, its rows.
CASES = {
    "all are seen": ("gpu:2(IDX:0,2)", [gpu(0), gpu(1), gpu(2)], 3, 3, False, [(0, "GPU-0"), (2, "GPU-2")]),
    "two orders, no clue": ("gpu:1(IDX:0)", [gpu(1), gpu(0)], 2, 2, False, [(0, None)]),
    "two orders, and its process tells": ("gpu:1(IDX:0)", [gpu(1), gpu(0, MINE)], 2, 2, False, [(0, "GPU-0")]),
    "two orders, the same GPUs": ("gpu:2(IDX:0-1)", [gpu(1), gpu(0)], 2, 2, False, [(0, "GPU-1"), (1, "GPU-0")]),
    "gres.conf leaves one out": ("gpu:1(IDX:0)", [gpu(0), gpu(1, MINE)], 2, 1, False, [(0, "GPU-1")]),
    "and it has no process": ("gpu:1(IDX:1)", [gpu(0), gpu(1, THEIRS), gpu(2)], 3, 2, False, [(1, None)]),
    "and it is on another's": ("gpu:1(IDX:1)", [gpu(0), gpu(1, MINE + THEIRS), gpu(2)], 3, 2, False, [(1, None)]),
    "Slurm's count is hidden": ("gpu:1(IDX:1)", [gpu(0), gpu(1)], 2, None, False, [(1, None)]),
    "its process is on another's": ("gpu:1(IDX:1)", [gpu(0, MINE), gpu(1)], 2, 2, False, [(1, "GPU-1")]),
    "a card has failed": ("gpu:1(IDX:2)", [gpu(0, THEIRS), gpu(2)], 3, 3, True, [(2, None)]),
    "confined, from inside": ("gpu:a100:1(IDX:3)", [gpu(3)], 4, 4, True, [(3, "GPU-3")]),
    "confined to a part": ("gpu:2(IDX:2-3)", [gpu(3)], 4, 4, True, [(None, "GPU-3"), (None, None)]),
    "confined, from another job": ("gpu:1(IDX:0)", [gpu(3)], 4, 4, False, [(0, None)]),
    "MIG": ("gpu:1g.5gb:1(IDX:1)", [gpu(0, is_split=True), gpu(1)], 2, 2, False, [(1, None)]),
    "no NVML": ("gpu:1(IDX:1)", [], 0, 2, False, [(1, None)]),
    "shards": ("shard:2(2/4)", [gpu(0, MINE)], 1, 1, True, []),
}


@pytest.mark.parametrize(("gres", "seen", "devices", "in_slurm", "inside", "expected"), CASES.values(), ids=CASES)
def test_a_jobs_gpus(gres, seen, devices, in_slurm, inside, expected):
    own, other = working(has_observer=inside), working(8, processes=[process(*THEIRS)])
    rows = gpus_of_job(gres, own, usage(own, other)._replace(gpus=seen, gpu_device_files=devices), in_slurm)
    assert [(row.index, row.uuid) for row in rows] == expected


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_gpus_use_is_that_of_the_whole_window(monkeypatch):
    """On a made-up clock, it works for 16 s of 20, and rests at the window's start, middle and end."""
    now = [0.0]

    def wait(seconds):
        now[0] += max(seconds, 1e-6)

    monkeypatch.setattr(window, "time", SimpleNamespace(**vars(window.time) | {"monotonic": lambda: now[0]}))
    monkeypatch.setattr(window, "gpu_reader", lambda: contextlib.nullcontext(lambda: [gpu(0)]))
    monkeypatch.setattr(window, "read_utilization", lambda: {0: 100 * (1 < now[0] % 10 < 9)})
    (used,) = window.watch(Host(), 20, wait, once=True)
    assert used.gpus[0].utilization_percent == pytest.approx(80, abs=2)


@given(st.sets(st.integers(0, 15), min_size=1), st.sets(st.integers(16, 31), min_size=1), st.text(max_size=20))
def test_indices(first, second, noise):
    one, two = (",".join(map(str, indices)) for indices in (first, second))
    assert gpu_indices(f"gpu:a:9(IDX:{one}),nic:1(IDX:99),gpu(IDX:{two})") == sorted(first | second)
    assert all(index >= 0 for index in gpu_indices(f"gpu(IDX:{noise})"))
