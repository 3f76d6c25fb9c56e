"""What a task asks of the pool, as `Executor.options` and a line of `slurmkit run` give it."""

from __future__ import annotations

from typing import NamedTuple

from slurmkit.errors import BadValueError
from slurmkit.escaping import quoted
from slurmkit.notation.arguments import checked_count
from slurmkit.notation.sizes import format_bytes, parse_bytes
from slurmkit.pool.options import checked_gpus, checked_timeout
from slurmkit.pool.wire.messages import class_name


class Size(NamedTuple):
    """What a task or a worker gets, or what a node has."""

    cpus: int = 1
    memory_bytes: int | None = None  # None leaves it to be learned
    gpus: float | None = None  # None sees all of the node's, and holds none

    def __str__(self) -> str:
        cpus = f"{self.cpus} CPU{'s' * (self.cpus != 1)}"
        memory = [f"{format_bytes(self.memory_bytes)} of memory"] if self.memory_bytes else []
        gpus = [f"{self.gpus:g} GPU{'s' * (self.gpus != 1)}"] if self.gpus else []
        *others, last = cpus, *memory, *gpus
        return f"{', '.join(others)} and {last}" if others else last

    def holds(self, size: Size) -> bool:
        """Tell whether a node with this much could run a task of that size. Its memory may be unknown."""
        has_memory = not self.memory_bytes or (size.memory_bytes or 0) <= self.memory_bytes
        return size.cpus <= self.cpus and has_memory and (size.gpus or 0) <= (self.gpus or 0)


class Request(NamedTuple):
    """None stands for what the pool was made with."""

    size: Size | None = None
    timeout_seconds: float | None = None
    retries: int | None = None
    retry_on: frozenset[str] = frozenset()  # classes of exception, by `class_name`

    def changed(
        self,
        worker: Size,
        *,
        cpus: object = None,
        memory: object = None,
        gpus: object = None,
        timeout: object = None,
        retries: object = None,
        retry_on: object = None,
    ) -> Request:
        """Check the arguments of `options`, and apply those that are given. `worker` is the pool's own size."""
        size = self.size or worker
        if cpus is not None:
            size = size._replace(cpus=checked_count(cpus, "cpus", 1))
        if memory is not None:
            size = size._replace(memory_bytes=parse_bytes(memory, "memory"))
        if gpus is not None:
            size = size._replace(gpus=checked_gpus(gpus, "gpus"))
        return Request(
            self.size if (cpus, memory, gpus) == (None, None, None) else size,
            checked_timeout(timeout, "timeout") or self.timeout_seconds,
            self.retries if retries is None else checked_count(retries, "retries", 0),
            self.retry_on if retry_on is None else _class_names(retry_on),
        )


NO_REQUEST = Request()


def _class_names(retry_on: object) -> frozenset[str]:
    classes = retry_on if isinstance(retry_on, (tuple, list, set)) else [retry_on]
    if not all(isinstance(each, type) and issubclass(each, BaseException) for each in classes):
        raise BadValueError(
            f"retry_on={quoted(retry_on)} must be a class of exception or a tuple of them, such as (OSError, KeyError)"
        )
    return frozenset(map(class_name, classes))  # type: ignore[arg-type]


def why_too_large(size: Size, nodes: list[Size], whose: str, fix: str) -> str:
    """Name the part of a request that none of the nodes could hold. Empty if one could."""
    if not nodes or any(node.holds(size) for node in nodes):
        return ""
    cpus, gpus = max(node.cpus for node in nodes), max(node.gpus or 0 for node in nodes)
    memory_bytes = max(node.memory_bytes or 0 for node in nodes)
    if size.cpus > cpus:
        return f"cpus={size.cpus} cannot be met: {whose} has at most {Size(cpus)}. {fix.format('-c')}"
    if (size.gpus or 0) > gpus:
        has = f"at most {gpus:g}" if gpus else "no GPU"
        return f"gpus={size.gpus:g} cannot be met: {whose} has {has}. {fix.format('--gres=gpu:N')}"
    if (size.memory_bytes or 0) > memory_bytes and all(node.memory_bytes for node in nodes):
        asked, has = format_bytes(size.memory_bytes or 0), format_bytes(memory_bytes)
        return f"memory={asked} cannot be met: {whose} has at most {has}. {fix.format('--mem')}"
    return f"a task of {size} cannot be placed, as no one node has all of that. Lower one of cpus, memory and gpus"
