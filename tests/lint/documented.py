"""The examples of docs/lint_rules.md, by rule."""

import re
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs/lint_rules.md").read_text(encoding="utf-8")
ONLY_ON_22_05 = ("output_folder_missing", "cpus_per_task_not_inherited")


def as_script(text):
    return text if text.startswith("#!") else f"#!/bin/bash\n{text}"


REFUSED = {
    rule: (as_script(f"{wrong}\n"), as_script(f"#SBATCH {right}\n"))
    for rule, wrong, right in re.findall(r"^\| `(\w+)` \| `(#SBATCH .*)` \| `(.*)` \|$", PAGE, re.M)
}
ACCEPTED = {
    rule: as_script(text) for rule, text in re.findall(r"^### (\w+)\n\n(?:.+\n)+\n```sh\n((?:.*\n)+?)```", PAGE, re.M)
}
