"""Having the ranks meet once before their program starts, so that one which is missing is named and nobody hangs.

Rank 0 listens on the master's port and speaks first, so no rank sends anything to another program's server.
"""

from __future__ import annotations

import asyncio
import itertools
import json
import os
import resource
import socket
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from slurmkit.context.master import spare_ports
from slurmkit.errors import SlurmkitError
from slurmkit.notation.cpulist import format_cpu_list
from slurmkit.notation.hostlist import expand_hostlist
from slurmkit.sizing.ranks import Launch

GREETING_SECONDS = 5.0
LONGEST_PAUSE_SECONDS = 1.0
MOST_NAMED = 10
_NOT_A_RANK = (OSError, ValueError, TypeError, asyncio.TimeoutError)


class RankCheckError(SlurmkitError):
    """The ranks did not all meet."""


class Arrival(NamedTuple):
    """What a rank tells rank 0 about itself."""

    rank: int
    world_size: int
    local_world_size: int
    node: str


def find_conflict(arrival: Arrival, arrived: dict[int, Arrival]) -> str | None:
    """Say why a rank cannot be one of those that have arrived, the first of which is rank 0."""
    if other := arrived.get(arrival.rank):
        return f"rank {arrival.rank} is both on {other.node} and on {arrival.node}. Do not export RANK before srun"
    if arrival.world_size != arrived[0].world_size or not 0 < arrival.rank < arrival.world_size:
        return (
            f"rank {arrival.rank} on {arrival.node} counts {arrival.world_size} ranks, and rank 0 counts "
            f"{arrived[0].world_size}. Give them all the same WORLD_SIZE, or none"
        )
    return None


def describe_missing(arrived: dict[int, Arrival], nodes: Sequence[str]) -> str:
    """Name the ranks that have not arrived, and those of `nodes` from which too few have."""
    missing = [rank for rank in range(arrived[0].world_size) if rank not in arrived]
    seen = Counter(one.node for one in arrived.values())
    expected = dict.fromkeys(nodes, 1) | {one.node: one.local_world_size for one in arrived.values()}
    short = [node for node, count in expected.items() if seen[node] < count]
    runs = format_cpu_list(missing).split(",")
    ranks = f"rank {missing[0]}" if len(missing) == 1 else f"ranks {_some(runs)}"
    return f"{ranks} on {_some(short)}" if short else ranks


def _some(names: list[str]) -> str:
    more = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
    return ", ".join(names[:MOST_NAMED]) + more


