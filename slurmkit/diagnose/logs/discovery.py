"""Finding the daemons' logs on this machine."""

from __future__ import annotations

import contextlib
import glob
import re

from slurmkit.diagnose.logs import LogError
from slurmkit.diagnose.logs.logfile import LogFile, OnProgress
from slurmkit.errors import SlurmCommandError
from slurmkit.slurm import scontrol
from slurmkit.slurm.conf import SlurmConf, find_conf_dir

MOST_NOTES = 3
_KEYS = ("slurmctldlogfile", "slurmdlogfile")


def _log_paths(may_ask_controller: bool) -> list[str]:
    """Rotated ones included."""
    conf_dir = find_conf_dir()
    conf = SlurmConf(conf_dir) if conf_dir else None
    settings = list(map(conf.written_value, _KEYS)) if conf else []
    is_settled = conf and (conf.is_whole or all(settings))
    if may_ask_controller and not is_settled:
        with contextlib.suppress(SlurmCommandError):
            settings = [value for key, value in scontrol.running_config().items() if key in _KEYS]
    patterns = [re.sub("%[nh]", "*", glob.escape(setting)) for setting in settings if setting]
    return sorted({path for pattern in patterns for end in ("", "[.-]*") for path in glob.glob(pattern + end)})


def find_logs(progress: OnProgress, *, may_ask_controller: bool = True) -> tuple[list[LogFile], list[str]]:
    """Those that Slurm's configuration names and that are not empty, and notes on those that cannot be read."""
    logs, notes = [], []
    for path in _log_paths(may_ask_controller):
        try:
            logs.append(LogFile(path, progress))
        except LogError as error:
            notes.append(f"{error}.")
    if len(notes) > MOST_NOTES:
        notes[MOST_NOTES:] = [f"{len(notes) - MOST_NOTES} more logs cannot be read."]
    return [log for log in logs if log.size], notes
