"""Large arguments: what is sent again, what is kept, and what happens without room."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import slurmkit
from slurmkit.pool.driver import holdings
from slurmkit.pool.driver.packer import Packer
from slurmkit.pool.driver.supplier import Supplier
from slurmkit.pool.wire import blocks
from slurmkit.pool.wire.messages import Keep
from tests.pool.behaviour import is_gone, wait_until
from tests.pool.pipelines import mapped_file
from tests.pool.test_executor import python

MIB = 1 << 20


class RemoteNode:
    """An agent and its worker, with no process and no network."""

    def __init__(self, packer, memory_bytes=1 << 40):
        self.packer, self.supplier = packer, Supplier(self.receive, memory_bytes, is_remote=True)
        self.kept, self.received_bytes = {}, 0

    def receive(self, order):
        if isinstance(order, Keep):
            self.kept[order.number] = blocks.Pieces(order.data.size, map(bytes, order.data.pieces))
            self.received_bytes += order.data.size
        else:
            for number in order.numbers:
                del self.kept[number]

    def run(self, value):
        self.packer.submissions.last = self.packer.submissions.current = self.packer.submissions.last + 1
        needed = []
        pickled = self.packer.dump(value, needed, self.supplier.holdings)
        numbers = self.supplier.supply(0, needed)
        loaded = blocks.ReceivedBlocks({number: self.kept[number] for number in numbers}, None).load(pickled)
        self.supplier.release(0)
        return loaded


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 2), st.sampled_from([0, 5000, -1]), st.integers(0, 1))))
def test_a_task_gets_what_the_array_holds_now_whatever_was_sent_before(steps):
    packer, arrays = Packer(), [np.zeros(MIB, "u1") for _ in range(3)]
    nodes = [RemoteNode(packer), RemoteNode(packer, memory_bytes=8 * MIB)]
    for node, array, place, value in steps:
        arrays[array][place] = value
        assert np.array_equal(nodes[node].run(arrays[array]), arrays[array])
        assert len(nodes[1].kept) <= 2
    assert nodes[0].received_bytes <= 8 * MIB  # there are only eight different contents


@pytest.mark.parametrize("make", [np.ones, bytes, bytearray, lambda size: "é" * size, lambda size: [0.5] * (size // 8)])
def test_any_large_value_crosses_once_beside_small_ones_that_differ(make):
    node, large = RemoteNode(Packer()), make(2 * MIB)
    assert len(node.run(((1, large, "a"), {}))[0][1]) == len(large)
    once = node.received_bytes
    for number in range(2, 6):
        assert node.run(((number, large, "a" * number), {}))[0][::2] == (number, "a" * number)
    assert node.received_bytes == once >= 2 * MIB


def test_an_array_is_read_once_for_the_tasks_that_were_submitted_together(monkeypatch):
    packer, array, needed = Packer(), np.ones(MIB), []
    packer.submissions.last = 5
    packer.dump(array, needed)
    monkeypatch.setattr(packer.contents, "_find", pytest.fail)
    packer.submissions.current = 5
    packer.dump(array, needed)
    assert needed[0].content is needed[1].content


def files_in_memory(pid="self"):
    links = [link for link in Path(f"/proc/{pid}/fd").iterdir() if link.is_symlink()]
    return {link.stat().st_ino: link.stat().st_size for link in links if "slurmkit-block" in os.readlink(link)}


def test_copies_are_bounded_and_gone_when_the_pool_closes(monkeypatch):
    monkeypatch.setattr(holdings, "USED_ONCE_BYTES", 10 * MIB)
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
