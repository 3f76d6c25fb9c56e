"""The table of options that Slurm gives a cli_filter, for the simulator."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping

from slurmkit.escaping import quoted
from slurmkit.notation.options import ALIASES, RESET_FOR_EACH_COMPONENT, SET, CommandLine, all_option_names
from slurmkit.notation.releases import Release
from slurmkit.notation.submission import as_filter_sees
from slurmkit.site.sandbox import to_bytes, to_text

# How Slurm shows unset options to a site's own filter. The rest read as nil.
_UNSET = dict.fromkeys(("exact", "exclusive", "jobid", "overlap", "resv-ports", "hold", "interactive"), "unset")
_UNSET |= {"cpus-per-task": "0", "cpus-per-gpu": "0", "ntasks": "1", "nodes": "1-0", "ntasks-per-node": "-2"}


class OptionsTable:
    """The C side of Slurm's options table. Unlike Slurm's, it refuses a name that does not exist."""

    def __init__(self, line: CommandLine, release: Release, directory: str, earlier: Mapping[str, str]) -> None:
        self.line, self.release, self.directory = line, release, directory
        self.values = {name: value for name, value in earlier.items() if name not in RESET_FOR_EACH_COMPONENT}
        self.written: dict[str, str] = {}

    @staticmethod
    @functools.cache
    def _name(name: bytes) -> str:
        if (text := to_text(name)) not in all_option_names():
            raise ValueError(f"Slurm has no option {quoted(text)}")
        return ALIASES.get(text, text)

    def get(self, name: bytes) -> bytes | None:
        if name == b"type":
            return to_bytes(self.line.command)
        option = self._name(name)
        value = self.values.get(option, self.directory if option == "chdir" else _UNSET.get(option))
        return None if value is None else to_bytes(value)

    def set(self, name: bytes, value: bytes) -> None:
        option, text = self._name(name), to_text(value) or SET
        shown = as_filter_sees(option, text, self.release, self.directory)
        typed = self.line.options.get(option)
        if typed is not None and shown == as_filter_sees(option, typed, self.release, self.directory):
            self.written.pop(option, None)
        elif not value and option in ("comment", "exclude"):  # as near as a filter comes to taking it away
            self.written.pop(option, None)
            self.values.pop(option, None)
            return
        elif self.values.get(option) != shown or option not in self.written:
            self.written[option] = text
        self.values[option] = shown

    def read_users_options(self) -> None:
        for name, value in self.line.options.items():
            self.values[name] = as_filter_sees(name, value, self.release, self.directory)
            self.written.pop(name, None)

    def take_changes(self, changed: Mapping[str, str | bool]) -> None:
        """Take the options that the controller changed. False is one that it took away."""
        for name, value in changed.items():
            if name == "gpus-per-node" and "gres" in changed:  # they are one field there
                continue
            if not isinstance(value, str):
                self.values.pop(name, None)
                self.written.pop(name, None)
            else:
                self.set(to_bytes(name), b"" if value == "set" else to_bytes("0" if value == "0?" else value))

    def as_json(self) -> bytes:
        return json.dumps({**self.values, "argv": self.line.argv}).encode()
