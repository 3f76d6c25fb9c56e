"""Replacing this process, so that `kill $!` reaches the new program and its exit status is ours."""

import os
import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from typing import NoReturn


def become(argv: "Sequence[str]", environ: "Mapping[str, str]") -> "NoReturn":
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(argv[0], list(argv), environ)
    except (OSError, ValueError) as error:
        from slurmkit.errors import BadValueError
        from slurmkit.escaping import quoted

        cause = getattr(error, "strerror", error)
        raise BadValueError(f"cannot run {quoted(argv[0])}: {cause}; check its name and PATH") from error
