"""The file cli_filter.lua: rendered from settings, validated, and read back from where it is installed."""
