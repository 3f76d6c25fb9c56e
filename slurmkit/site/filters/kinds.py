"""The two Lua files that Slurm can run on a submission, and how slurm.conf enables each."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from slurmkit.slurm.conf import SlurmConf


class LuaFile(NamedTuple):
    plugin_type: str
    setting: str
    hooks: tuple[str, ...]
    noun: str
    """What messages call it."""
    without_it: str
    """What Slurm does if the file is enabled and missing."""

    @property
    def site_name(self) -> str:
        """The name under which `install` sets the site's own file aside."""
        return f"{self.plugin_type}.site.lua"

    def path(self, conf: SlurmConf) -> Path:
        return conf.filter_path if self is CLI_FILTER else conf.directory / f"{self.plugin_type}.lua"

    def is_among(self, plugins: str) -> bool:
        return any(name.strip() in ("lua", f"{self.plugin_type}/lua") for name in plugins.split(","))

    def line_to_add(self, conf: SlurmConf) -> str | None:
        """Return the line that slurm.conf lacks, with the plugins that it has already."""
        plugins = conf.value(self.setting)
        if self.is_among(plugins):
            return None
        return f"{self.setting}={plugins},lua" if plugins else f"{self.setting}=lua"

    def why_it_must_stay(self, conf: SlurmConf) -> str | None:
        """Return what to do before the file can go."""
        if not self.line_to_add(conf):
            return f"take lua out of {self.setting} in slurm.conf"
        if self.is_among(conf.running_value(self.setting) or ""):
            return f"the controller still has lua in {self.setting}, so run `scontrol reconfigure`"
        if conf.unread:
            return f"{conf.unread[0]} cannot be read, so make sure that {self.setting} has no lua"
        return None


CLI_FILTER = LuaFile(
    "cli_filter",
    "CliFilterPlugins",
    ("slurm_cli_setup_defaults", "slurm_cli_pre_submit", "slurm_cli_post_submit"),
    "filter",
    "Slurm fails every submission",
)
JOB_SUBMIT = LuaFile(
    "job_submit",
    "JobSubmitPlugins",
    ("slurm_job_submit", "slurm_job_modify"),
    "job_submit.lua",
    "slurmctld does not start",
)
