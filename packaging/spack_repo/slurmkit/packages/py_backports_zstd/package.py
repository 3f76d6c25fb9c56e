from spack.package import depends_on, license, version
from spack_repo.builtin.build_systems.python import PythonPackage


class PyBackportsZstd(PythonPackage):
    """Python 3.14's compression.zstd for earlier versions."""

    homepage = "https://github.com/rogdham/backports.zstd"
    pypi = "backports.zstd/backports_zstd-1.9.0.tar.gz"

    license("PSF-2.0")

    version("1.9.0", sha256="18d072683dbfb748642acb90a42a115d67486892828ef39601d1ccd35e7bbe66")

    depends_on("c", type="build")
    depends_on("python@3.10:3.13", type=("build", "link", "run"))
    depends_on("py-setuptools@80:", type="build")
