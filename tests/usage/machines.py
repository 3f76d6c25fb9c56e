"""Made-up machines and jobs, for what the lab cannot be: other layouts, 256 CPUs, exact amounts of load."""

from datetime import datetime, timezone

from slurmkit.host.topology import in_slurm_order
from slurmkit.model.job import Job, NodeLayout
from slurmkit.usage.live.measurements import JobUsage, NodeUsage, ProcessUsage

LONG_AGO = datetime(2020, 1, 1, tzinfo=timezone.utc)


def two_sockets(cpus):
    """CPUs n and n + cpus/2 share a core."""
    return [[[core, core + cpus // 2] for core in range(first, first + cpus // 4)] for first in (0, cpus // 4)]


def topology_files(sockets):
    files = {"/sys/devices/system/cpu/online": f"0-{len(in_slurm_order(sockets)) - 1}\n"}
    for number, cores in enumerate(sockets):
        for core in cores:
            for cpu in core:
                folder = f"/sys/devices/system/cpu/cpu{cpu}/topology"
                files[f"{folder}/physical_package_id"] = f"{number}\n"
                files[f"{folder}/thread_siblings_list"] = ",".join(map(str, core)) + "\n"
    return files


def stat_line(pid, name, parent=1, ticks=0, children_ticks=0, start=5):
    fields = dict.fromkeys(range(3, 53), 0) | {3: "S", 4: parent, 14: ticks, 16: children_ticks, 20: 1, 22: start}
    return f"{pid} ({name}) {' '.join(map(str, fields.values()))}\n"


def job(job_id=7, nodes=("n1",), slurm_ids=(0, 1, 2, 3), name="job", state="RUNNING", **more):
    layout = dict.fromkeys(nodes, NodeLayout(tuple(slurm_ids), 2**30, ""))
    times = {"submit_time": LONG_AGO, "start_time": LONG_AGO, "end_time": None, "time_limit": None} | more
    return Job(job_id, name, "user1", 1000, state, None, "batch", nodes, 4, nodes[0], layout=layout, **times)


def process(pid=50, name="solver", step="batch", cpus=(0,), busy=1.0):
    return ProcessUsage(pid, step, name, 1000, "R", len(cpus), list(cpus), busy, 60.0, 3 * 2**28)


def working(job_id=7, node="n1", processes=None, **more):
    processes = processes or [process()]
    pids = [(p.pid, p.step) for p in processes]
    return JobUsage(node, job_id, pids=pids, processes=processes, **{"busy_cpus": 1.0, "runnable_threads": 1} | more)


def usage(*jobs, cpus=16, load=()):
    since = datetime(2021, 1, 1, tzinfo=timezone.utc).timestamp()
    load = list((dict.fromkeys(range(cpus), 0.0) | dict(load)).items())
    return NodeUsage("n1", ["n1"], 10.0, since, two_sockets(cpus), load, list(jobs), [], True, True, [])


def large_node():
    """(usage, jobs) of a node with 256 CPUs and eight jobs."""
    order, jobs, used, load = in_slurm_order(two_sockets(256)), [], [], {}
    for number, (size, busy) in enumerate([(64, 1), (32, 0.6), (16, 0), (16, 1), (48, 0.3), (8, 1), (32, 0.9), (2, 1)]):
        first = sum(len(j.layout["n1"].slurm_cpu_ids) for j in jobs)
        cpus = sorted(order[first : first + size])
        jobs.append(job(4100 + number, slurm_ids=range(first, first + size), name=f"case-{number}"))
        processes = [process(9000 + number, step="0", cpus=cpus, busy=size * busy)]
        counts = {"busy_cpus": size * busy, "runnable_threads": 256 if size == 8 else int(size * busy)}
        used.append(working(4100 + number, processes=processes, cpuset=cpus, step_cpusets=[("0", cpus)], **counts))
        load |= dict.fromkeys(cpus, busy)
    return usage(*used, cpus=256, load=load), jobs
