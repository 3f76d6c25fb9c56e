import subprocess
import sys


def run_slurmkit(*arguments, **options):
    """Run the command on this machine, as a user would."""
    argv = [sys.executable, "-m", "slurmkit", *map(str, arguments)]
    return subprocess.run(argv, capture_output=True, text=True, timeout=120, check=False, **options)
