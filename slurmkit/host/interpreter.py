"""Starting another Python like this one."""

import os
import sys


def python_command(module: str, function: str, *arguments: str) -> list[str]:
    """A command that calls `function(*arguments)` in this interpreter, able to import what this process can."""
    path = [os.path.abspath(entry) for entry in sys.path]
    code = f"import sys; sys.path[:] = {path!a}; from {module} import {function}; {function}(*sys.argv[1:])"
    return [sys.executable, "-c", code, *arguments]
