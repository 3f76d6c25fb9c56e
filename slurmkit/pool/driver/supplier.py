"""Sending each node the blocks that its batches need."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Sequence

from slurmkit.pool.driver.contents import Block
from slurmkit.pool.driver.holdings import Holdings
from slurmkit.pool.wire.messages import Drop, Keep


class Supplier:
    """For one agent. `is_remote` says that its messages leave this process."""

    def __init__(self, send: Callable[[Keep | Drop], None], memory_bytes: int, is_remote: bool) -> None:
        self._send, self._is_remote = send, is_remote
        self.holdings = Holdings(memory_bytes)

    def supply(self, user: Hashable, blocks: Sequence[Block]) -> list[int]:
        """Returns their numbers."""
        if not blocks:
            return []
        copies = dict(blocks)
        missing = [(content, copy) for content, copy in copies.items() if content not in self.holdings]
        self.holdings.use(user, list(copies))
        self.trim()  # first, to make room
        for content, copy in missing:
            assert copy is not None  # the packer saw the same holdings
            if self._is_remote:
                content.remember(copy)
            self._send(Keep(content.number, copy.pieces() if self._is_remote else copy))
        return [content.number for content in copies]

    def release(self, user: Hashable) -> None:
        if self.holdings.release(user, time.monotonic()):
            self.trim()

    def trim(self) -> None:
        if dropped := self.holdings.trim(time.monotonic()):
            self._send(Drop([content.number for content in dropped]))
