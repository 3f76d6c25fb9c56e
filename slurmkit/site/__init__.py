"""Site policy: the cli_filter and the SPANK plugin, from settings to installed files."""

from pathlib import Path

from slurmkit.errors import SlurmkitError

# A wheel has lua/ and c_ext/ in here. A checkout has them at its top.
_PACKAGED = Path(__file__).parent / "sources"
SOURCES = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[2]


class PolicyError(SlurmkitError):
    """Settings, or a site's files, that cannot be used as they are."""
