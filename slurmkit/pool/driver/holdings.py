"""Which blocks a node has, and which it should let go of. Nothing here reads a clock or sends a message."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from slurmkit.pool.driver.contents import Content

# Limits on the blocks that no running task uses.
SHARE_OF_MEMORY = 1 / 8
USED_ONCE_BYTES = 256 << 20
MOST_SPARE = 64
LATEST_SECONDS = 10.0  # the blocks that were used last are kept this long whatever their size, for the next task


class Holdings:
    def __init__(self, memory_bytes: int) -> None:
        self._spare_bytes = memory_bytes * SHARE_OF_MEMORY
        self._uses: dict[Content, int] = {}  # the least recently used first
        self._users: dict[Hashable, Sequence[Content]] = {}
        self._latest: Sequence[Content] = ()
        self._latest_until = 0.0

    def __contains__(self, content: object) -> bool:
        return content in self._uses

    def use(self, user: Hashable, contents: Sequence[Content]) -> None:
        """The node has these from now on, at least until `user` releases them."""
        if contents:
            self._users[user], self._latest = contents, ()
            for content in contents:
                self._uses[content] = self._uses.pop(content, 0) + 1

    def release(self, user: Hashable, now: float) -> bool:
        """Whether it used any."""
        if contents := self._users.pop(user, ()):
            self._latest, self._latest_until = contents, now + LATEST_SECONDS
        return bool(contents)

    def trim(self, now: float) -> list[Content]:
        """Returns those that the node no longer has."""
        needed = {content for contents in self._users.values() for content in contents}
        needed.update(self._latest if now < self._latest_until else ())
        dropped = []
        count = size = size_used_once = 0
        for content in reversed(self._uses):
            if content in needed:
                continue
            once = content.size if self._uses[content] == 1 else 0
            if (
                count == MOST_SPARE
                or size + content.size > self._spare_bytes
                or size_used_once + once > USED_ONCE_BYTES
            ):
                dropped.append(content)
            else:
                count, size, size_used_once = count + 1, size + content.size, size_used_once + once
        for content in dropped:
            del self._uses[content]
        return dropped
