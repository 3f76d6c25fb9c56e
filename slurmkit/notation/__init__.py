"""Slurm's and Linux's little languages."""

MOST_NODES = 1 << 20  # several times the largest cluster; keeps a damaged variable from filling memory


def whole_number(text: str) -> "int | None":
    """1 to 18 plain digits. `int` alone would also take signs, underscores and other scripts' digits."""
    return int(text) if text.isascii() and text.isdigit() and len(text) <= 18 else None
