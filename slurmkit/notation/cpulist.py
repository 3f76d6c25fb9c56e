"""Lists of CPUs, as Linux and Slurm both write them: `0-1,8-9`."""

from slurmkit.notation import whole_number

TYPE_CHECKING = False  # cpus() loads this module
if TYPE_CHECKING:
    from collections.abc import Iterable

MOST_CPUS = 1 << 16


def parse_cpu_list(text: str) -> tuple[int, ...]:
    """Return the CPUs in rising order. Empty if the text is anything else, since half a list would be a wrong one."""
    cpus: set[int] = set()
    for item in text.strip().split(","):
        low, dash, high = item.partition("-")
        first, last = whole_number(low), whole_number(high if dash else low)
        if first is None or last is None or not first <= last < MOST_CPUS:
            return ()
        cpus.update(range(first, last + 1))
    return tuple(sorted(cpus))


def format_cpu_list(cpus: "Iterable[int]") -> str:
    runs: list[list[int]] = []
    for cpu in sorted(set(cpus)):
        if runs and runs[-1][1] == cpu - 1:
            runs[-1][1] = cpu
        else:
            runs.append([cpu, cpu])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
