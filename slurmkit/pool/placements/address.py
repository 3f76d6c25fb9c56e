"""The one address on which the driver listens for its workers. Nothing is sent to find it."""

from __future__ import annotations

import ipaddress
import socket
from contextlib import suppress

import psutil

from slurmkit.errors import BadValueError, SlurmCommandError
from slurmkit.escaping import quoted
from slurmkit.slurm.controller import connect

NODES_TRIED = 3


def _resolve(name: str) -> list[str]:
    """Look up a name's addresses, IPv4 first."""
    try:
        found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return [str(entry[4][0]) for entry in sorted(found, key=lambda entry: entry[0] != socket.AF_INET)]


def _socket_for(address: str) -> socket.socket:
    return socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM)


def _is_ours(address: str) -> bool:
    with suppress(OSError), _socket_for(address) as probe:
        probe.bind((address, 0))
        return not ipaddress.ip_address(address).is_unspecified
    return False


def source_towards(address: str) -> str | None:
    with suppress(OSError), _socket_for(address) as probe:
        probe.connect((address, 1))  # for UDP this only looks up the route
        return str(probe.getsockname()[0])
    return None


def given_address(name: str) -> str:
    """Return this machine's address for an interface such as ib0, a host name or an IP address."""
    interfaces = psutil.net_if_addrs()
    of_interface = [entry.address for entry in interfaces.get(name, ()) if entry.family == socket.AF_INET]
    for address in of_interface or _resolve(name):
        if _is_ours(address):
            return address
    raise BadValueError(
        f"address={quoted(name)} is not an address of this machine, so workers could not reach the driver there; "
        f"give one, or one of the interfaces {', '.join(sorted(interfaces))}"
    )


def default_address(nodes: list[str]) -> str:
    """Choose the address to listen on.

    Our end of the route to `nodes`, or to any node if there are none: a login node's name is often its outside.
    """
    with suppress(SlurmCommandError):
        wanted = nodes[-NODES_TRIED:]
        known = connect().nodes()
        for node in [node for node in known if not wanted or node.name in wanted][:NODES_TRIED]:
            for address in _resolve(node.address):
                if not ipaddress.ip_address(address).is_loopback and (source := source_towards(address)):
                    return source
    ours = filter(_is_ours, _resolve(socket.gethostname()))
    return min(ours, key=lambda address: ipaddress.ip_address(address).is_loopback, default="127.0.0.1")
