"""What a whole site wasted, for `slurmkit usage --all-users` and `--by`."""

GROUPINGS = ("user", "account", "partition", "name", "node")
