"""Finding the nodes on which far more jobs fail than their users' jobs do elsewhere."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator

from slurmkit.model.job import Job
from slurmkit.usage.waste.habits import WasteFinding

MAY_BE_THE_NODES = ("FAILED", "NODE_FAIL", "BOOT_FAIL")  # a limit or a user ends the others
FEWEST_FAILURES = 3
TIMES_ITS_SHARE = 2
FALSE_ALARMS = 0.01  # the chance of one among all the nodes, if jobs fail at random

_Owner = tuple[str, str]  # a user and a partition


def _chance(failed: int, runs: int, expected: float) -> float:
    """Bound the chance of so many failures from above, as Chernoff does."""
    logarithm = failed * math.log(expected / failed)
    if failed < runs:
        logarithm += (runs - failed) * math.log((runs - expected) / (runs - failed))
    return math.exp(logarithm)


def _fix(example: str) -> str:
    return f"Run `slurmkit why {example}`, and drain the node if the cause is there."


class NodeFailures:
    """Counts the runs that had one node, or whose failed node Slurm names."""

    def __init__(self) -> None:
        self._runs: dict[str, Counter[_Owner]] = {}  # by node
        self._failed: dict[str, Counter[_Owner]] = {}
        self._examples: dict[tuple[str, _Owner], str] = {}
        self._outages: dict[str, dict[int, str]] = {}  # by node and hour, a job that Slurm lost with it

    def add(self, run: Job) -> None:
        has_failed, owner = run.state in MAY_BE_THE_NODES, (run.user, run.partition)
        node = run.nodes[0] if len(run.nodes) == 1 else run.failed_node
        if node and (has_failed or run.state == "COMPLETED"):
            self._runs.setdefault(node, Counter())[owner] += 1
            if has_failed:
                self._failed.setdefault(node, Counter())[owner] += 1
                self._examples[node, owner] = run.display_id
            if run.state == "NODE_FAIL" and run.end_time:
                self._outages.setdefault(node, {})[int(run.end_time.timestamp() // 3600)] = run.display_id

    def findings(self) -> Iterator[tuple[str, WasteFinding]]:
        found = dict(self._by_comparison())
        for node, jobs in self._outages.items():
            if len(jobs) >= FEWEST_FAILURES and node not in found:
                example = jobs[max(jobs)]
                message = f"Slurm lost {node} while it ran a job in {len(jobs):,} different hours, last with {example}."
                found[node] = WasteFinding("failing_node", message, _fix(example), None, len(jobs), example)
        return iter(found.items())

    def _by_comparison(self) -> Iterator[tuple[str, WasteFinding]]:
        runs, failed = Counter[_Owner](), Counter[_Owner]()
        for node, on_node in self._runs.items():
            runs.update(on_node)
            failed.update(self._failed.get(node, ()))
        for node, failed_here in self._failed.items():
            # A user who ran nowhere else, or whose jobs all failed, tells nothing about it.
            telling = {
                owner: count
                for owner, count in self._runs[node].items()
                if count < runs[owner] and failed[owner] < runs[owner]
            }
            shares = {owner: count * failed[owner] / runs[owner] for owner, count in telling.items()}
            count, total, expected = sum(failed_here[o] for o in telling), sum(telling.values()), sum(shares.values())
            elsewhere = sum(n * (failed[o] - failed_here[o]) / (runs[o] - n) for o, n in telling.items())
            is_far_more = count >= max(FEWEST_FAILURES, TIMES_ITS_SHARE * elsewhere) and count > expected
            if is_far_more and _chance(count, total, expected) * len(self._runs) < FALSE_ALARMS:
                excess = {owner: failed_here[owner] - share for owner, share in shares.items()}
                yield node, self._finding(node, count, total, elsewhere, excess)

    def _finding(self, node: str, count: int, total: int, usual: float, excess: dict[_Owner, float]) -> WasteFinding:
        example = self._examples[node, max(excess, key=excess.__getitem__)]
        message = (
            f"{count:,} of {total:,} jobs failed on {node}, such as {example}. "
            f"At the rate of the same users on other nodes, {usual:.1f} would have."
        )
        user, *others = {user for (user, _), more in excess.items() if more > 0}
        if not others:
            message += f" The excess is all {user}'s, so the cause may be in those jobs."
        return WasteFinding("failing_node", message, _fix(example), None if others else user, count, example)
