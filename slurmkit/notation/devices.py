"""The variables that tell GPU runtimes which devices to use."""

TYPE_CHECKING = False  # ranks() loads this module
if TYPE_CHECKING:
    from collections.abc import Mapping

# Each with the value that hides every device. To Intel's runtime an empty mask means all, so its value names none.
NO_DEVICES = {
    "CUDA_VISIBLE_DEVICES": "",
    "ROCR_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "",
    "GPU_DEVICE_ORDINAL": "",
    "ZE_AFFINITY_MASK": "-1",
}
VISIBLE_DEVICES = tuple(NO_DEVICES)
OF_THE_NODE = VISIBLE_DEVICES[:2]  # these have the node's numbers, and the others count within them


def device_lists(environ: "Mapping[str, str]") -> dict[str, str]:
    """Return those of the variables that limit the devices."""
    lists = {name: environ[name].strip() for name in VISIBLE_DEVICES if name in environ}
    if lists.get("ZE_AFFINITY_MASK") in ("", "default"):
        del lists["ZE_AFFINITY_MASK"]
    return lists


def device_ids(text: str) -> list[str]:
    """Split a list of devices.

    Ids may be numbers, UUIDs or MIG names. As in CUDA, the list ends at one that is none, like -1 or NoDevFiles.
    """
    devices = []
    for item in map(str.strip, text.split(",")):
        if not (item[:1].isdigit() or item.startswith(("GPU-", "MIG-"))):
            break
        devices.append(item)
    return list(dict.fromkeys(devices))


def count_devices(text: str) -> int:
    return len(device_ids(text))
