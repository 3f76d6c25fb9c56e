"""What programs print when they go on from an earlier run's work, and so do only a part of it.

The plugin looks for the same lines. A false match only withholds advice, so the words may be anywhere in a line.
"""

from __future__ import annotations

import re

from slurmkit.model.failure_messages import lines_with

# All of these are in lower case, and the output is lowered to meet them. Each such line has one of the needles.
NEEDLES = b"resum,restart,continuing,checkpoint,ckpt,skipp,already,cached,requeue,to be done,up to date".split(b",")
_DONE = r"(?:done|finished|completed?|processed|computed|succeeded)"
RESUMED = (
    r".*(?:\bresum(?:ing|ed)\b|\bresume (?:\w+ )?(?:from|at) "
    r"|\b(?:restart(?:ing|ed)|continuing) (?:\w+ )?(?:\w+ )?(?:from|at)\b"
    r"|\brestart(?:ing|ed) (?:the )?(?:run|job|simulation|calculation|training)"
    r"|\b(?:load(?:ing|ed)|read(?:ing)?|restor(?:ing|ed)|found)\b.*(?:checkpoint|ckpt|restart (?:file|data))"
    r"|checkpoint\b.*\b(?:loaded|restored|found)\b"
    rf"|\bskipp(?:ing|ed)\b.*\b(?:already|exists|existing|cached|{_DONE})\b|\b(?:already|exists|{_DONE})\b.*\bskipping"
    rf"|\balready (?:been )?{_DONE}\b"
    r"|nothing to be done|make\S*: .* is up to date|cached process >|cached: [1-9]"  # make, Snakemake and Nextflow
    r"|\*\*\* job .* due to job requeue)|\W*restart(?:ing|ed)\W*$"
)
NOT_RESUMED = (
    r".*(?:\b(?:no|not|cannot|be|without) (?:\w+ )?(?:resum|restart|checkpoint|ckpt)|\bnot (?:be )?(?:found|load|exist)"
    r"|from (?:scratch|the beginning)|(?:from|at) (?:step|epoch|iteration) 0(?:[^.0-9]|\W*$)|\bskipp\w+ 0 "
    r"|resumed\W+(?:false|none)|checkpoint shards)"  # the last is a pretrained model's
)


def find_resumption(output: bytes) -> str | None:
    """Find a line which says that the run resumed, restarted or skipped finished work."""
    lowered = output.lower().replace(b"\r", b"\n")
    for needle in NEEDLES:
        for offset, line in lines_with(lowered, needle, keeps_labels=True):
            if re.match(RESUMED, line) and not re.match(NOT_RESUMED, line):
                return output[offset : offset + 200].splitlines()[0].decode(errors="replace").strip()
    return None
