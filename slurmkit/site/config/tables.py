"""Reading the tables of the settings, with errors that name the key and the fix."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Mapping
from datetime import date, time
from typing import Any

from slurmkit.escaping import quoted
from slurmkit.site import PolicyError
from slurmkit.site.config import settable

TOP_KEYS = ("format", "enforce", "overlap", "gres_none", "cpus_per_task", "helpers", "default_partition")
ACCOUNT_NAME = r"[^\s,:\x00-\x1f][^,:\x00-\x1f]{0,255}"  # of a user or a group, such as "domain users"
_LONGEST_VALUE = 4096


def nearest(word: str, choices: Collection[str]) -> str:
    return difflib.get_close_matches(word[:100].lower(), choices, n=1, cutoff=0)[0]


class Table:
    """A table of the settings, whose errors name the key.

    `prefix` goes before a key in messages, such as "warnings." or 'rule "big": '.
    """

    def __init__(self, value: object, prefix: str, keys: Collection[str], elsewhere: Collection[str] = ()) -> None:
        if not isinstance(value, dict):
            raise PolicyError(f"{prefix.rstrip('.: ')} must be a table, not {quoted(value)}")
        self.values: Mapping[str, Any] = value
        self.prefix = prefix
        place, colon, path = prefix.rpartition(": ")
        for key in sorted(set(value) - set(keys), key=str):
            hint = f"did you mean {path}{nearest(str(key), keys)}?"
            if key in elsewhere:
                hint = f"it belongs {'above the first [table]' if prefix else 'under [warnings]'}"
            raise PolicyError(f"{place}{colon}unknown key {quoted(f'{path}{key}')}; {hint}")

    def wrong(self, key: str, value: object, expected: str) -> PolicyError:
        shown = f"{value} with no quotes" if isinstance(value, (date, time)) else quoted(value)
        shown = shown.lower() if isinstance(value, bool) else shown
        return PolicyError(f"{self.prefix}{key} cannot be {shown}; it must be {expected}")

    def choice(self, key: str, *choices: str) -> str:
        value = self.values.get(key, choices[0])
        if value not in choices:
            close = difflib.get_close_matches(value[:100].lower(), choices, n=1) if isinstance(value, str) else []
            hint = f'; did you mean "{close[0]}"?' if close else ""
            raise self.wrong(key, value, " or ".join(f'"{choice}"' for choice in choices) + hint)
        return str(value)

    def switch(self, key: str, default: bool) -> bool:
        if not isinstance(value := self.values.get(key, default), bool):
            raise self.wrong(key, value, "true or false")
        return value

    def text(self, key: str) -> str | None:
        value = self.values.get(key)
        if value is not None and (not isinstance(value, str) or not value.strip()):
            raise self.wrong(key, value, "some text, in quotes")
        return value

    def names(self, key: str, pattern: str, expected: str, default: tuple[str, ...] = ()) -> tuple[str, ...]:
        """Read a list of names. One name by itself will do."""
        value = self.values.get(key, default)
        names = value if isinstance(value, (list, tuple)) else [value]
        for name in names:
            if not isinstance(name, str) or not re.fullmatch(pattern, name):
                raise self.wrong(key, name, expected)
        return tuple(dict.fromkeys(names))

    def commands(
        self, key: str, default: tuple[str, ...] = settable.JOBS, also: Collection[str] = ()
    ) -> tuple[str, ...]:
        *others, last = (f'"{command}"' for command in (*settable.EVERY_COMMAND, *also))
        return self.names(key, "|".join((*settable.EVERY_COMMAND, *also)), f"{', '.join(others)} or {last}", default)

    def table(self, key: str, keys: Collection[str], elsewhere: Collection[str] = ()) -> Table:
        return Table(self.values.get(key, {}), f"{self.prefix}{key}.", keys, elsewhere)

    def entries(self, key: str) -> list[tuple[str, object]]:
        """Return each [[key]], with what to call it."""
        if not isinstance(entries := self.values.get(key, []), list):
            raise PolicyError(f"{key} must be a list of tables; write [[{key}]] with two pairs of brackets")
        return [(f"{key}[{index}]", entry) for index, entry in enumerate(entries, start=1)]

    def option(self, name: str) -> str | bool:
        """Return the value of one of Slurm's options."""
        value, form = self.values[name], settable.OPTIONS[name]
        if value is True and form.flag:
            return True
        is_short = (type(value) is int and abs(value) < 1e18) or (type(value) is str and len(value) <= _LONGEST_VALUE)
        if not is_short or not settable.may_be_set(name, str(value)):
            raise self.wrong(name, value, f"like {form.example}")
        return str(value)

    def refuse_rivals(self, name: str, others: Collection[str]) -> None:
        if rival := sorted(settable.rivals(name) & set(others)):
            raise PolicyError(f"{self.prefix}{name} cannot go with {rival[0]}; keep one of them")

    def not_for(self, name: str, command: str) -> PolicyError:
        commands = " or ".join(settable.OPTIONS[name].commands)
        return PolicyError(f"{self.prefix}{name} is not for {command}; set command to {commands}")
