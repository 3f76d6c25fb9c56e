"""`slurmkit exec` puts this folder on PYTHONPATH, so any Python may run this as it starts, with or without slurmkit.

It makes Python before 3.13 obey PYTHON_CPU_COUNT, and then runs the sitecustomize that it would otherwise hide.
"""

import os
import sys

count = os.environ.get("PYTHON_CPU_COUNT", "")
if sys.version_info < (3, 13) and count and not count.strip("0123456789") and int(count) > 0:
    os.cpu_count = lambda count=int(count): count  # type: ignore[misc]
    os.cpu_count.__module__ = "os"  # these let it be pickled, as the real one can
    os.cpu_count.__name__ = os.cpu_count.__qualname__ = "cpu_count"

folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
this_module = sys.modules.pop("sitecustomize")  # Python 2 empties a module that nothing refers to
# With no other sitecustomize, this raises the ImportError that Python expects and ignores.
__import__("sitecustomize")
