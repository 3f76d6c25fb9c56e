"""Putting one of the policy's files in Slurm's place for it, and taking it away, with the site's own file kept."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

from slurmkit.host.users import user_id
from slurmkit.site import PolicyError, files
from slurmkit.site.files import read_if_there
from slurmkit.site.filters.kinds import JOB_SUBMIT, LuaFile
from slurmkit.site.filters.read_back import carried_copy, read_ours, read_stamp
from slurmkit.site.filters.render import STAMP, loadable
from slurmkit.site.sandbox import LUA_VERSIONS, LuaError, Sandbox
from slurmkit.slurm.conf import SlurmConf


def _running_copy(live: Path, if_damaged: bytes = b"") -> bytes:
    """Return the site's own Lua that slurmkit's file at `live` runs."""
    try:
        return ((lua := read_ours(live)) and carried_copy(lua)) or b""
    except PolicyError:
        return if_damaged


def sites_own(kind: LuaFile, conf: SlurmConf) -> tuple[Path, bytes]:
    """Return the site's own file: the live one if slurmkit did not write it, or the one that an install set aside."""
    live = kind.path(conf)
    if (source := read_if_there(live)) is not None and read_stamp(source) is None:
        return live, source
    aside = live.with_name(kind.site_name)
    if not aside.exists() and _running_copy(live):
        raise PolicyError(
            f"{aside} is missing, so the site's own rules would stop; bring it back with "
            f"`slurmkit policy show {kind.site_name}`, or make it an empty file to drop them. Nothing was changed"
        )
    return aside, read_if_there(aside) or b""


def make_newest(live: Path, by_seconds: int = 1) -> None:
    """slurmctld loads its file again only if that is newer, in whole seconds, than the one that it loaded last."""
    earlier = [path.lstat().st_mtime for path in live.parent.glob(f"{live.stem}.*") if path != live]
    moment = max(time.time(), int(max([live.stat().st_mtime, *earlier])) + by_seconds)
    os.utime(live, (moment, moment))


def _only_reader(kind: LuaFile, aside: Path, conf: SlurmConf) -> int | None:
    """Return slurmctld's user, if users cannot read the site's own job_submit.lua, and so must not read a copy."""
    if kind is not JOB_SUBMIT or not aside.exists() or files.users_can_read(aside) or not aside.stat().st_size:
        return None
    found = user_id(conf.value("SlurmUser") or "root")
    return aside.stat().st_uid if found is None else found


def _write(kind: LuaFile, conf: SlurmConf, lua: bytes) -> None:
    live = kind.path(conf)
    files.replace(live, lua, _only_reader(kind, live.with_name(kind.site_name), conf))
    if kind is JOB_SUBMIT:
        make_newest(live)


def is_up_to_date(kind: LuaFile, conf: SlurmConf, lua: bytes) -> bool:
    live = kind.path(conf)
    return read_if_there(live) == lua if kind is JOB_SUBMIT else files.is_up_to_date(live, lua)


def put_in_place(kind: LuaFile, conf: SlurmConf, lua: bytes) -> list[str]:
    live = kind.path(conf)
    old, aside, done = read_if_there(live), live.with_name(kind.site_name), []
    if old not in (None, lua):
        done.append(f"kept the previous {kind.noun} as {files.back_up(live)}")
    if old is not None and read_stamp(old) is None:
        if os.path.lexists(aside):
            files.back_up(aside)
            aside.unlink()
        files.copy(live, aside)
    _write(kind, conf, lua)
    return done


def _compiles(lua: bytes) -> bool:
    for version in LUA_VERSIONS:
        with contextlib.suppress(LuaError):
            return bool(Sandbox(version).compile(lua))
    return False


def _has_every_hook(kind: LuaFile, lua: bytes) -> bool:
    return all(hook.encode() in lua for hook in kind.hooks)


def without_rules(kind: LuaFile, own: bytes) -> bytes:
    """Return a file that runs only the site's own Lua, if it has any. Slurm cannot use a file that lacks a hook."""
    empty_hooks = "".join(f"function {hook}() return 0 end\n" for hook in kind.hooks)
    if own.strip():
        return own if _has_every_hook(kind, own) else empty_hooks.encode() + loadable(own)
    warning = f"-- {kind.without_it} if this file is missing while slurm.conf has {kind.setting}=lua."
    return f'{STAMP}{{"format": 1, "uninstalled": true}}\n{warning}\n{empty_hooks}'.encode()


def take_away(kind: LuaFile, conf: SlurmConf) -> list[str]:
    """Undo `put_in_place`. Returns what was done, which is nothing if the live file is not slurmkit's."""
    live = kind.path(conf)
    old, aside = read_if_there(live), live.with_name(kind.site_name)
    if old is None or read_stamp(old) is None:
        return []
    files.require_writable(live.parent)
    done = [f"kept slurmkit's {kind.noun} as {files.back_up(live)}"] if read_ours(live) else []
    source = read_if_there(aside) or b""
    running = _running_copy(live, if_damaged=loadable(source) if _compiles(loadable(source)) else b"")
    put_back = f"put the site's own {kind.noun} back at {live}"
    if _has_every_hook(kind, running) and loadable(source) == running:
        if (reader := _only_reader(kind, aside, conf)) is not None and not aside.is_symlink():
            os.chown(aside, reader, -1)  # an editor may have given it to root
        os.replace(aside, live)
        if kind is JOB_SUBMIT:
            make_newest(live)
        return [*done, put_back]
    if running.strip():
        _write(kind, conf, without_rules(kind, running))
        edited = f"; {aside} has changes that were never installed" if source and loadable(source) != running else ""
        return [*done, f"{put_back}, from the copy that was running{edited}"]
    # The controller may be another machine, with another slurm.conf, so its file always stays.
    first = kind.why_it_must_stay(conf)
    if not first and kind is not JOB_SUBMIT:
        live.unlink()
        return [*done, f"removed {live}"]
    _write(kind, conf, without_rules(kind, b""))
    return [*done, f"{live} now does nothing" + (f"; {first} before you delete it" if first else "")]
