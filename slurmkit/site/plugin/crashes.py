"""The messages by which `usage` knows a crash or a run that resumed, rendered for the plugin's C.

POSIX's patterns can say less than Python's. Each is widened and never narrowed, as a false match only withholds advice.
"""

from __future__ import annotations

import re

from slurmkit.model import resumption
from slurmkit.model.failure_messages import LONGEST_MESSAGE, SURVIVED, fatal_lines

_TOKEN = re.compile(r"\[\^?\]?(?:\\.|[^]])*\]|\\u\w{4}|\\.|\(\?(?:P<\w+>|i?:|<?[=!])|\{\d+,\d*\}")
_IN_BRACKETS = {r"\w": "[:alnum:]_", r"\d": "[:digit:]", r"\s": "[:space:]", r"\]": "[.].]"}


def _posix_token(found: re.Match[str]) -> str:
    token = found[0]
    if token.startswith("["):
        return re.sub(r"\\(.)", lambda escape: _IN_BRACKETS.get(escape[0], f"[.{escape[1]}.]"), token)
    if token.startswith("("):
        return "(|" if token[-1] in "=!" else "("  # a look ahead or behind becomes a part that may be missing
    if token.startswith("{"):  # regcomp would make that many copies
        return "*" if token.startswith("{0,") else "+"
    if token.startswith(r"\u"):
        return f"({chr(int(token[2:], 16))})"
    return "[0-9]" if token == r"\d" else token


def _literal(data: bytes) -> str:
    return '"{}"'.format("".join(chr(byte) if bytes([byte]).isalnum() else f"\\{byte:03o}" for byte in data))


def _pattern(python: str) -> str:
    return _literal(f"^({_TOKEN.sub(_posix_token, python)})".encode())


def crash_definitions() -> list[str]:
    rows = ((_literal(b"\n".join(needles)), _pattern(pattern)) for needles, pattern in fatal_lines())
    return [
        "-DCRASHES=" + ",".join(f"{{{needles},{pattern}}}" for needles, pattern in rows),
        f"-DSURVIVED={_pattern(SURVIVED)}",
        "-DRESUMED_NEEDLES=" + _literal(b"\n".join(resumption.NEEDLES)),
        f"-DRESUMED={_pattern(resumption.RESUMED)}",
        f"-DNOT_RESUMED={_pattern(resumption.NOT_RESUMED)}",
        f"-DLONGEST_MESSAGE={LONGEST_MESSAGE}",
    ]
