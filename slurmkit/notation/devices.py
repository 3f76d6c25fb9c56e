"""The variables that tell GPU runtimes which devices to use."""

VISIBLE_DEVICES = (
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
    "GPU_DEVICE_ORDINAL",
)


def count_devices(text: str) -> int:
    """Ids may be numbers, UUIDs or MIG names. As in CUDA, the list ends at one that is none, like -1 or NoDevFiles."""
    devices = set()
    for item in map(str.strip, text.split(",")):
        if not (item[:1].isdigit() or item.startswith(("GPU-", "MIG-"))):
            break
        devices.add(item)
    return len(devices)
