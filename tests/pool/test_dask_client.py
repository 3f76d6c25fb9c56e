"""`dask_client()` on this machine."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import dask.array
import distributed
import psutil
import pytest

import slurmkit
from tests.pool.behaviour import is_gone, wait_until


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURMKIT_POOL_DIR", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a,GPU-b")


def test_it_is_a_real_client_whose_workers_have_their_shares_and_answer_only_tls(tmp_path, capfd):
    def look():
        return os.environ["CUDA_VISIBLE_DEVICES"], slurmkit.gpus(), slurmkit.cpus(), slurmkit.memory()

    before = set(psutil.Process().children(recursive=True))
    with slurmkit.dask_client(memory_per_worker="500M", gpus_per_worker=1) as client:
        assert isinstance(client, distributed.Client)
        assert client.dashboard_link is None and "Workers" in client._repr_html_()
        assert dask.array.ones((1000, 1000), chunks=250).sum().compute() == 1e6
        shares = [("GPU-a", 1, 1, 500 << 20), ("GPU-b", 1, 1, 500 << 20)]
        assert sorted(client.run(look).values()) == shares
        assert client.submit(slurmkit.gpus, resources={"GPU": 1, "MEMORY": 4e8}).result() == 1
        processes = set(psutil.Process().children(recursive=True)) - before
        listening = [
            each.laddr for process in processes for each in process.net_connections() if each.status == "LISTEN"
        ]
        assert len(listening) == 5 and {address.ip for address in listening} == {"127.0.0.1"}
        assert "distributed" not in capfd.readouterr().err
        for address in listening:
            with socket.create_connection(address, 30) as plain, suppress(ConnectionResetError):
                plain.sendall(b"GET /health HTTP/1.0\r\n\r\n")
                assert b"HTTP" not in plain.recv(100)
        client.restart()
        assert sorted(client.run(look).values()) == shares
    wait_until(lambda: all(is_gone(process.pid) for process in processes))
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_the_cluster_ends_with_its_program(ending, tmp_path):
    program = "import slurmkit; client = slurmkit.dask_client(gpus_per_worker=2); print(flush=True); input()"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as driver:
        driver.stdout.readline()
        processes = psutil.Process(driver.pid).children(recursive=True)
        if ending == "kill":
            driver.send_signal(signal.SIGKILL)
        assert driver.communicate(b"\n", timeout=120) == (b"", b"")
    wait_until(lambda: all(is_gone(process.pid) for process in processes) and not os.listdir(tmp_path))
    assert len(processes) >= 4


@pytest.mark.parametrize("options", [{"gpus_per_worker": 3}, {"threads_per_worker": 0}, {"memory_per_worker": "10M"}])
def test_bad_arguments_are_refused_by_name(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))}="):
        slurmkit.dask_client(**options)
