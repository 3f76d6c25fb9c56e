"""Reading slurm.conf and the text files that people keep beside it."""

from __future__ import annotations

import codecs
import glob
import os
import re
from pathlib import Path

from slurmkit.errors import BadValueError

_USUAL_DIRECTORIES = ("/etc/slurm", "/etc/slurm-llnl", "/usr/local/etc", "/run/slurm/conf")
_BOMS = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise BadValueError(f"cannot read {path}: {error.strerror}") from None


def decode(data: bytes) -> str:
    """Text as an editor saved it: with or without a BOM, in UTF-8, UTF-16 or Windows-1252, with any line ends."""
    try:
        text = data.decode(next((name for bom, name in _BOMS.items() if data.startswith(bom)), "utf-8"))
    except UnicodeDecodeError:
        text = data.decode("cp1252", "replace")
    return re.sub(r"\r+\n?", "\n", text)


def read_text(path: Path) -> str:
    return decode(read_bytes(path))


def find_conf_dir() -> Path | None:
    if conf := os.environ.get("SLURM_CONF"):
        return Path(conf).parent
    return next((Path(name) for name in _USUAL_DIRECTORIES if Path(name, "slurm.conf").exists()), None)


def conf_lines(path: Path, depth: int = 0) -> list[str]:
    """The lines of one of Slurm's files without comments, with continued lines joined and Include followed."""
    if depth > 8 or not path.is_file():
        return []
    lines = []
    for line in re.sub(r"\\\s*\n", "", re.sub(r"(?<!\\)#.*", "", read_text(path))).splitlines():
        if include := re.fullmatch(r"\s*include\s+(\S+)\s*", line, re.I):
            for name in sorted(glob.glob(os.path.join(glob.escape(str(path.parent)), include[1]))):
                lines += conf_lines(Path(name), depth + 1)
        elif line.strip():
            lines.append(line.strip())
    return lines


def slurm_setting(conf_dir: Path, key: str) -> str:
    """The value that slurm.conf gives a key, or an empty string."""
    named = Path(os.environ.get("SLURM_CONF", ""))
    text = "\n".join(conf_lines(named if named.name and named.parent == conf_dir else conf_dir / "slurm.conf"))
    values = re.findall(rf'(?:^|\s){key}[ \t]*=[ \t]*"?([^\s"]*)', text, re.I)
    return str(values[-1]) if values else ""
