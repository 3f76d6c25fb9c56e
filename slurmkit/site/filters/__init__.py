"""The two Lua files of the policy, cli_filter.lua and job_submit.lua: rendering, validating and reading them back."""
