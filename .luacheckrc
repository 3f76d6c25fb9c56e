-- Slurm may be built with any Lua from 5.1 to 5.4.
std = "min"
read_globals = { "slurm", "loadstring", "unpack", table = { fields = { "unpack" } } }
