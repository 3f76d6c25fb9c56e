"""Reading variables that may be empty, malformed or left over from another job."""

from slurmkit.notation import whole_number

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

OVERRIDE = "SLURMKIT_CPUS"


class Variables:
    """An environment, and a record of the values in it that were of no use."""

    def __init__(self, environ: "Mapping[str, str]") -> None:
        self.environ = environ
        self.ignored: dict[str, str] = {}  # name: why

    def text(self, name: str) -> str:
        return self.environ.get(name, "").strip()

    def ignore(self, name: str, why: str) -> None:
        if name in self.environ:
            from slurmkit.escaping import quoted

            self.ignored.setdefault(name, f"{name}={quoted(self.environ[name])} was ignored: {why}.")

    def number(self, name: str, least: int = 1) -> "int | None":
        text = self.environ.get(name)
        if text is None:
            return None
        number = whole_number(text.strip())
        if number is None or number < least:
            self.ignore(name, f"it is not a whole number of {least} or more")
            return None
        return number

    def runs(self, name: str) -> list[tuple[int, int]]:
        """A count per node such as `72(x2),36`, as (count, nodes in a row). Empty if unset or unusable."""
        if name not in self.environ:
            return []
        if count := whole_number(self.environ[name]):  # one node: spare the import
            return [(count, 1)]
        from slurmkit.notation.counts import parse_runs

        try:
            runs = parse_runs(self.environ[name])
            if all(count for count, _ in runs):
                return runs
        except ValueError:
            pass
        self.ignore(name, "it is not a usable count per node, such as 72(x2),36")
        return []

    def count_on_node(self, counts: str, nodes: str, node: str) -> "int | None":
        """The entry for `node` in the variable `counts`, which follows the order of the variable `nodes`."""
        runs = self.runs(counts)
        if len(runs) < 2:
            return runs[0][0] if runs else None
        from slurmkit.notation.hostlist import find_in_hostlist

        try:
            position, size = find_in_hostlist(self.text(nodes), node)
        except ValueError:
            self.ignore(nodes, "it is not a usable hostlist, such as n[09-10],a1")
            return None
        if position is not None and size == sum(repeats for _, repeats in runs):
            for count, repeats in runs:
                if position < repeats:
                    return count
                position -= repeats
        self.ignore(counts, f"{nodes} does not tell which entry is for this node, {node[:64]!a}")
        return None
