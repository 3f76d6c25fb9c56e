"""The site's slurmkit.toml: its settings, its rules and its tests."""
