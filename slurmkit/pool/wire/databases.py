"""SQLite databases in memory. A module's connection has no pickle, so a worker fills the one that its import made."""

from __future__ import annotations

import sys
from contextlib import closing
from typing import Any, NamedTuple


class Database(NamedTuple):
    """The contents of a database, as SQL."""

    script: str

    def replace(self, connection: Any) -> None:
        with closing(sys.modules["sqlite3"].connect(":memory:")) as copy:
            copy.executescript(self.script)
            connection.rollback()
            copy.backup(connection)


def database_in_memory(value: Any) -> Database | None:
    """Read the database, if this is an open connection to one that no other process can open."""
    if not (sqlite3 := sys.modules.get("sqlite3")) or not isinstance(value, sqlite3.Connection):
        return None
    try:
        factories = value.row_factory, value.text_factory
        value.row_factory, value.text_factory = None, str
        try:
            (_, _, file), *_ = value.execute("PRAGMA database_list")
            return None if file else Database("\n".join(value.iterdump()))
        finally:
            value.row_factory, value.text_factory = factories
    except sqlite3.ProgrammingError:  # it is closed, or is another thread's
        return None
