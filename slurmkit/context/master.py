"""The address and the port at which ranks meet. Each rank works them out alone, and all get the same."""

import os

from slurmkit.context import NONE, Place, Variables, het_suffixes, job_id_in
from slurmkit.context.layout import SRUN, Layout
from slurmkit.notation import whole_number
from slurmkit.notation.slurm_conf import DEEPEST_INCLUDE, USUAL_DIRECTORIES, conf_lines, node_address

LOOPBACK = "127.0.0.1"
LAST_PORT = 65535
# Both lie above the usual MpiParams ports, and below torchrun's and those that Linux gives to outgoing connections.
# Their sizes are primes, so that evenly spaced numbers stay apart.
_BY_SRUNS_PORT = range(13000, 13000 + 7993)
_BY_IDS = range(21000, 21000 + 8389)
# Neighbouring jobs and runs land far apart, which leaves room for each one's steps.
_JOB_STRIDE, _RESTART_STRIDE = 5184, 4524
SPARE_PORTS = 8


def _conf_text(place: Place, path: str, depth: int = 0) -> str:
    """Read slurm.conf and the files that it includes."""
    text = place.host.read(path)
    if depth > DEEPEST_INCLUDE or "include" not in (lowered := text.lower()):
        return text
    cluster = "".join(lowered.partition("clustername=")[2].split(maxsplit=1)[:1])
    names = [line[8:].strip().replace("%c", cluster) for line in conf_lines(text) if line[:7].lower() == "include"]
    included = (_conf_text(place, os.path.join(os.path.dirname(path), name), depth + 1) for name in names)
    return "\n".join([text, *included])


def _resolves_to(name: str, address: str) -> bool:
    import _socket  # `socket` takes longer to import than all of ranks()

    try:
        return _socket.gethostbyname(name.encode()) == address  # type: ignore[arg-type]
    except (OSError, UnicodeError):
        return False


def master_address(place: Place, node: str) -> str:
    """Return the address by which Slurm reaches a node, since its NodeName need not be a host name."""
    if place.context == NONE:
        return LOOPBACK
    paths = [place.own.text("SLURM_CONF"), *(f"{directory}/slurm.conf" for directory in USUAL_DIRECTORIES)]
    text = next(filter(None, (_conf_text(place, path) for path in paths if path)), "")
    address = node_address(text, node) or node
    return node if address.startswith("127.") and _resolves_to(node, address) else address


def try_port(port: int) -> "int | None":
    """Return `port` if a program could listen on it now. For 0, return a free one."""
    import _socket

    try:
        probe = _socket.socket()
    except OSError:
        return None
    try:
        probe.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
        probe.bind(("", port))
        return int(probe.getsockname()[1])
    except OSError:
        return None
    finally:
        probe.close()


def _reserved_port(text: str) -> "int | None":
    """Choose from SLURM_STEP_RESV_PORTS. Cray's MPI takes the first, and later ones may be another component's."""
    first, _, last = text.partition(",")[0].partition("-")
    port = whole_number(first)
    return min(port + 1, whole_number(last) or port) if port and port < LAST_PORT else None


def whole_job_id(variables: Variables) -> int:
    """Return the id that all components of a heterogeneous job share, which on Slurm 20.11 SLURM_JOB_ID need not be."""
    return (variables.number("SLURM_JOB_ID_HET_GROUP_0") if het_suffixes(variables) else job_id_in(variables)) or 0


def master_port(place: Place, layout: Layout, world_size: int) -> int:
    job = place.job
    if layout.launcher == SRUN:
        if reserved := _reserved_port(job.text("SLURM_STEP_RESV_PORTS")):
            return reserved
        # No two sruns on a machine hold one port. A step on several nodes may be heterogeneous, with one for each part.
        if layout.nodes == 1 and (sruns := job.number("SLURM_SRUN_COMM_PORT")):
            return _BY_SRUNS_PORT[sruns % len(_BY_SRUNS_PORT)]
    elif world_size == 1 and (free := try_port(0)):
        return free
    job_id, restarts = whole_job_id(job), job.number("SLURM_RESTART_COUNT", least=0) or 0
    return _BY_IDS[(job_id * _JOB_STRIDE + restarts * _RESTART_STRIDE + layout.serial) % len(_BY_IDS)]


def spare_ports(port: int) -> list[int]:
    """List the ports to try if `port` is taken."""
    return [_BY_IDS[(port + number * 997) % len(_BY_IDS)] for number in range(1, SPARE_PORTS)]
