"""The programs that start a job's ranks. The Lua rules and the plugin are given these lists."""

# What mpirun starts on each node. These need the whole job, and Slurm 23.11 marks them with --external-launcher.
MPI_DAEMONS = ("orted", "prted", "hydra_pmi_proxy", "hydra_bstrap_proxy", "pmi_proxy")
RANK_LAUNCHERS = (*MPI_DAEMONS, "mpirun", "mpiexec", "torchrun")
