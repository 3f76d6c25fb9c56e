from spack.package import depends_on, license, version
from spack_repo.builtin.build_systems.python import PythonPackage


class PyXopen(PythonPackage):
    """Opens compressed files. Spack's own recipe ends at 1.6."""

    homepage = "https://github.com/pycompression/xopen"
    pypi = "xopen/xopen-2.1.0.tar.gz"

    license("MIT")

    version("2.1.0", sha256="06584821588f813563863b63d5e02568a4328661b7507ea38c432f24c69ea4b7")

    # isal and zlib-ng only make it faster, and Spack lacks the versions that it asks for.
    depends_on("python@3.10:", type=("build", "run"))
    depends_on("py-backports-zstd", type=("build", "run"), when="^python@:3.13")
    depends_on("py-setuptools@77.0.3:", type="build")
    depends_on("py-setuptools-scm@6.2:", type="build")
