"""The package of a site's filters and plugin, for the Slurm of this machine. site.sh puts them in force."""

from __future__ import annotations

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import click

from formats import Package
from slurmkit.cli import site_options
from slurmkit.cli.output import remark
from slurmkit.notation.releases import Release
from slurmkit.site import files
from slurmkit.site.config.settings import NO_FILE
from slurmkit.site.filters.kinds import CLI_FILTER, JOB_SUBMIT, LuaFile
from slurmkit.site.plugin import build, plugstack
from slurmkit.site.policy import install, placing
from slurmkit.slurm.conf import SlurmConf, has_slurms_plugins

FAMILY = "slurmkit-site"
HOME = Path("/usr/lib", FAMILY)


def _owner(query: tuple[str, ...], path: Path) -> str | None:
    """Return the installed package that has this file."""
    if not shutil.which(query[0]):
        return None
    done = subprocess.run([*query, path], capture_output=True, text=True, timeout=60, check=False)
    return None if done.returncode else done.stdout.partition(":")[0]


def _slurm_needs(release: Release, conf: SlurmConf) -> dict[str, list[str]]:
    """Tie the package to this release of the package with Slurm's own plugins, which every machine has."""
    needs: dict[str, list[str]] = {"deb": [], "rpm": []}
    if directory := next(filter(has_slurms_plugins, conf.plugin_directories(release)), None):
        plugin, after = min(directory.resolve().glob("select_*.so")), f"{release}.999"
        if name := _owner(("dpkg-query", "--search"), plugin):
            needs["deb"] = [f"{name} (>= {release})", f"{name} (<< {after})"]
        if name := _owner(("rpm", "--query", "--queryformat=%{NAME}:", "--file"), plugin):
            needs["rpm"] = [f"{name} >= {release}", f"{name} < {after}"]
    return needs


def _add_lua(package: Package, kind: LuaFile, lua: bytes, conf: SlurmConf) -> list[bytes]:
    """Add one of the policy's files. Returns each form of the site's own file that it can replace without loss."""
    path, own = placing.sites_own(kind, conf)
    if own and kind is JOB_SUBMIT and not files.users_can_read(path):
        fix = "make it readable, or use `slurmkit policy install` in place of a package"
        raise click.ClickException(f"users cannot read {path}, but could read the package's copy; {fix}")
    off = placing.without_rules(kind, own)
    package.add(HOME / f"{kind.plugin_type}.lua", lua)
    package.add(HOME / f"{kind.plugin_type}.off.lua", off)
    if line := kind.line_to_add(conf):
        package.notes.append(f"once every machine has the package, put {line} in slurm.conf")
    if not path.exists():
        return []
    package.add(HOME / kind.site_name, own)
    return [own, off]


def stage(root: Path, version: str, revision: str, config: Path, conf_dir: Path | None, *, force: bool) -> Package:
    conf, release = site_options.read_slurm_conf(conf_dir), site_options.release_or_installed(None)
    settings = site_options.read_settings(config, conf)
    trial = install.install(settings, release, conf, dry_run=True, force=force)
    for finding in (*trial.warnings, *trial.findings):
        remark(site_options.with_fix(finding))
    if trial.findings:
        raise click.ClickException("`slurmkit policy install` would refuse these settings, so nothing was built")
    settings = replace(settings, origin=NO_FILE)  # the other machines lack the file, and have no use for its name

    glibc, needs = platform.libc_ver()[1], _slurm_needs(release, conf)
    summary = f"This site's submission policy and SPANK plugin for Slurm {release}"
    package = Package(f"{FAMILY}-{release}", version, revision, summary, root, HOME, needs, family=FAMILY)
    if not any(needs.values()):
        package.notes.append(f"Slurm is not from a package here, so nothing keeps {package.name} from another release")
    if not conf.controller_answers:
        package.notes.append("the controller did not answer, so the rules were not compared with the partitions")
    needs["deb"].append(f"libc6 (>= {glibc})")
    needs["rpm"] += [f"glibc >= {glibc}", "coreutils", "grep"]

    values = {"release": str(release), "home": str(HOME)}
    lua = install.make_policy(settings, release, conf).lua
    for kind in (JOB_SUBMIT, CLI_FILTER):
        known = _add_lua(package, kind, lua[kind], conf) if kind in lua else []
        values[kind.plugin_type] = os.path.abspath(kind.path(conf))
        values[f"own_{kind.plugin_type}"] = " ".join(hashlib.sha256(one).hexdigest() for one in known)
    package.add(HOME / "LICENSE", (Path(__file__).parents[1] / "LICENSE").read_bytes())
    package.add(HOME / build.NAME, build.build(release))
    values["enforce"] = "yes" if settings.enforce else ""
    values["plugstack"] = os.path.abspath(plugstack.path_of(conf))
    values["line"] = plugstack.line_for(str(HOME / build.NAME), settings, plugstack.registered(conf))
    package.steps = "".join(f"{name}={shlex.quote(value)}\n" for name, value in values.items())
    package.steps += Path(__file__).with_name("site.sh").read_text()
    return package
