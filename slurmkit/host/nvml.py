"""What NVIDIA's GPUs are doing, through NVML. Without the `gpu` extra or the driver there are none."""

from __future__ import annotations

import contextlib
import importlib.util
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

SHORTEST_READING_SECONDS = 1 / 6  # one reading of a GPU's use covers from this to a second, by the model


class GpuUse(NamedTuple):
    minor: int  # the N of /dev/nvidiaN
    uuid: str | None
    name: str | None
    utilization_percent: float | None
    memory_used_bytes: int | None
    memory_bytes: int | None
    pids: list[int]
    is_split: bool = False  # into MIG instances


def is_installed() -> bool:
    return importlib.util.find_spec("pynvml") is not None


def _answer(question: Callable[..., Any], *arguments: object) -> Any:
    """Ask NVML. None where this GPU or driver does not support the question."""
    import pynvml

    try:
        return question(*arguments)
    except pynvml.NVMLError:
        return None


def _devices() -> Iterator[tuple[int, Any]]:
    """Yield each GPU's minor number and handle."""
    import pynvml

    for index in range(_answer(pynvml.nvmlDeviceGetCount) or 0):
        if (device := _answer(pynvml.nvmlDeviceGetHandleByIndex, index)) is not None:
            minor = _answer(pynvml.nvmlDeviceGetMinorNumber, device)
            yield index if minor is None else minor, device


def _memory(device: Any) -> Any:
    """Version 1 of the structure, which is all that older drivers have, counts the driver's reserve as used."""
    import pynvml

    version = getattr(pynvml, "nvmlMemory_v2", None)
    exact = version and _answer(pynvml.nvmlDeviceGetMemoryInfo, device, version)
    return exact or _answer(pynvml.nvmlDeviceGetMemoryInfo, device)


def read_utilization() -> dict[int, float]:
    """Read how busy each GPU is, in percent, by minor number. Only for a caller that is inside `gpu_reader`."""
    import pynvml

    rates = ((minor, _answer(pynvml.nvmlDeviceGetUtilizationRates, device)) for minor, device in _devices())
    return {minor: rate.gpu for minor, rate in rates if rate}


def _read_gpus() -> list[GpuUse]:
    import pynvml

    gpus, percents = [], read_utilization()
    for minor, device in _devices():
        uuid, name = (_answer(question, device) for question in (pynvml.nvmlDeviceGetUUID, pynvml.nvmlDeviceGetName))
        memory = _memory(device)
        mig_modes = _answer(pynvml.nvmlDeviceGetMigMode, device)  # now, and after a reset
        use = GpuUse(
            minor=minor,
            uuid=uuid and os.fsdecode(uuid),  # older releases of the binding give bytes
            name=name and os.fsdecode(name),
            utilization_percent=percents.get(minor),
            memory_used_bytes=memory.used if memory else None,
            memory_bytes=memory.total if memory else None,
            pids=[process.pid for process in _answer(pynvml.nvmlDeviceGetComputeRunningProcesses, device) or ()],
            is_split=bool(mig_modes and mig_modes[0]),
        )
        gpus.append(use)
    return gpus


@contextlib.contextmanager
def gpu_reader() -> Iterator[Callable[[], list[GpuUse]]]:
    """A function that reads the GPUs that this process may open, in NVML's order."""
    if not is_installed():
        yield list
        return
    import pynvml

    _answer(pynvml.nvmlInit)  # if this fails, so does each question
    try:
        yield _read_gpus
    finally:
        _answer(pynvml.nvmlShutdown)
