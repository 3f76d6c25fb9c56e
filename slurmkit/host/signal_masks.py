"""Which signals a process handles, and whether one has woken it."""

import signal


def handles(status: str, number: int) -> bool:
    """Tell from the text of /proc/PID/status whether the process has a handler for the signal."""
    import re

    masks = dict(re.findall(r"^Sig(Cgt|Blk):\s*([0-9a-f]+)$", status, re.M))

    def has(mask: str, member: int) -> bool:
        return bool(int(masks.get(mask, "0"), 16) >> (member - 1) & 1)

    # srun blocks a signal in order to wait for it. Any program may block them all, SEGV too, while it forks.
    return has("Cgt", number) or (has("Blk", number) and not has("Blk", signal.SIGSEGV))


def has_an_exit_trap(status: str) -> bool:
    """Tell that of a bash. With one, it catches every signal that would end it, and then ends."""
    return handles(status, signal.SIGVTALRM)


def times_slept(status: str) -> str:
    """Return a count that rises each time that the process, once woken, goes back to waiting."""
    return status.partition("\nvoluntary_ctxt_switches:")[2].partition("\n")[0]
