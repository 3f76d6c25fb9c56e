"""The right verdict on each scene of tests/cluster/requeue_scenes.sh."""

from pathlib import Path

FIXTURES = Path(__file__).parents[2] / "fixtures/requeue"
# cause, node, script_ran, ran_after_requeue
VERDICTS = {
    "down": ("node_failure", "n1", True, False),
    "prolog": ("prolog_failure", "n1", False, False),
    "preempted": ("preempted", "n2", True, False),
    "exit": ("exit_code", "n2", True, False),
    "by-hand": ("not_logged", "n2", True, False),
    "launch": ("launch_failure", "n3", False, False),
    "missing": ("missing_from_node", "n3", True, False),
    "carried-on": ("node_failure", "n4", True, True),
    "boot": ("boot_failure", "n5", False, False),
}


def verdict_of(report):
    first = report["requeues"][0]
    return first["cause"], first["node"], first["script_ran"], first["ran_after_requeue"]
