"""Parsl's HighThroughputExecutor, which carries messages between nodes. No other module knows of Parsl.

Its three parts run in three processes: `Engine` in the driver, the interchange beside it, and a manager for each
group. We use their sockets, keys and heartbeats, but decide ourselves which worker gets what, so that a group can be
released without a race and its tasks are known when it dies. tests/pool/test_htex.py holds the contract.
"""

from __future__ import annotations

import json
import logging
import multiprocessing
import os
import pickle
import queue
import sys
import threading
import time
import types
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import zmq
from parsl.executors.high_throughput import interchange, process_worker_pool
from parsl.executors.high_throughput.errors import CommandClientTimeoutError
from parsl.executors.high_throughput.executor import HighThroughputExecutor
from parsl.serialize import serialize

from slurmkit.host.interpreter import python_command
from slurmkit.pool.errors import WorkerStartError
from slurmkit.pool.process import allow_descriptors

HEARTBEAT_SECONDS = 10
SILENCE_SECONDS = 120  # only for a peer that hangs: one that dies closes its connection, which is seen at once
CONNECT_SECONDS = 20
CHECK_SECONDS = 1.0
POLL_MILLISECONDS = 100
MOST_GROUPS = 65_536


class Engine:
    def __init__(self, folder: Path, address: str) -> None:
        # Without an address, Parsl asks a web service for one. Usage reports are the DataFlowKernel's; we have none.
        htex: Any = HighThroughputExecutor(
            label="engine",
            address=address,
            encrypted=True,
            interchange_launch_cmd=python_command(__name__, "run_interchange", str(os.getpid())),
            heartbeat_period=HEARTBEAT_SECONDS,
            heartbeat_threshold=SILENCE_SECONDS,
            poll_period=POLL_MILLISECONDS,
        )
        self._htex = htex
        self._htex.run_dir, self._htex.run_id = str(folder), folder.name
        try:
            self._htex.start()
        except Exception as error:
            self.close()
            raise WorkerStartError(f"Parsl could not listen on {address}: {error}") from error
        # Or a send would wait for ever for an interchange that has died.
        self._htex.outgoing_q.zmq_socket.setsockopt(zmq.SNDTIMEO, CONNECT_SECONDS * 1000)
        for key in Path(self._htex.cert_dir).iterdir():
            key.chmod(0o600)
        self.contact = {"address": address, "port": self._htex.worker_port, "keys": str(self._htex.cert_dir)}

    def groups(self) -> dict[str, dict[str, Any]]:
        """Those that are connected, by name, each with the greeting that it gave to `serve_group`."""
        self._check()
        try:
            managers = self._htex.command_client.run("MANAGERS", timeout_s=SILENCE_SECONDS)
        except CommandClientTimeoutError:
            raise self._stopped() from None
        return {manager["manager"]: json.loads(manager["block_id"]) for manager in managers}

    def _check(self) -> None:
        if self._htex.interchange_proc.poll() is not None or self._htex.bad_state_is_set:
            raise self._stopped()

    def _stopped(self) -> WorkerStartError:
        why = self._htex.executor_exception or "it was killed, perhaps by a limit on this node, or it hangs"
        return WorkerStartError(f"Parsl's interchange, which connects the driver to its workers, has stopped: {why}")

    def send(self, group: str, message: bytes, on_answer: Callable[[bytes | None], None]) -> None:
        """`on_answer` gets None if the group had gone, and is not called if it goes while it has the message."""

        def on_done(future: Future[bytes | None]) -> None:
            if not future.exception():
                on_answer(future.result())

        self._check()
        try:
            self._htex.submit_payload({"group": group}, message).add_done_callback(on_done)
        except zmq.Again:
            raise self._stopped() from None

    def close(self) -> None:
        if hasattr(self._htex, "outgoing_q"):
            self._htex.outgoing_q.zmq_socket.setsockopt(zmq.LINGER, 0)  # or unsent tasks block the shutdown for ever
        self._htex.shutdown()


def _answer(task: dict[str, Any], answer: bytes | None) -> bytes:
    return pickle.dumps({"type": "result", "task_id": task["task_id"], "result": serialize(answer)})


