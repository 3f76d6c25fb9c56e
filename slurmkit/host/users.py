"""The names of this machine's users."""

from __future__ import annotations

import functools


@functools.lru_cache(maxsize=4096)  # a look-up may go to a directory server
def login_name(user_id: int) -> str | None:
    import pwd

    try:
        return pwd.getpwuid(user_id).pw_name
    except (KeyError, OverflowError):
        return None


@functools.cache
def user_id(name: str) -> int | None:
    import pwd

    try:
        return pwd.getpwnam(name).pw_uid
    except (KeyError, ValueError):
        return None
