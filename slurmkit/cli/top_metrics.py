"""A report of top as Prometheus metrics. What is unknown has no sample."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from datetime import datetime

from prometheus_client import CollectorRegistry, generate_latest, write_to_textfile
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from slurmkit.errors import BadValueError
from slurmkit.escaping import printable, quoted, without_surrogates
from slurmkit.usage.live.report import JobRow, TopReport

Sample = tuple[str, "dict[str, object]", "float | None"]  # a metric, its labels and its value

METRICS = {
    "top_timestamp_seconds": "When this report was made.",
    "top_complete": "0 if anything was hidden, unknown or unreachable.",
    "node_up": "0 if the node did not answer.",
    "node_cpus": "The node's Linux CPUs.",
    "node_busy_cpus": "The mean number of them that were busy.",
    "job_cpus": "The CPUs that the job holds on this node.",
    "job_busy_cpus": "The mean number of CPUs that it kept busy.",
    "job_memory_granted_bytes": "The memory that it was granted on this node.",
    "job_memory_used_bytes": "The memory in its cgroup, with mapped files and swap, and without other page cache.",
    "job_memory_peak_bytes": "The peak of its cgroup, less the page cache that it has now.",
    "job_memory_cache_bytes": "The page cache in its cgroup.",
    "job_memory_rss_bytes": "The sum of its processes' resident memory.",
    "job_gpus": "The GPUs that it holds on this node.",
    "job_gpu_utilization_ratio": "The part of the time in which this GPU ran a kernel.",
    "job_gpu_memory_used_bytes": "The memory that is in use on this GPU.",
    "job_gpu_memory_total_bytes": "The memory of this GPU.",
    "job_finding": "1 for each kind of finding that the job has.",
}


def _job_samples(row: JobRow) -> Iterator[Sample]:
    job: dict[str, object] = {"job_id": row.job_id or row.sluid, "job_name": row.name, "node": row.node}
    job |= {"user": row.user, "account": row.account, "partition": row.partition}
    yield "job_cpus", job, len(row.slurm_cpu_ids or row.cpus) or None
    yield "job_busy_cpus", job, row.busy_cpus
    yield "job_memory_granted_bytes", job, row.memory_bytes
    if row.anonymous_bytes is not None:
        held = row.anonymous_bytes, row.shared_bytes, row.mapped_bytes, row.swap_bytes
        yield "job_memory_used_bytes", job, sum(filter(None, held))
    yield "job_memory_peak_bytes", job, row.peak_memory_bytes
    yield "job_memory_cache_bytes", job, row.cache_bytes
    yield "job_memory_rss_bytes", job, row.rss_bytes
    yield "job_gpus", job, len(row.gpus) if row.state else None
    for gpu in row.gpus:
        labels = job | {"gpu": gpu.index, "uuid": gpu.uuid}
        if gpu.utilization_percent is not None:
            yield "job_gpu_utilization_ratio", labels, gpu.utilization_percent / 100
        yield "job_gpu_memory_used_bytes", labels, gpu.memory_used_bytes
        yield "job_gpu_memory_total_bytes", labels, gpu.memory_bytes
    for finding in row.findings:
        yield "job_finding", job | {"kind": finding.kind}, 1


def _samples(report: TopReport) -> Iterator[Sample]:
    yield "top_timestamp_seconds", {}, datetime.fromisoformat(report.timestamp).timestamp()
    yield "top_complete", {}, int(report.complete)
    for name in report.unreachable:
        yield "node_up", {"node": name}, 0
    for node in report.nodes:
        yield "node_up", {"node": node.node}, 1
        yield "node_cpus", {"node": node.node}, sum(len(core) for socket in node.sockets for core in socket)
        yield "node_busy_cpus", {"node": node.node}, round(sum(node.load.values()), 2) if node.load else None
    for row in report.jobs:
        yield from _job_samples(row)


class _Gauges(Collector):
    """The client's own Gauge would write to files wherever PROMETHEUS_MULTIPROC_DIR is set."""

    def __init__(self, report: TopReport) -> None:
        self.report = report

    def collect(self) -> Iterator[GaugeMetricFamily]:
        series: dict[str, dict[tuple[tuple[str, str], ...], float]] = {}
        for name, labels, value in _samples(self.report):
            if value is not None:
                texts = (
                    "" if label is None else printable(without_surrogates(str(label))) for label in labels.values()
                )
                series.setdefault(name, {})[tuple(zip(labels, texts))] = value
        for name, values in series.items():
            family = GaugeMetricFamily(f"slurmkit_{name}", METRICS[name])
            for pairs, number in values.items():
                family.add_sample(family.name, dict(pairs), number)
            yield family


def registry_of(report: TopReport) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_Gauges(report))
    return registry


def write_metrics(report: TopReport, path: str) -> None:
    """Write the metrics, to stdout if `path` is "-".

    A file is replaced in one step, so node_exporter never reads half of it.
    """
    if path == "-":
        sys.stdout.buffer.write(generate_latest(registry_of(report)))
        sys.stdout.buffer.flush()
    elif os.path.islink(path) or (os.path.exists(path) and not os.path.isfile(path)):
        raise BadValueError(f"will not replace {quoted(path)}, which is no plain file; give one, or no FILE for stdout")
    else:
        try:
            write_to_textfile(path, registry_of(report))
        except OSError as error:
            raise BadValueError(f"cannot write {quoted(path)}: {error.strerror}; check its directory") from None
