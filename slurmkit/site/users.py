"""Who submits: a real user of this machine, or one that a test makes up."""

from __future__ import annotations

import functools
import grp
import os
import pwd
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from slurmkit.host.users import user_id


@functools.cache
def group_id(name: str) -> int | None:
    try:
        return grp.getgrnam(name).gr_gid
    except (KeyError, ValueError):
        return None


def ids_of(names: Iterable[str], look_up: Callable[[str], int | None], earlier: Mapping[str, int]) -> dict[str, int]:
    """Look up users or groups.

    A name that this machine does not know keeps the id that it was installed with, or is left out.
    """
    found = {name: look_up(name) for name in names}
    found = {name: earlier.get(name) if number is None else number for name, number in found.items()}
    return {name: number for name, number in found.items() if number is not None}


@functools.cache
def _group_ids_of(user: str) -> frozenset[int]:
    return frozenset(os.getgrouplist(user, pwd.getpwnam(user).pw_gid))


def members_of(groups: Iterable[str]) -> dict[str, list[str]]:
    """Return the users of each group that this machine knows, with those whose primary group it is."""
    known = {name: grp.getgrnam(name) for name in groups if group_id(name) is not None}
    people = pwd.getpwall() if known else []
    return {
        name: sorted({*group.gr_mem, *(one.pw_name for one in people if one.pw_gid == group.gr_gid)})
        for name, group in known.items()
    }


class User(NamedTuple):
    name: str | None
    groups: frozenset[str] | None = None  # None: ask this machine
    account: str | None = None  # the default one, which only the controller knows; empty if Slurm keeps no accounts
    qos: str | None = None

    def in_group(self, group: str) -> bool | None:
        """Tell whether the user is in a group. None if this machine knows no such user or group."""
        if self.groups is not None:
            return group in self.groups
        if not self.name or user_id(self.name) is None or group_id(group) is None:
            return None
        return group_id(group) in _group_ids_of(self.name)


def current_user() -> User:
    try:
        return User(pwd.getpwuid(os.getuid()).pw_name)
    except KeyError:
        return User(None)
