"""The contract with Parsl: all that the adapter relies on, over loopback and with no Slurm."""

import json
import os
import pickle
import queue
import stat
import subprocess
import sys

import psutil
import pytest

from slurmkit.pool.errors import WorkerStartError
from tests.pool.behaviour import wait_until

htex = pytest.importorskip("slurmkit.pool.htex", exc_type=ImportError)
zmq = pytest.importorskip("zmq")

GROUP = """import json, os, sys
from slurmkit.pool.htex import serve_group
name = sys.argv[2]
serve_group(json.loads(sys.argv[1]), name, 2, lambda: {"hello": name}, lambda message: name.encode() + message)
os._exit(0)"""


@pytest.fixture
def engine(tmp_path):
    engine = htex.Engine(tmp_path, "127.0.0.1")
    yield engine
    engine.close()


@pytest.fixture
def groups(engine):
    argv = [sys.executable, "-c", GROUP, json.dumps(engine.contact)]
    processes = {name: subprocess.Popen([*argv, name]) for name in "ab"}
    yield processes
    for process in processes.values():
        process.kill()
        process.wait()


def ask(engine, group, message):
    answers = queue.SimpleQueue()
    engine.send(group, message, answers.put)
    return answers.get(timeout=120)


def test_a_message_reaches_the_group_that_it_names_until_that_one_dies(engine, groups):
    wait_until(lambda: engine.groups() == {"a": {"hello": "a"}, "b": {"hello": "b"}})
    assert [ask(engine, name, b"!") for name in "aaabab"] == [b"a!", b"a!", b"a!", b"b!", b"a!", b"b!"]
    groups["a"].kill()
    wait_until(lambda: list(engine.groups()) == ["b"], seconds=htex.SILENCE_SECONDS / 2)
    assert (ask(engine, "a", b"!"), ask(engine, "b", b"!")) == (None, b"b!")


def test_a_group_ends_when_its_connection_closes(engine, groups):
    wait_until(lambda: len(engine.groups()) == 2)
    engine._htex.interchange_proc.kill()
    assert groups["a"].wait(htex.SILENCE_SECONDS / 2) == 0


def test_only_the_owner_can_read_the_keys_and_only_a_client_with_them_is_served(engine):
    from parsl import curvezmq

    keys, url = engine.contact["keys"], f"tcp://127.0.0.1:{engine.contact['port']}"
    assert {stat.S_IMODE(entry.stat().st_mode) for entry in os.scandir(keys)} == {0o600}
    assert stat.S_IMODE(os.stat(keys).st_mode) == 0o700
    owner, strangers = curvezmq.ClientContext(keys), zmq.Context()
    plain, own_key, right_key = strangers.socket(zmq.DEALER), strangers.socket(zmq.DEALER), owner.socket(zmq.DEALER)
    own_key.curve_publickey, own_key.curve_secretkey = zmq.curve_keypair()
    own_key.curve_serverkey = zmq.auth.load_certificate(f"{keys}/server.key")[0]
    try:
        for client in (plain, own_key, right_key):
            client.connect(url)
            client.send(pickle.dumps({"type": "connection_probe"}))
        assert right_key.poll(120_000)
        assert not plain.poll(1000) and not own_key.poll(1000)
    finally:
        owner.destroy(0)
        strangers.destroy(0)


def test_it_listens_on_the_given_address_alone_and_says_when_it_has_died(engine):
    interchange = psutil.Process(engine._htex.interchange_proc.pid)
    sockets = [*interchange.net_connections(), *psutil.Process().net_connections()]
    assert sockets and all(end.ip.endswith("127.0.0.1") for each in sockets for end in (each.laddr, each.raddr) if end)
    interchange.kill()
    engine._htex.interchange_proc.wait()
    for action in (engine.groups, lambda: engine.send("a", b"never sent", print)):
        with pytest.raises(WorkerStartError, match="interchange"):
            action()
