"""Faults in job scripts, found before they wait in the queue."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, order=True)
class Finding:
    line: int
    rule: str
    message: str
    fix: str
