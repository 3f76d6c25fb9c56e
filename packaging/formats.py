"""Turning a tree of files into a .deb with dpkg-deb, or an .rpm with rpmbuild."""

from __future__ import annotations

import shutil
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

MAINTAINER = "slurmkit <slurmkit@example.org>"
_DEB_SCRIPTS = {  # each step's script, and the first arguments for which it runs
    "before_install": ("preinst", "install | upgrade"),
    "after_install": ("postinst", "configure | abort-remove"),
    "before_removal": ("prerm", "remove"),
}
_RPM_SCRIPTS = {  # rpm's first argument is the number of versions that will be installed
    "before_install": ("pre", "*"),
    "after_install": ("post", "*"),
    "before_removal": ("preun", "0"),
}


@dataclass
class Package:
    name: str
    version: str
    revision: str
    summary: str
    root: Path
    """The files, as they will lie under /."""
    home: Path
    """The one directory that belongs to this package alone."""
    needs: dict[str, list[str]]
    """The dependencies, for each format."""
    licence: str = "MIT"
    family: str = ""
    """A name that it shares with the packages that cannot be installed beside it."""
    steps: str = ""
    """Shell code that defines the functions before_install, after_install and before_removal."""
    notes: list[str] = field(default_factory=list)
    """What to tell whoever built it."""

    def under_root(self, path: Path | str) -> Path:
        return self.root / Path(path).relative_to("/")

    def add(self, path: Path | str, data: bytes) -> Path:
        target = self.under_root(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(data)
        return target

    def scripts(self, table: dict[str, tuple[str, str]]) -> dict[str, str]:
        if not self.steps:
            return {}
        return {name: f'{self.steps}\ncase "$1" in {when}) {step} ;; esac\n' for step, (name, when) in table.items()}


def output_of(*command: str | Path) -> str:
    """Run a program. What it says on standard error goes to the user."""
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=1800, check=True).stdout.strip()


def _fields(fields: dict[str, str]) -> str:
    return "".join(f"{name}: {value}\n" for name, value in fields.items() if value)


def write_deb(package: Package, folder: Path) -> Path:
    architecture, version = output_of("dpkg", "--print-architecture"), f"{package.version}-{package.revision}"
    fields = {
        "Package": package.name,
        "Version": version,
        "Architecture": architecture,
        "Maintainer": MAINTAINER,
        "Section": "admin",
        "Priority": "optional",
        "Installed-Size": str(sum(path.lstat().st_size for path in package.root.rglob("*")) // 1024),
        "Depends": ", ".join(package.needs["deb"]),
        **dict.fromkeys(("Provides", "Conflicts", "Replaces"), package.family),
        "Description": package.summary,
    }
    control = package.add("/DEBIAN/control", _fields(fields).encode()).parent
    for name, script in package.scripts(_DEB_SCRIPTS).items():
        package.add(f"/DEBIAN/{name}", f"#!/bin/sh\n{script}".encode()).chmod(0o755)
    target = folder / f"{package.name}_{version}_{architecture}.deb"
    output_of("dpkg-deb", "--root-owner-group", "-Zgzip", "--build", package.root, target)
    shutil.rmtree(control)
    return target


def write_rpm(package: Package, folder: Path) -> Path:
    fields = {
        "Name": package.name,
        "Version": package.version,
        "Release": package.revision,
        "Summary": package.summary,
        "License": package.licence,
        "Packager": MAINTAINER,
        "AutoReqProv": "no",  # the libraries in the environment are for this package alone
        "Requires": ", ".join(package.needs["rpm"]),
        **dict.fromkeys(("Provides", "Conflicts"), package.family),
    }
    files = (Path("/", path.relative_to(package.root)) for path in package.root.rglob("*") if not path.is_dir())
    owned = [package.home, *sorted(path for path in files if not path.is_relative_to(package.home))]
    sections = {
        "description": f"{package.summary}.",
        "install": f'cp -a "{package.root}/." "%{{buildroot}}"',
        **{name: script.replace("%", "%%") for name, script in package.scripts(_RPM_SCRIPTS).items()},
        "files": "\n".join(["%defattr(-,root,root,-)", *map(str, owned)]),
    }
    with tempfile.TemporaryDirectory() as top:
        spec = Path(top, f"{package.name}.spec")
        spec.write_text(_fields(fields) + "".join(f"\n%{name}\n{text}\n" for name, text in sections.items()))
        # A distribution's macros would strip the libraries, rewrite #! lines and compile the modules again.
        macros = (f"_topdir {top}", "__spec_install_post %{nil}", "debug_package %{nil}", "_build_id_links none")
        output_of("rpmbuild", "--quiet", "-bb", *(f"--define={macro}" for macro in macros), spec)
        (built,) = Path(top).glob("RPMS/*/*.rpm")
        return Path(shutil.move(built, folder / built.name))


TOOLS = {"deb": "dpkg-deb", "rpm": "rpmbuild"}
WRITERS = {"deb": write_deb, "rpm": write_rpm}
