"""Output that goes to a folder which is not there. The job then fails, and leaves no word of why."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator

from slurmkit.findings import Finding
from slurmkit.lint.catalog import brief, finding
from slurmkit.lint.parse.script import Script


def missing_output_folders(
    script: Script, is_missing: Callable[[str], bool], *, knows_release: bool
) -> Iterator[Finding]:
    if script.release.makes_output_folder and knows_release:
        return
    seen = set()
    for given in filter(None, map(script.given.get, ("output", "error"))):
        folder = os.path.dirname(given.value or "")
        path = os.path.join(script.job.get("chdir", ""), folder)
        if folder and folder not in seen and not re.search("[$`~%]", path) and is_missing(path):
            seen.add(folder)
            message = f"there is no folder {brief(path)}, and before Slurm 23.02 the job then fails with no output"
            fix = "make the folder before you submit; a mkdir in the script comes too late"
            yield finding("output_folder_missing", given, message, fix, is_sure=knows_release)
