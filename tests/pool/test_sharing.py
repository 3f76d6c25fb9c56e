"""Large arguments: what is sent again, what is kept, and what happens without room."""

import os
import signal
import subprocess
import sys
import time
import weakref
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import slurmkit
from slurmkit.pool.driver import node_blocks, store, submission
from slurmkit.pool.driver.inherited import Inheritance
from slurmkit.pool.driver.pickler import Pickling
from slurmkit.pool.driver.sender import Packer
from slurmkit.pool.wire import blocks
from slurmkit.pool.wire.messages import Keep
from tests.pool.behaviour import is_gone, script, wait_until
from tests.pool.pipelines import mapped_file
from tests.pool.test_executor import python

MIB = 1 << 20


class RemoteNode:
    """An agent and its worker, with no process and no network."""

    def __init__(self, pickling, memory_bytes=1 << 40):
        self.pickling, self.blocks = pickling, node_blocks.NodeBlocks(self.receive, memory_bytes, is_remote=True)
        self.kept, self.received_bytes = {}, 0

    def receive(self, order):
        if isinstance(order, Keep):
            self.kept[order.number] = blocks.Pieces(order.data.size, map(bytes, order.data.pieces))
            self.received_bytes += order.data.size
        else:
            for number in order.numbers:
                del self.kept[number]

    def run(self, value):
        packer = Packer(self.pickling.store, self.blocks)
        pickled = packer.pickle(self.pickling.dump(value).data)
        numbers = self.blocks.supply(0, packer.blocks)
        loaded = blocks.ReceivedBlocks({number: self.kept[number] for number in numbers}, None).load(pickled)
        self.blocks.release(0)
        return loaded


def new_pickling():
    return Pickling(store.Store(1 << 40), Inheritance(is_local=False))


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 2), st.sampled_from([0, 5000, -1]), st.integers(0, 1))))
def test_a_task_gets_what_the_array_holds_now_whatever_was_sent_before(steps):
    pickling, arrays = new_pickling(), [np.zeros(MIB, "u1") for _ in range(3)]
    nodes = [RemoteNode(pickling), RemoteNode(pickling, memory_bytes=8 * MIB)]
    for node, array, place, value in steps:
        arrays[array][place] = value
        assert np.array_equal(nodes[node].run(arrays[array]), arrays[array])
        assert len(nodes[1].kept) <= 2
    assert nodes[0].received_bytes <= 8 * MIB  # there are only eight different contents


