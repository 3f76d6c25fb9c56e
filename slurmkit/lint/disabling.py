"""Comments that turn a rule off: `# slurmkit: disable=RULE` for a line, and `disable-file=RULE` for the file."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection

from slurmkit.findings import Finding
from slurmkit.lint.catalog import Place, brief, finding
from slurmkit.lint.spelling import closest

_COMMENT = re.compile(r"#[ \t]*slurmkit:[ \t]*disable(-file)?[ \t]*=[ \t]*([\w-]+(?:[ \t]*,[ \t]*[\w-]+)*)")
_WHOLE_FILE = 0


def rule_hint(name: str, rules: Collection[str]) -> str:
    return f"write {meant}" if (meant := closest(name, rules)) else "take the name from the end of a finding"


class Disabled:
    def __init__(self, lines: list[str], everywhere: Collection[str], rules: Collection[str]) -> None:
        self._by_line: defaultdict[int | None, set[str]] = defaultdict(set, {_WHOLE_FILE: set(everywhere)})
        self.findings: list[Finding] = []
        carried: set[str] = set()
        for number, line in enumerate(lines, start=1):
            here, carried = carried, set()
            if match := _COMMENT.search(line):
                names = set(re.findall(r"[\w-]+", match[2]))
                for name in sorted(names.difference(rules)):
                    place, message = Place(number, match.start() + 1), f"there is no rule {brief(name)}"
                    self.findings.append(finding("unknown_rule", place, message, rule_hint(name, rules)))
                if match[1]:
                    self._by_line[_WHOLE_FILE] |= names
                elif line[: match.start()].strip():
                    here |= names
                else:  # alone on its line, it is about the next
                    carried = here | names.intersection(rules)
            if line.endswith("\\"):
                carried |= here
            self._by_line[number] = here

    def allows(self, found: Finding) -> bool:
        return found.kind not in self._by_line[_WHOLE_FILE] and found.kind not in self._by_line[found.line]
