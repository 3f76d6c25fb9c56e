"""The lines of slurm.conf. `ranks()` reads them too, so nothing here imports `re`."""

from slurmkit.notation.hostlist import find_in_hostlist, first_in_hostlist

DEEPEST_INCLUDE = 16
USUAL_DIRECTORIES = ("/etc/slurm", "/etc/slurm-llnl", "/usr/local/etc", "/run/slurm/conf")


def conf_lines(text: str) -> list[str]:
    """Split a file into lines without comments, and with continued lines joined."""
    lines = text.split("\n")
    if "#" in text:
        lines = [line.replace("\\#", "\0").partition("#")[0].replace("\0", "\\#") for line in lines]
    if "\\" in text:
        lines = "\n".join(line.rstrip() for line in lines).replace("\\\n", "").split("\n")
    return list(filter(None, map(str.strip, lines)))


def node_address(text: str, node: str) -> "str | None":
    """Return a node's NodeAddr, or else its NodeHostname. None if `text` gives it neither."""
    lowered = text.lower()
    if "nodeaddr" not in lowered and "nodehostname" not in lowered:
        return None
    for line in [line for line in conf_lines(text) if node in line or "[" in line]:
        if line[:8].lower() != "nodename":
            continue
        words = " ".join(line.replace('"', "").split()).replace(" =", "=").replace("= ", "=").split()
        values = {key.lower(): value for key, _, value in (word.partition("=") for word in words)}
        try:
            position, _ = find_in_hostlist(values.get("nodename", ""), node)
            if position is not None:
                addresses = first_in_hostlist(values.get("nodeaddr") or values.get("nodehostname", ""), position + 1)
                return addresses[-1] if addresses else None  # several nodes on one machine may share an address
        except ValueError:
            continue
    return None