class Interchange(interchange.Interchange):
    """Sends each task to the manager that it names, and notices at once when a manager or the driver dies."""

    driver_pid = 0
    next_check = 0.0

    def _reaches(self, manager: bytes, message: bytes) -> bool:
        self.manager_sock.setsockopt(zmq.ROUTER_MANDATORY, 1)
        try:
            self.manager_sock.send_multipart([manager, message])
        except zmq.ZMQError:
            self._ready_managers[manager]["last_heartbeat"] = 0
            return False
        finally:
            self.manager_sock.setsockopt(zmq.ROUTER_MANDATORY, 0)  # Parsl's own sends expect no errors
        return True

    def process_tasks_to_send(self, *_: Any) -> None:
        for task in self.get_tasks(len(self.pending_task_queue)):
            manager = task["context"]["group"].encode()
            if manager in self._ready_managers and self._reaches(manager, pickle.dumps([task])):
                self._ready_managers[manager]["tasks"].append(task["task_id"])
            else:
                self.results_outgoing.send(_answer(task, None))
        if time.monotonic() > self.next_check:
            self.next_check = time.monotonic() + CHECK_SECONDS
            is_orphan = os.getppid() != self.driver_pid
            for manager in self._ready_managers:
                self._reaches(manager, interchange.PKL_SHUTDOWN_CODE if is_orphan else interchange.PKL_HEARTBEAT_CODE)
            if is_orphan:
                time.sleep(CHECK_SECONDS)  # for those messages to leave
                os._exit(0)


def run_interchange(driver_pid: str) -> None:
    os.setsid()  # Ctrl-C is for the driver to handle
    allow_descriptors(MOST_GROUPS)
    Interchange.driver_pid = int(driver_pid)
    Interchange(**pickle.load(sys.stdin.buffer) | {"logging_level": logging.WARNING}).start()


def _monitor_connections(context: Any) -> queue.SimpleQueue[zmq.Socket[bytes]]:
    """For each connection that is made from now on, a socket that gets a message when it closes."""
    monitors: queue.SimpleQueue[zmq.Socket[bytes]] = queue.SimpleQueue()
    unmonitored = context.socket

    def socket(kind: int) -> Any:
        made = unmonitored(kind)
        if kind == zmq.DEALER:
            made.setsockopt(zmq.RCVTIMEO, SILENCE_SECONDS * 1000)  # Parsl waits for its first answer without a limit
            monitors.put(made.get_monitor_socket(zmq.EVENT_DISCONNECTED))
        return made

    context.socket = socket
    return monitors


def serve_group(
    contact: dict[str, Any], name: str, workers: int, greet: Callable[[], object], answer: Callable[[bytes], bytes]
) -> None:
    """Answer the driver's messages, `workers` at a time, until it has gone. ConnectionError if it never speaks."""
    # Parsl's own workers are processes that each import all of Parsl. Ours only pass messages on, so threads will do.
    process_worker_pool.SpawnContext = types.SimpleNamespace(  # type: ignore[attr-defined, assignment]
        Manager=lambda: types.SimpleNamespace(dict=dict, Queue=queue.Queue),
        Queue=queue.Queue,
        Value=lambda _, value: types.SimpleNamespace(value=value),
        cpu_count=multiprocessing.cpu_count,
    )
    manager = process_worker_pool.Manager(
        addresses=contact["address"],
        port=contact["port"],
        cert_dir=contact["keys"],
        address_probe_timeout=CONNECT_SECONDS,
        uid=f"{name} probe",
        block_id=json.dumps(greet()),
        cores_per_worker=1,
        mem_per_worker=None,
        max_workers_per_node=workers,
        prefetch_capacity=0,
        heartbeat_period=HEARTBEAT_SECONDS,
        heartbeat_threshold=SILENCE_SECONDS,
        poll_period=POLL_MILLISECONDS,
        cpu_affinity="none",
        available_accelerators=(),
        drain_period=None,
        log_config=None,
    )
    # The interchange ignores a second connection under a name until it has seen the first, Parsl's probe, close.
    manager.uid = name
    monitors = _monitor_connections(manager.zmq_context)
    ended: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
    connected = threading.Event()

    def relay(_: threading.Event) -> None:
        while True:
            task = manager.pending_task_queue.get()
            manager.pending_result_queue.put(_answer(task, answer(task.pop("buffer"))))

    def until_disconnected(_: threading.Event) -> None:
        # ZeroMQ would connect again, but a message may have been lost. Ending gets our tasks run again.
        monitors.get().recv_multipart()

    def watch(part: Callable[[threading.Event], None]) -> None:
        try:
            part(connected)
            ended.put(None)
        except BaseException as error:  # a group that has lost a thread would keep its task for ever
            ended.put(error)

    for part in (manager.interchange_communicator, manager.ferry_result, until_disconnected, *[relay] * workers):
        threading.Thread(target=watch, args=(part,), daemon=True).start()
    if error := ended.get():
        raise error
