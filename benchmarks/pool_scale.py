"""How busy the pool keeps thousands of workers: python -m benchmarks.pool_scale

The driver, dask's scheduler and each agent's TLS connection are real. The workers are timers in two other processes,
since this machine could not hold so many. They share its CPUs with the driver, which on a cluster they would not.
"""

import asyncio
import json
import math
import pickle
import subprocess
import sys
import time
from unittest import mock

import psutil

from benchmarks.spread import spread
from slurmkit.host.interpreter import python_command
from slurmkit.pool.agent.spawn import allow_descriptors
from slurmkit.pool.driver import pool as driver
from slurmkit.pool.options import Options
from slurmkit.pool.placements.remote import Remote
from slurmkit.pool.transport.agent import DriverConnection
from slurmkit.pool.transport.dask_setup import Contact, load_dask
from slurmkit.pool.wire.messages import Greeting, Reply, Results, Run

# Agents, the workers of each, and the seconds of a task. A worker job is an agent with one worker.
CASES = [(1000, 1, 1.0), (20, 50, 1.0), (1000, 1, 0.1), (4000, 1, 1.0), (100, 100, 1.0), (200, 128, 1.0)]
WORK_SECONDS, ROUNDS, PROCESSES = 30, 3, 2
CONNECTIONS_A_SECOND = 25


async def simulate_agent(contact, security, name, workers, task_seconds):
    connection = DriverConnection(contact, name)

    def on_order(order):
        if isinstance(order, Run):
            count = sum(len(calls.pages) for calls in order.calls)
            values = [(None, pickle.dumps([None] * count))]
            results = Results(count, values, {}, {}, [], count, True, count * task_seconds, 0.0, True)
            reply = Reply(order.worker, b"", b"", [], [results])
            asyncio.get_running_loop().call_later(results.seconds, connection.send, reply)

    await connection.serve(security, lambda: Greeting(name, workers, workers, 0.0, None, "", 0), on_order)


def simulate_agents(settings):
    contact, names, workers, task_seconds = json.loads(settings)
    contact = Contact(*contact)
    security = load_dask(contact)
    allow_descriptors(len(names))

    async def serve(turn, name):
        await asyncio.sleep(turn / CONNECTIONS_A_SECOND)
        await simulate_agent(contact, security, name, workers, task_seconds)

    async def serve_all():
        await asyncio.gather(*(serve(turn, name) for turn, name in enumerate(names)))

    asyncio.run(serve_all())


class Simulated(Remote):
    def __init__(self, case, listener):
        super().__init__(Options(address="127.0.0.1"), listener, case[0] * case[1], [], 1, {})
        names = [f"agent{number}" for number in range(case[0])]
        settings = [json.dumps([self._transport.contact, names[n::PROCESSES], *case[1:]]) for n in range(PROCESSES)]
        self.processes = [
            subprocess.Popen(python_command("benchmarks.pool_scale", "simulate_agents", each)) for each in settings
        ]

    def label(self, name, node):
        return name

    def on_connected(self, group, greeting):
        pass

    def warn_tasks(self, number, steps_have_it):
        pass

    def rescale(self, waiting, closing):
        self.find_quiet()

    def on_no_workers(self, group, cause):
        raise AssertionError(cause)

    def end_workers(self):
        for process in self.processes:
            process.kill()
            process.wait()
        return True


def measure(pool, scheduler, workers, task_seconds):
    """The workers' busy share from the first submit to the last result, and the CPUs of driver and scheduler."""
    tasks, processes = workers * math.ceil(WORK_SECONDS / task_seconds), (psutil.Process(), scheduler)
    began, before = time.perf_counter(), [sum(process.cpu_times()[:2]) for process in processes]
    for future in [pool.submit(time.sleep, (task_seconds,), {}) for _ in range(tasks)]:
        future.result()
    seconds = time.perf_counter() - began
    cpus = [(sum(process.cpu_times()[:2]) - used) / seconds for process, used in zip(processes, before)]
    return tasks * task_seconds / (workers * seconds), tasks / seconds, *cpus


def run(case):
    agents, workers, task_seconds = case
    with mock.patch.object(driver, "_place", lambda where, job, options, listener: Simulated(case, listener)):
        pool = driver.Pool("jobs", Options(), progress=False)
    dispatcher = pool._dispatcher
    placement = dispatcher._placement
    try:
        while len(placement.groups) < agents:
            assert all(process.poll() is None for process in placement.processes) and not dispatcher.error
            time.sleep(0.1)
        scheduler = psutil.Process(placement._transport.process.pid)
        rounds = [measure(pool, scheduler, agents * workers, task_seconds) for _ in range(ROUNDS)]
    finally:
        dispatcher.abort()
        dispatcher.wait()
    busy, rate, *cpus = zip(*rounds)
    print(f"{agents} agents of {workers} workers, tasks of {task_seconds} s: {spread(busy, '.1%')} busy")
    print(f"  {spread(rate, ',.0f')} tasks a second; CPUs of the driver {spread(cpus[0])}, of dask {spread(cpus[1])}")


if __name__ == "__main__":
    for case in [CASES[int(number)] for number in sys.argv[1:]] or CASES:
        run(case)