class _Meeting:
    def __init__(self, launch: Launch, seconds: float) -> None:
        ranks = launch.ranks
        self.launch, self.seconds = launch, seconds
        self.me = Arrival(ranks.rank, ranks.world_size, ranks.local_world_size, launch.layout.node)
        is_ours = "master_port" not in launch.given
        self.ports = [ranks.master_port, *(spare_ports(ranks.master_port) if is_ours else ())]
        # With a port of the user's, ranks of several jobs may be meant to meet.
        self.greeting = f"slurmkit ranks {launch.name if is_ours else ''}\n".encode(errors="replace")

    def _listen(self) -> socket.socket:
        family = socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET
        for port in self.ports:
            with suppress(OSError, OverflowError):
                return socket.create_server(("", port), family=family, dualstack_ipv6=family == socket.AF_INET6)
        raise RankCheckError(f"rank 0 cannot listen on port {self.ports[0]} of {self.me.node}. Set another MASTER_PORT")

    async def host(self) -> int:
        """Wait as rank 0 for the others, and tell them the outcome. Returns the port."""
        arrived, writers = {0: self.me}, list[asyncio.StreamWriter]()
        outcome: asyncio.Future[str] = asyncio.get_running_loop().create_future()

        async def receive(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            writers.append(writer)
            writer.write(self.greeting)
            with suppress(*_NOT_A_RANK, asyncio.CancelledError):
                rank, size, local_size, node = json.loads(await reader.readline())
                arrival = Arrival(int(rank), int(size), int(local_size), str(node))
                problem = find_conflict(arrival, arrived)
                arrived.setdefault(arrival.rank, arrival)
                if not outcome.done() and (problem or len(arrived) == self.me.world_size):
                    outcome.set_result(problem or "")
                with suppress(OSError):
                    await reader.read()
                if not outcome.done():
                    outcome.set_result(f"rank {rank} on {node} went away while it waited for the other ranks")

        listener = self._listen()
        port = int(listener.getsockname()[1])
        server = await asyncio.start_server(receive, sock=listener, backlog=self.me.world_size)
        try:
            problem = await asyncio.wait_for(outcome, self.seconds)
        except asyncio.TimeoutError:
            missing = describe_missing(arrived, expand_hostlist(self.launch.layout.hostlist))
            problem = (
                f"{missing} did not reach rank 0 at {self.launch.ranks.master_addr}:{port} in {self.seconds:g} s. "
                "Look in that node's output for the cause"
            )
        server.close()  # first, so that no rank's program finds this server in place of its own
        for writer in writers:
            writer.write(f"{json.dumps(problem)}\n".encode())
            writer.close()
        await asyncio.gather(*(writer.wait_closed() for writer in writers), return_exceptions=True)
        if problem:
            raise RankCheckError(problem)
        return port

    async def _connect(self, port: int) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        reader, writer = await asyncio.open_connection(self.launch.ranks.master_addr, port)
        try:
            if await reader.readline() != self.greeting:
                raise ConnectionError("another program is on that port")
        except BaseException:
            writer.close()
            raise
        return reader, writer

    async def _find_host(self) -> tuple[int, asyncio.StreamReader, asyncio.StreamWriter]:
        clock = asyncio.get_running_loop().time
        began, cause = clock(), ""
        for port in itertools.cycle(self.ports):
            if (left := began + self.seconds - clock()) <= 0:
                break
            try:
                return port, *await asyncio.wait_for(self._connect(port), min(left, GREETING_SECONDS))
            except _NOT_A_RANK as error:
                cause = _cause(error) if port == self.ports[0] else cause
            if port == self.ports[-1]:
                await asyncio.sleep(min(0.02 + (clock() - began) / 4, LONGEST_PAUSE_SECONDS))
        ranks, layout = self.launch.ranks, self.launch.layout
        node = "" if "master_addr" in self.launch.given else f" on {layout.master}"
        raise RankCheckError(
            f"rank {ranks.rank} on {layout.node} did not reach rank 0{node} at {ranks.master_addr}:{ranks.master_port} "
            f"in {self.seconds:g} s: {cause}. If rank 0 runs, set MASTER_ADDR to an address that this node can reach"
        )

    async def join(self) -> int:
        """Report to rank 0, and wait for its word. Returns the port."""
        port, reader, writer = await self._find_host()
        writer.write(f"{json.dumps(self.me)}\n".encode())
        try:
            problem = json.loads(await asyncio.wait_for(reader.readline(), self.seconds + GREETING_SECONDS))
        except _NOT_A_RANK:
            problem = f"rank 0 at {self.launch.ranks.master_addr} went away while it waited for the other ranks"
        finally:
            writer.close()
        if problem:
            raise RankCheckError(str(problem))
        return port


def _cause(error: Exception) -> str:
    if isinstance(error, socket.gaierror):
        return "that name does not resolve here"
    return os.strerror(error.errno) if isinstance(error, OSError) and error.errno else str(error) or "no answer"


def check_ranks(launch: Launch, seconds: float) -> int:
    """Wait until every rank has reached rank 0. Returns the port on which they met, which is free again."""
    if launch.ranks.world_size == 1:
        return launch.ranks.master_port
    meeting = _Meeting(launch, seconds)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))  # rank 0 holds a socket for each rank
    try:
        return asyncio.run(meeting.join() if launch.ranks.rank else meeting.host())
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