@pytest.mark.parametrize("make", [np.ones, bytes, bytearray, lambda size: "é" * size, lambda size: [0.5] * (size // 8)])
def test_any_large_value_crosses_once_beside_small_ones_that_differ(make):
    node, large = RemoteNode(new_pickling()), make(2 * MIB)
    assert len(node.run(((1, large, "a"), {}))[0][1]) == len(large)
    once = node.received_bytes
    for number in range(2, 6):
        assert node.run(((number, large, "a" * number), {}))[0][::2] == (number, "a" * number)
    assert node.received_bytes == once >= 2 * MIB


WAITING = """import operator, os, time, numpy as np, psutil, slurmkit
from slurmkit.pool.driver import store
store.COPIES_BYTES = 16 << 20
def in_use():
    links = [f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd")]
    files = {os.stat(link)[1:7:5] for link in links if os.path.exists(link) and "memfd" in os.readlink(link)}
    return psutil.Process().memory_info().rss + sum(size for _, size in files)
def wait():
    while not os.path.exists("go"):
        time.sleep(0.01)
data, table = np.arange(3e6), list(range(5000))
with slurmkit.Executor(1) as pool:
    pool.submit(wait)
    before = in_use()
    tasks = [(pool.submit(operator.getitem, value, 0), value[0]) for value in VALUES]
    grown = in_use() - before
    open("go", "w").close()
    print(all(future.result() == expected for future, expected in tasks), grown < 64 << 20 or grown)"""


@pytest.mark.parametrize(
    "values",
    [
        "(data[start : start + 300_000] for start in range(1000))",
        "(data[start : start + 50_000] for start in range(2000))",
        "(data[start : start + 600_000 : 2] for start in range(300))",
        "((number, table) for number in range(10_000))",
        "(data[:300_000].__iadd__(1) for _ in range(100))",
    ],
    ids=["slices", "small slices", "slices with gaps", "one table", "one array filled anew"],
)
def test_waiting_tasks_take_little_memory_and_get_what_they_were_given(values, tmp_path):
    done = python(WAITING.replace("VALUES", values), cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("True True\n", "")


def test_an_array_that_there_was_no_room_to_copy_fails_its_task_if_it_changes(monkeypatch, tmp_path):
    monkeypatch.setattr(store, "COPIES_BYTES", 3 * MIB)
    rows = np.arange(8)[:, None].repeat(MIB // 8, axis=1)
    with slurmkit.Executor(1, where="local") as pool:
        pool.submit(wait_until, (tmp_path / "go").exists)
        futures = [pool.submit(np.max, row) for row in rows]
        rows[[0, 6]] = 99
        (tmp_path / "go").touch()
        assert "changed while this task waited" in str(futures.pop(6).exception())
        assert [future.result() for future in futures] == [0, 1, 2, 3, 4, 5, 7]


def test_a_driver_that_spends_long_on_reading_one_array_is_told_once_how_not_to(monkeypatch, caplog):
    monkeypatch.setattr(submission, "REREADING_SECONDS", 1e-6)
    array = np.ones(MIB)
    with slurmkit.Executor(1, where="local") as pool:
        assert set(pool.map(lambda row: array[row], range(50))) == {1} and not caplog.text
        pool.submit(time.sleep, 0.2)
        assert {future.result() for future in [pool.submit(np.min, array) for _ in range(20)]} == {1}
    assert caplog.text.count("read only once in a map") == 1


def test_an_idle_pool_lets_go_of_a_global_that_the_driver_has_deleted():
    scope = script("import numpy\narray = numpy.ones(1 << 18)\ndef total(): return array.sum()")
    with slurmkit.Executor(1, where="local") as pool:
        assert pool.submit(scope["total"]).result() == 1 << 18
        array = weakref.ref(scope.pop("array"))
        wait_until(lambda: array() is None, 20)


def files_in_memory(pid="self"):
    links = [link for link in Path(f"/proc/{pid}/fd").iterdir() if link.is_symlink()]
    return {link.stat().st_ino: link.stat().st_size for link in links if "slurmkit-block" in os.readlink(link)}


def test_copies_are_bounded_and_gone_when_the_pool_closes(monkeypatch):
    monkeypatch.setattr(node_blocks, "USED_ONCE_BYTES", 10 * MIB)
    before = files_in_memory()
    with slurmkit.Executor(1, where="local") as pool:
        for number in range(30):
            assert pool.submit(np.min, np.full(4 * MIB, number, "u1")).result() == number
        pool.submit(int).result()
        assert 4 * MIB <= sum(size for inode, size in files_in_memory().items() if inode not in before) <= 12 * MIB
    assert files_in_memory().keys() <= before.keys()


def test_more_arrays_than_files_arrive_whole_and_may_be_kept():
    def keep(arrays):
        sys.kept = [*getattr(sys, "kept", ()), *arrays]
        return [int(array[-1]) for array in sys.kept], psutil.Process().num_fds()

    count = blocks.MOST_MAPPINGS + 10
    with slurmkit.Executor(1, where="local") as pool:
        pool.submit(keep, [np.full(MIB, number, "u1") for number in range(count)])
        values, descriptors = pool.submit(keep, [np.full(MIB, 255, "u1")]).result()
    assert values == [*range(count), 255] and descriptors < blocks.MOST_MAPPINGS + 20


SUM = """import numpy, slurmkit
array = numpy.ones(2_000_000)
with slurmkit.Executor(2) as pool:
    print({*pool.map(lambda part: float(part.__iadd__(1).sum()), [array] * 4)})"""


def test_where_no_file_can_be_made_each_worker_gets_a_copy():
    done = python("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))\n" + SUM)
    assert (done.stdout, done.stderr) == ("{4000000.0}\n", "")


def test_nothing_holds_a_copy_after_the_driver_is_killed():
    program = """import os, time, numpy, slurmkit
slurmkit.Executor(1).submit(lambda array: (print(os.getpid()), time.sleep(600)), numpy.ones(1_000_000)).result()"""
    named = set(os.listdir("/dev/shm"))
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as driver:
        worker = int(driver.stdout.readline())
        assert list(files_in_memory(worker).values()) == [8_000_000]
        driver.send_signal(signal.SIGKILL)
    wait_until(lambda: is_gone(worker))
    assert not [name for name in set(os.listdir("/dev/shm")) - named if os.path.getsize(f"/dev/shm/{name}") > MIB]


def test_mapped_masked_and_time_arrays_are_shared_too_and_arrive_as_they_were(tmp_path):
    numbers = np.arange(300_000).reshape(600, 500)
    np.save(tmp_path / "numbers.npy", numbers)
    arrays = [np.load(tmp_path / "numbers.npy", mmap_mode="c"), numbers.view("M8[ns]"), numbers.T.astype(">m8[s]")]
    arrays += [np.ma.array(numbers), np.ma.array(numbers, mask=numbers % 7 == 0, fill_value=5)]
    with slurmkit.Executor(1, where="local") as pool:
        for array in arrays:
            is_shared, seen = pool.submit(
                lambda array: (mapped_file(array), (repr(array), array.tobytes())), array
            ).result()
            assert is_shared and seen == (repr(array), array.tobytes())
