"""What programs print when they go on from an earlier run's work, and so do only a part of it.

The plugin looks for the same lines. A false match only withholds advice, so the words may be anywhere in a line.
"""

from __future__ import annotations

import re

from slurmkit.model.failure_messages import lines_with

# All of these are in lower case, and the output is lowered to meet them. Each such line has one of the needles.
NEEDLES = (
    b"resum,restart,continuing,checkpoint,ckpt,snapshot,skip,already,existing,cached,requeue,previous,left off,"
    b"start from,starting from,to be done,no work,up to date,wavecar,wfcs,found"
).split(b",")
_DONE = r"(?:done|finished|completed?|processed|computed|succeeded)"
_THERE = rf"(?:already|exists|existing|cached|found|up.to.date|{_DONE})"
_SAVED = r"(?:checkpoint|ckpt|snapshot|restart (?:file|data))"
_LACKING = r"\b(?:not (?:be )?(?:found|load|exist)|no \w+ (?:\w+ )?found)"
_POINT = r"(?:step|epoch|iteration)"
_SOLVER = r"(?:gmres|lanczos|arnoldi|davidson|krylov)"  # which restart as a part of their method
RESUMED = (
    rf".*(?:\bresum(?:ing|ed)\b|\bresume (?:\w+ )?(?:from|at) |\bresume {_SAVED}:? \S*[/.]"
    r"|\b(?:restart(?:ing|ed)|continuing) (?:\w+ )?(?:\w+ )?(?:from|at)\b"
    rf"|\brestart from (?:{_POINT}|{_SAVED})|\bstart(?:ing)? from {_POINT} (?:[2-9]|1[0-9])"
    r"|\brestart(?:ing|ed) (?:the )?(?:run|job|simulation|calculation|training)"
    r"|\b(?:run|job) (?:\w+ )?(?:\w+ )?restarted"
    rf"|\b(?:load(?:ing|ed)|read(?:ing)?|restor(?:ing|ed)|found)\b(?:[^,;]*|.* from (?:\w+ )?\S*){_SAVED}"
    r"|checkpoint\b.*\b(?:loaded|restored|found)\b"
    r"|\b(?:recover|restor)(?:ing|ed) (?:from )?(?:the |a )?previous\b|\bwhere \w+ left off"
    r"|\b(?:re)?using (?:an |the )?(?:existing|previous|cached) (?:result|output|study|run)"
    rf"|\bskip(?:ping|ped)?\b.*\b{_THERE}\b|\b(?:already|exists|up.to.date|{_DONE})\b.*\bskip(?:ping)?\b"
    rf"|\balready (?:been )?{_DONE}\b|\balready exists\W+not overwriting"
    rf"|\bfound [1-9][0-9,]* (?:previously )?{_DONE} \w"
    r"|nothing to be done|make\S*: .* is up to date|cached process >|cached: [1-9]"  # make, Snakemake and Nextflow
    r"|ninja: no work|\bskipped target "  # the second is from R's targets
    r"|wavecar file was read|starting wfcs from file"  # VASP and Quantum ESPRESSO
    r"|\*\*\* job .* due to job requeue)|\W*restart(?:ing|ed| information)\W*$"
)
NOT_RESUMED = (
    r".*(?:\b(?:no|not|cannot|be|without) (?:\w+ )?(?:resum|restart|checkpoint|ckpt|snapshot)"
    rf"|(?:resum|restart|skip|{_SAVED})[^,;]*{_LACKING}|{_LACKING}.*(?:skip|{_SAVED})|skip.*{_LACKING}"
    rf"|from (?:scratch|the beginning)|(?:from|at) {_POINT} 0(?:[^.0-9]|\W*$)|\bskipp\w+ 0 |[^0-9.]0 skipped"
    r"|(?:resumed|checkpoint|skip)\W+(?:false|none)|\b(?:use|pass|add) -+resume|resuming is |continuing anyway"
    rf"|skipping (?:creation|mkdir)|{_SOLVER} restart|restart\w* {_SOLVER}"
    r"|checkpoint shards|\bload\w* (?:\w+ )?pre-?trained)"  # a pretrained model is no earlier run
)


def find_resumption(output: bytes) -> str | None:
    """Find a line which says that the run resumed, restarted or skipped finished work."""
    lowered = output.lower().replace(b"\r", b"\n")
    for needle in NEEDLES:
        for offset, line in lines_with(lowered, needle, keeps_labels=True):
            if re.match(RESUMED, line) and not re.match(NOT_RESUMED, line):
                return output[offset : offset + 200].splitlines()[0].decode(errors="replace").strip()
    return None
