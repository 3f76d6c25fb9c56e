"""`dask_client()` on this machine."""

import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import CancelledError
from contextlib import suppress
from pathlib import Path

import dask.array
import distributed
import psutil
import pytest

import slurmkit
from slurmkit.pool.dask_cluster import client as client_module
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


def program(name):
    """The process of the cluster's scheduler, or of its workers."""
    (found,) = (child for child in psutil.Process().children() if f"dask_cluster.{name} " in " ".join(child.cmdline()))
    return found


def kill_workers():
    """With all their processes at once, as Slurm would. Returns the semaphores that they leave."""
    process = program("workers")
    semaphores = set(Path("/dev/shm").glob(f"sem.{process.cmdline()[4]}-*"))
    os.killpg(process.pid, signal.SIGKILL)
    return semaphores


def test_workers_whose_program_is_killed_are_replaced_and_leave_no_files(tmp_path):
    with slurmkit.dask_client(gpus_per_worker=2) as client:
        first = client.submit(os.getpid, pure=False).result()
        program("workers").kill()
        wait_until(lambda: is_gone(first))
        assert client.submit(os.getpid, pure=False).result(120) != first
        client.retire_workers(list(client.nthreads()))
        assert client.submit(abs, -3).result(120) == 3
        semaphores = kill_workers()
    assert semaphores and not any(map(Path.exists, semaphores)) and not os.listdir(tmp_path)


def test_futures_fail_when_workers_cannot_start_again(tmp_path, monkeypatch):
    folder = tmp_path / "gone"
    folder.mkdir()
    monkeypatch.chdir(folder)
    with slurmkit.dask_client(gpus_per_worker=2) as client:
        waiting = client.submit(time.sleep, 600)
        os.chdir(tmp_path)
        folder.rmdir()
        semaphores = kill_workers()
        for wait in (waiting.result, dask.array.ones(4).sum().compute, lambda: client.wait_for_workers(1)):
            with pytest.raises(slurmkit.WorkerStartError, match=r"lost its workers.*SIGKILL.*cannot be started again"):
                wait()
    assert semaphores and not any(map(Path.exists, semaphores)) and not os.listdir(tmp_path)


def test_futures_fail_when_the_scheduler_is_killed(tmp_path):
    with slurmkit.dask_client(gpus_per_worker=2) as client:
        waiting = client.submit(time.sleep, 600)
        program("scheduler").kill()
        with pytest.raises((CancelledError, slurmkit.WorkerStartError)):
            waiting.result(120)
        with pytest.raises(slurmkit.WorkerStartError, match="scheduler was killed"):
            client.submit(abs, -1).result(120)
    assert not os.listdir(tmp_path)


def test_futures_fail_when_a_program_lives_on_without_workers(monkeypatch):
    monkeypatch.setattr(client_module, "START_SECONDS", 1)
    with slurmkit.dask_client(gpus_per_worker=2) as client:
        worker = client.submit(os.getpid).result()
        (hung := program("workers")).suspend()
        try:
            os.kill(worker, signal.SIGKILL)
            with pytest.raises(slurmkit.WorkerStartError, match="none has been connected for 1 s"):
                client.submit(time.sleep, 600).result(120)
        finally:
            kill_workers()
        wait_until(lambda: is_gone(hung.pid))


@pytest.mark.parametrize("options", [{"gpus_per_worker": 3}, {"threads_per_worker": 0}, {"memory_per_worker": "10M"}])
def test_bad_arguments_are_refused_by_name(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))}="):
        slurmkit.dask_client(**options)


def test_a_scheduler_that_closes_with_a_late_worker_prints_no_traceback(capfd):
    with slurmkit.dask_client(max_workers=1) as client:
        scheduler = psutil.Process(client.run_on_scheduler(os.getpid))
        worker = psutil.Process(*client.run(os.getpid).values())
        # As for one that joins just after the scheduler has told the others to go.
        client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.stream_comms.clear())
        frozen = [worker, worker.parent()]
        for process in frozen:
            process.suspend()
        try:
            scheduler.terminate()
            wait_until(lambda: is_gone(scheduler.pid), 30)
            printed = capfd.readouterr().err
        finally:
            for process in frozen:
                process.resume()
    assert "CancelledError" not in printed
