import shutil
import subprocess
from pathlib import Path

import pytest

C_CODE = Path(__file__).parents[1] / "c_ext"
FLAGS = ["-g", "-O1", "-Wall", "-Wextra", "-Werror", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def build_sanitized(program, *arguments):
    """A program with the reader's C code in it, which any bad access, overflow or leak ends."""
    if not shutil.which("cc"):
        pytest.skip("no C compiler")
    reader = C_CODE / "reader"
    subprocess.run(
        ["cc", *FLAGS, f"-I{reader}", *arguments, *reader.glob("*.c"), "-o", program], check=True, timeout=300
    )
    return program
