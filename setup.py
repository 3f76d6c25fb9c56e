"""Builds the C code where it can. Without a compiler, the package installs with the reader's Python twin alone."""

import shutil
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

MODULE = "slurmkit.host._native"
SOURCES = Path("c_ext/reader")
ABI3 = not sysconfig.get_config_var("Py_GIL_DISABLED")


class BuildWithCffi(build_ext):
    def build_extension(self, extension):
        if extension.name != MODULE:
            super().build_extension(extension)
            return
        import cffi

        ffi = cffi.FFI()
        declarations = (SOURCES / "reader.h").read_text().splitlines()
        ffi.cdef("\n".join(line for line in declarations if not line.startswith("#")))
        ffi.set_source(MODULE, '#include "reader.h"')
        glue = Path(self.build_temp, "_native.c")
        glue.parent.mkdir(parents=True, exist_ok=True)
        ffi.emit_c_code(str(glue))
        sources = extension.sources
        extension.sources = [*sources, str(glue)]
        try:
            super().build_extension(extension)
        finally:
            extension.sources = sources


class BuildWithSources(build_py):
    """The Lua rules and the SPANK plugin ship as source, since both are made for the site's own Slurm."""

    def run(self):
        super().run()
        if not self.editable_mode:
            packaged = Path(self.build_lib, "slurmkit/site/sources")
            shutil.rmtree(packaged, ignore_errors=True)
            for source in (*Path("lua").rglob("*.lua"), *Path("c_ext").rglob("*.[ch]")):
                (packaged / source).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, packaged / source)


reader = Extension(
    MODULE,
    sources=sorted(map(str, SOURCES.glob("*.c"))),
    depends=sorted(map(str, SOURCES.glob("*.h"))),
    include_dirs=[str(SOURCES)],
    define_macros=[("Py_LIMITED_API", "0x03090000")] if ABI3 else [],
    extra_compile_args=["-std=gnu11"],
    py_limited_api=ABI3,
    optional=True,
)

# It is a plain library, and is built as an extension only to be installed as one.
file_guard = Extension(
    "slurmkit.pool.worker._file_guard",
    sources=["c_ext/file_guard/file_guard.c"],
    libraries=["dl", "pthread"],
    extra_compile_args=["-std=gnu11"],
    py_limited_api=ABI3,
    optional=True,
)

setup(
    ext_modules=[reader, file_guard] if sys.platform == "linux" else [],
    cmdclass={"build_ext": BuildWithCffi, "build_py": BuildWithSources},
    options={"bdist_wheel": {"py_limited_api": "cp39"}} if ABI3 else {},
)
