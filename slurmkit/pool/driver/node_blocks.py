"""Which blocks a node has, sending it those that its batches need, and which it should let go of."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from slurmkit.pool.wire.blocks import Copy
from slurmkit.pool.wire.messages import Drop, Keep

# Limits on the blocks that no running task uses.
SHARE_OF_MEMORY = 1 / 8
USED_ONCE_BYTES = 256 << 20
MOST_SPARE = 64
LATEST_SECONDS = 10.0  # the blocks that were used last are kept this long whatever their size, for the next task


class Block(NamedTuple):
    digest: int
    size: int


class BlockUses:
    """Decides which blocks a node keeps. It neither reads a clock nor sends a message."""

    def __init__(self, memory_bytes: int) -> None:
        self._spare_bytes = memory_bytes * SHARE_OF_MEMORY
        self._uses: dict[Block, int] = {}  # the least recently used first
        self._users: dict[Hashable, Sequence[Block]] = {}
        self._latest: Sequence[Block] = ()
        self._latest_until = 0.0

    def __contains__(self, block: object) -> bool:
        return block in self._uses

    def use(self, user: Hashable, blocks: Sequence[Block]) -> None:
        """The node has these from now on, at least until `user` releases them."""
        if blocks:
            self._users[user], self._latest = blocks, ()
            for block in blocks:
                self._uses[block] = self._uses.pop(block, 0) + 1

    def release(self, user: Hashable, now: float) -> bool:
        """Whether it used any."""
        if blocks := self._users.pop(user, ()):
            self._latest, self._latest_until = blocks, now + LATEST_SECONDS
        return bool(blocks)

    def trim(self, now: float) -> list[Block]:
        """Returns those that the node no longer has."""
        needed = {block for blocks in self._users.values() for block in blocks}
        needed.update(self._latest if now < self._latest_until else ())
        dropped = []
        count = size = size_used_once = 0
        for block in reversed(self._uses):
            if block in needed:
                continue
            once = block.size if self._uses[block] == 1 else 0
            if count == MOST_SPARE or size + block.size > self._spare_bytes or size_used_once + once > USED_ONCE_BYTES:
                dropped.append(block)
            else:
                count, size, size_used_once = count + 1, size + block.size, size_used_once + once
        for block in dropped:
            del self._uses[block]
        return dropped


class NodeBlocks:
    """The blocks of one agent. `is_remote` says that its messages leave this process."""

    def __init__(self, send: Callable[[Keep | Drop], None], memory_bytes: int, is_remote: bool) -> None:
        self._send, self._is_remote = send, is_remote
        self._uses = BlockUses(memory_bytes)

    def has(self, block: Block) -> bool:
        return block in self._uses

    def supply(self, user: Hashable, copies: Mapping[Block, Copy | None]) -> list[int]:
        """Send the blocks that the node lacks, and return the digests.

        `copies` has None for those that the node has.
        """
        if not copies:
            return []
        self._uses.use(user, list(copies))
        self.trim()  # first, to make room
        for block, copy in copies.items():
            if copy is not None:
                self._send(Keep(block.digest, copy.pieces() if self._is_remote else copy))
        return [block.digest for block in copies]

    def release(self, user: Hashable) -> None:
        if self._uses.release(user, time.monotonic()):
            self.trim()

    def trim(self) -> None:
        if dropped := self._uses.trim(time.monotonic()):
            self._send(Drop([block.digest for block in dropped]))
