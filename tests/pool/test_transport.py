"""The contract with dask: all that the transport relies on, over loopback and with no Slurm."""

import datetime
import json
import os
import queue
import socket
import ssl
import stat
import subprocess
import sys

import psutil
import pytest
from cryptography import x509

from slurmkit.pool.errors import WorkerStartError
from slurmkit.pool.transport.driver import PORTS, Transport
from slurmkit.pool.transport.keys import KEY_FILE, write_key
from slurmkit.pool.wire import payload

AGENT = """import asyncio, json, os, sys
from slurmkit.pool.transport.agent import DriverConnection
from slurmkit.pool.transport.dask_setup import Contact, load_dask

async def serve(contact, name):
    connection = DriverConnection(contact, name)
    await connection.serve(load_dask(contact), lambda: "hello", lambda message: connection.send((name, message)))
    os._exit(0)

asyncio.run(serve(Contact(*json.loads(sys.argv[1])), sys.argv[2]))"""

TLS_ALERT = b"\x15\x03"
# Each of these would weaken the pool, end it, or run the user's code in it.
USERS_CONFIGURATION = """distributed:
  comm: {require-encryption: false, default-scheme: tcp}
  scheduler: {idle-timeout: 1ms, preload: ["raise SystemExit"]}
  client: {preload: ["raise SystemExit"]}
"""


class Rig:
    def __init__(self, folder, address="127.0.0.1"):
        write_key(folder)
        self.events, self.agents = queue.SimpleQueue(), {}
        self.transport = Transport(folder, address, self.on_messages, self.events.put)

    def on_messages(self, name, messages):
        for message in [None] if messages is None else messages:
            self.events.put((name, message))

    def next(self):
        return self.events.get(timeout=120)

    def start(self, name, contact=None):
        argv = [sys.executable, "-c", AGENT, json.dumps(contact or self.transport.contact), name]
        self.agents[name] = subprocess.Popen(argv, stderr=subprocess.PIPE, text=True)
        return self.agents[name]

    def connect(self, name):
        self.start(name)
        assert self.next() == (name, "hello")

    def close(self):
        self.transport.close()
        for agent in self.agents.values():
            agent.kill()
            agent.communicate()


@pytest.fixture
def rig(tmp_path, monkeypatch):
    """Under a user's dask configuration, which must make no difference."""
    for folder, text in ((".config/dask", USERS_CONFIGURATION), ("named", "not: [valid")):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "distributed.yaml").write_text(text)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("DASK_CONFIG", str(tmp_path / "named"))
    monkeypatch.setenv("DASK_DISTRIBUTED__SCHEDULER__IDLE_TIMEOUT", "1ms")
    rig = Rig(tmp_path)
    yield rig
    rig.close()


def test_a_message_reaches_the_agent_that_it_names_until_that_one_dies(rig):
    for name in "ab":
        rig.connect(name)
    for number, name in enumerate("aaabab"):
        rig.transport.send(name, number)
        assert rig.next() == (name, (name, number))
    data = os.urandom(20 << 20)
    rig.transport.send("b", payload.dump(data, payload.PlainPickler))
    assert payload.load(rig.next()[1][1]) == data
    rig.agents["a"].kill()
    assert rig.next() == ("a", None)
    for name in "ab":
        rig.transport.send(name, "!")
    assert rig.next() == ("b", ("b", "!"))


def test_the_driver_and_the_agents_hear_at_once_when_the_scheduler_dies(rig):
    rig.connect("a")
    rig.transport.process.kill()
    error = rig.next()
    assert isinstance(error, WorkerStartError) and "scheduler" in str(error) and "SIGKILL" in str(error)
    assert rig.agents["a"].wait(rig.transport.contact.silence_seconds / 2) == 0


def answer_to(contact, context):
    """dask speaks first on a connection that it accepts."""
    try:
        with socket.create_connection((contact.address, contact.port), timeout=60) as plain:
            if not context:
                plain.sendall(b"GET /sitemap.json HTTP/1.0\r\n\r\n")
                answer = plain.recv(100)
                return b"" if answer.startswith(TLS_ALERT) else answer
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            with context.wrap_socket(plain) as secure:
                return secure.recv(100)
    except (ssl.SSLError, ConnectionError):
        return b""


def test_one_port_listens_and_it_answers_only_the_pools_key(rig, tmp_path):
    rig.connect("a")
    contact = rig.transport.contact
    assert stat.S_IMODE((tmp_path / KEY_FILE).stat().st_mode) == 0o600 and contact.port in PORTS
    sockets = [
        each
        for process in (rig.transport.process, rig.agents["a"])
        for each in psutil.Process(process.pid).net_connections()
    ]
    assert [each.laddr for each in sockets if each.status == psutil.CONN_LISTEN] == [("127.0.0.1", contact.port)]
    assert {end.ip for each in sockets for end in (each.laddr, each.raddr) if end} == {"127.0.0.1"}

    (tmp_path / "other").mkdir()
    write_key(tmp_path / "other")
    no_key, other_key, old_tls, right_key = (ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) for _ in range(4))
    other_key.load_cert_chain(tmp_path / "other" / KEY_FILE)
    for context in (old_tls, right_key):
        context.load_cert_chain(tmp_path / KEY_FILE)
    old_tls.maximum_version = ssl.TLSVersion.TLSv1_2
    assert [answer_to(contact, context) for context in (None, no_key, other_key, old_tls)] == [b""] * 4
    assert answer_to(contact, right_key)

    # Nor does an agent obey a scheduler that lacks its key.
    stranger = rig.start("b", contact._replace(folder=str(tmp_path / "other"), connect_seconds=2))
    assert "UnreachableError" in stranger.communicate(timeout=120)[1]


def test_a_node_whose_clock_is_slow_accepts_the_key(tmp_path):
    write_key(tmp_path)
    valid_from = x509.load_pem_x509_certificate((tmp_path / KEY_FILE).read_bytes()).not_valid_before_utc
    assert datetime.datetime.now(datetime.timezone.utc) - valid_from > datetime.timedelta(hours=23)


def test_ipv6(tmp_path):
    if "::1" not in [entry.address for entries in psutil.net_if_addrs().values() for entry in entries]:
        pytest.skip("this machine has no IPv6 loopback")
    rig = Rig(tmp_path, "::1")
    try:
        rig.connect("a")
    finally:
        rig.close()
