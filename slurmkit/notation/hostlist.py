"""Slurm's hostlists: `n[09-10],a1`. Their order pairs them with counts per node, so nothing here sorts."""

from slurmkit.notation import MOST_NODES, bad_value, whole_number

MOST_IN_RANGE = 65536  # Slurm's own limit
MOST_BRACKETS = 16
LONGEST_NAME = 1024


class _Pattern:
    """One item of a hostlist: texts[0], a number from brackets[0], texts[1], and so on."""

    def __init__(self, first_text: str = "") -> None:
        self.texts = [first_text]
        self.brackets: list[list[tuple[range, int]]] = []  # each range with the width that its numbers are padded to

    def _stride(self, index: int) -> int:
        """Return how far apart two names are that differ only by one bracket's next number.

        Slurm counts through the last bracket fastest, and then through the others from the left.
        """
        if index == len(self.brackets) - 1:
            return 1
        return _size_of(self.brackets[-1], *self.brackets[:index])

    def names(self, most: "int | None" = None) -> list[str]:
        from itertools import islice  # not at the top, since cpus() loads this module

        names = [self.texts[0]]
        for bracket, text in zip(self.brackets, self.texts[1:]):
            ends = list(islice((f"{number:0{width}}{text}" for numbers, width in bracket for number in numbers), most))
            if bracket is self.brackets[-1]:
                return list(islice((name + end for name in names for end in ends), most))
            names = list(islice((name + end for end in ends for name in names), most))
        return names

    def find(self, name: str, start: int = 0) -> "int | None":
        """Return the first position of `name`, which here is what is left of it after `start` brackets."""
        if not name.startswith(self.texts[start]):
            return None
        rest = name[len(self.texts[start]) :]
        if start == len(self.brackets):
            return None if rest else 0
        digits = len(rest) - len(rest.lstrip("0123456789"))
        before, found = 0, {}  # by the length of the number; a later range cannot give an earlier position
        for numbers, width in self.brackets[start]:
            for length in range(width, min(digits, max(width, len(str(numbers[-1])))) + 1):
                number = int(rest[:length])
                if length not in found and number in numbers and f"{number:0{width}}" == rest[:length]:
                    found[length] = before + number - numbers.start
            before += len(numbers)
        stride = self._stride(start)
        inner = {length: self.find(rest[length:], start + 1) for length in found}
        return min((found[length] * stride + at for length, at in inner.items() if at is not None), default=None)


def _size_of(*brackets: list[tuple[range, int]]) -> int:
    size = 1
    for bracket in brackets:
        size *= sum(len(numbers) for numbers, _ in bracket)
    return size


def _refuse(text: object, cause: str) -> Exception:
    return bad_value(text, f"is not a usable hostlist: {cause}; write it like 'n[09-10],a1'")


def _parse_range(item: str, text: str) -> tuple[range, int]:
    low, dash, high = item.strip().partition("-")
    first, last = whole_number(low), whole_number(high if dash else low)
    if first is None or last is None or last < first:
        raise _refuse(text, f"{item[:40]!r} is neither a number nor a rising range")
    if last - first >= MOST_IN_RANGE:
        raise _refuse(text, f"{item} has more than {MOST_IN_RANGE} nodes")
    return range(first, last + 1), len(low)


def _parse(text: str, most: int = MOST_NODES + 1) -> list[_Pattern]:
    """Read a hostlist, or enough of it for its first `most` names."""
    if not isinstance(text, str):
        raise _refuse(text, "it is not text")
    patterns = [_Pattern()]
    for index, piece in enumerate(text.lstrip("\ufeff").split("[")):
        inside, closed, outside = piece.rpartition("]")
        if bool(closed) != bool(index):
            raise _refuse(text, "its brackets do not pair up")
        if index:
            patterns[-1].brackets.append([_parse_range(item, text) for item in inside.split(",", most)[:most]])
            patterns[-1].texts.append("")
        # The brackets keep a separator at either end from being lost to split().
        first, *others = " ".join(f"[{outside}]".replace(",", " ").split())[1:-1].split(" ")
        patterns[-1].texts[-1] = first
        patterns += map(_Pattern, others)
        if len(patterns) > most + 1:  # the first may be empty, and the last is not yet whole
            del patterns[-1]
            break
    patterns = [pattern for pattern in patterns if pattern.texts != [""]]
    if any(len(p.brackets) > MOST_BRACKETS or sum(map(len, p.texts)) > LONGEST_NAME for p in patterns):
        raise _refuse(text, "a name in it is too long")
    if sum(_size_of(*pattern.brackets) for pattern in patterns) > MOST_NODES:
        raise _refuse(text, f"it has more than {MOST_NODES} nodes")
    return patterns


def expand_hostlist(text: str) -> list[str]:
    """Expand `"n[09-10],a1"` to `["n09", "n10", "a1"]`, in the order of `scontrol show hostnames`, with duplicates."""
    return [name for pattern in _parse(text) for name in pattern.names()]


def first_in_hostlist(text: str, most: int) -> list[str]:
    """Expand only the first names, however many it has."""
    names: list[str] = []
    for pattern in _parse(text, most):
        names += pattern.names(most - len(names))[: most - len(names)]
    return names


def find_in_hostlist(text: str, name: str) -> "tuple[int | None, int]":
    """Return the position of `name`, if it is there, and the number of nodes, without spelling out a long list."""
    position, size = None, 0
    for pattern in _parse(text):
        if position is None and (inner := pattern.find(name)) is not None:
            position = size + inner
        size += _size_of(*pattern.brackets)
    return position, size
