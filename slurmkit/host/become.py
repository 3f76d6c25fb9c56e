"""Replacing this process, so that `kill $!` reaches the new program and its exit status is ours."""

import errno
import os
import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from typing import NoReturn

_ADVICE = {errno.ENOEXEC: "a script needs a first line such as #!/bin/bash", errno.EACCES: "check its permissions"}


def become(argv: "Sequence[str]", environ: "Mapping[str, str]") -> "NoReturn":
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(argv[0], list(argv), environ)
    except (OSError, ValueError) as error:
        from slurmkit.errors import BadValueError
        from slurmkit.escaping import quoted

        cause = getattr(error, "strerror", error)
        advice = _ADVICE.get(getattr(error, "errno", 0), "check its name, PATH and #! line")
        raise BadValueError(f"cannot run {quoted(argv[0])}: {cause}; {advice}") from error
