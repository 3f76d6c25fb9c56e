"""What can be checked of packaging/ without building a package. tests/cluster/test_packages.py has the rest."""

import ast
import shutil
import subprocess
import sys

import pytest
from packaging.requirements import Requirement

from slurmkit.cli.group import COMMANDS
from tests.cluster.harness import CHECKOUT, tomllib

RECIPE = CHECKOUT / "packaging/spack_repo/slurmkit/packages/py_slurmkit_hpc/package.py"


def evaluate(module, expression):
    """Evaluate in a module of packaging/. It gets a process of its own, since making man pages changes the commands."""
    argv = [sys.executable, "-c", f"from {module} import *; print({expression})"]
    return ast.literal_eval(subprocess.check_output(argv, cwd=CHECKOUT / "packaging", text=True, timeout=60))


def test_every_command_has_a_man_page_with_its_example():
    pages = evaluate("command_package", "dict(man_pages(group, 'slurmkit', None, '1.0'))")
    assert {"slurmkit", "slurmkit-policy-install", *(f"slurmkit-{name}" for name in COMMANDS)} <= set(pages)
    assert all(f"slurmkit-{name}(1)" in pages["slurmkit"] for name in COMMANDS)
    assert not [name for name, page in pages.items() if "\b" in page or "..." in page.splitlines()[2]]
    assert ".nf\nExample:\n  sudo slurmkit policy uninstall\n.fi" in pages["slurmkit-policy-uninstall"]


@pytest.mark.skipif(not shutil.which("dpkg"), reason="it needs dpkg")
def test_versions_keep_their_order():
    releases = ("0.1.0", "0.2.0.dev0", "0.2.0a1", "0.2.0rc1", "0.2.0", "0.2.0.post1", "0.2.1", "0.10.0")
    versions = evaluate("packages", f"list(map(package_version, {releases}))")
    for earlier, later in zip(versions, versions[1:]):
        assert subprocess.call(["dpkg", "--compare-versions", f"{earlier}-9", "lt", f"{later}-1"], timeout=30) == 0


def test_the_spack_recipe_has_the_dependencies_of_pyproject_toml():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    wanted = set()
    for needed in map(Requirement, (*project["dependencies"], *extras["cluster"], *extras["gpu"])):
        if not needed.marker or needed.marker.evaluate({"python_version": "3.10", "sys_platform": "linux"}):
            bounds = {one.operator: one.version for one in needed.specifier}
            wanted.add(f"py-{needed.name.lower()}" + (f"@{bounds['>=']}:{bounds.get('<=', '')}" if bounds else ""))
    calls = (node for node in ast.walk(ast.parse(RECIPE.read_text())) if isinstance(node, ast.Call))
    given = {call.args[0].value for call in calls if getattr(call.func, "id", "") == "depends_on"}
    assert wanted <= given
    assert {spec.partition("@")[0] for spec in given - wanted} == {"c", "python", "py-setuptools", "py-dask"}
