"""Finding the daemons' logs on this machine."""

from __future__ import annotations

import glob
import re

from slurmkit.diagnose.logs import LogError
from slurmkit.diagnose.logs.logfile import LogFile, OnProgress
from slurmkit.slurm.conf import settings_of

MOST_NOTES = 3
_KEYS = ("slurmctldlogfile", "slurmdlogfile")


def _log_paths(may_ask_controller: bool) -> list[str]:
    """The files that the settings name, with their rotated copies."""
    settings = [settings_of(None).get(key, may_ask_controller=may_ask_controller) for key in _KEYS]
    patterns = [re.sub("%[nh]", "*", glob.escape(setting)) for setting in settings if setting]
    return sorted({path for pattern in patterns for end in ("", "[.-]*") for path in glob.glob(pattern + end)})


def find_logs(progress: OnProgress, *, may_ask_controller: bool = True) -> tuple[list[LogFile], list[str]]:
    """Open the logs that Slurm's settings name and that are not empty, with notes on those that cannot be read."""
    logs, notes = [], []
    for path in _log_paths(may_ask_controller):
        try:
            logs.append(LogFile(path, progress))
        except LogError as error:
            notes.append(f"{error}.")
    if len(notes) > MOST_NOTES:
        notes[MOST_NOTES:] = [f"{len(notes) - MOST_NOTES} more logs cannot be read."]
    return [log for log in logs if log.size], notes
