"""docs/lint_rules.md says what lint does."""

import pytest

from slurmkit.lint.catalog import LEVELS
from tests.lint import documented
from tests.lint.linting import findings_of


def test_every_rule_is_on_the_page():
    assert [
        rule for rule in LEVELS if f"| `{rule}` |" not in documented.PAGE and f"### {rule}\n" not in documented.PAGE
    ] == []


@pytest.mark.parametrize("rule", documented.REFUSED)
def test_an_error_gives_its_correction(rule):
    wrong, right = documented.REFUSED[rule]
    (found,) = findings_of(wrong.encode())
    assert (found.kind, found.level) == (rule, "error") and findings_of(right.encode()) == []
    assert rule in ("unmatched_quote", "conflicting_options") or right.split(maxsplit=2)[2].strip() in found.fix


@pytest.mark.parametrize("rule", documented.ACCEPTED)
def test_an_example_gives_its_rule_and_no_other(rule):
    findings = findings_of(documented.ACCEPTED[rule].encode(), "22.05" if rule in documented.ONLY_ON_22_05 else "24.11")
    level = "note" if rule == "bash_under_sh" else LEVELS[rule]  # away from a cluster
    assert [(found.kind, found.level) for found in findings] == [(rule, level)]
