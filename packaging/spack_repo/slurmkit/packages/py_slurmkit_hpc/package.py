from pathlib import Path

from spack.package import depends_on, license, variant, version, when
from spack_repo.builtin.build_systems.python import PythonPackage


class PySlurmkitHpc(PythonPackage):
    """Tells a program, a user or an admin what Slurm really gave them, and helps them use it."""

    homepage = "https://example.org/slurmkit"
    git = Path(__file__).resolve().parents[5].as_uri()  # the clone that this recipe is in

    license("MIT")

    version("main", branch="main")

    variant("cluster", default=True, description="Run pools on several nodes")
    variant("gpu", default=False, description="Measure NVIDIA GPUs")

    depends_on("c", type="build")
    depends_on("py-setuptools@77:", type="build")

    depends_on("python@3.10:", type=("build", "link", "run"))  # Spack's py-tree-sitter needs 3.10
    depends_on("py-cffi@1.15:", type=("build", "run"))
    depends_on("py-charset-normalizer@3.4:", type=("build", "run"))
    depends_on("py-click@8.1:", type=("build", "run"))
    depends_on("py-cloudpickle@3:", type=("build", "run"))
    depends_on("py-clustershell@1.9:", type=("build", "run"))
    depends_on("py-lupa@2.1:", type=("build", "run"))
    depends_on("py-prometheus-client@0.14:", type=("build", "run"))
    depends_on("py-psutil@5.9:", type=("build", "run"))
    depends_on("py-rich@13:", type=("build", "run"))
    depends_on("py-threadpoolctl@3.1:", type=("build", "run"))
    depends_on("py-tomli", type=("build", "run"), when="^python@:3.10")
    depends_on("py-tomli-w@1:", type=("build", "run"))
    depends_on("py-tree-sitter@0.23:", type=("build", "run"))
    depends_on("py-tree-sitter-bash@0.23:", type=("build", "run"))
    depends_on("py-xopen@2.1:", type=("build", "run"))
    depends_on("py-xxhash@3.2:", type=("build", "run"))

    with when("+cluster"):
        depends_on("py-cryptography@42:", type=("build", "run"))
        depends_on("py-dask@2024.8:2026.11.0", type=("build", "run"))  # Spack's py-distributed does not bring it
        depends_on("py-distributed@2024.8:2026.11.0", type=("build", "run"))

    depends_on("py-nvidia-ml-py@11.450:", type=("build", "run"), when="+gpu")
