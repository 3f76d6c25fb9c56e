"""The policy of the benchmarks: rules like those of examples/policies, for the lab's one partition."""

TWENTY_RULES = """
default_partition = "batch"
rules = [
  { name = "interactive_time", when = "interactive", default.time = "1:00:00" },
  { name = "interactive_limits", when = 'interactive and (time_minutes > 240 or nodes > 1)', refuse = "too large" },
  { name = "gpu_jobs", when = "gpus > 0", default = { partition = "batch", mem = "{gpus_per_node * 60}G" } },
  { name = "gpu_needed", when = 'matches(partition, "gpu*") and gpus == 0', refuse = "no GPU", fix = "add --gpus=1" },
  { name = "gpu_type", when = 'gpus > 0 and gpu_type == "v100"', warn = "these are being retired" },
  { name = "cpus_for_each_gpu", when = "gpus > 0 and cpus_per_node > 32 * gpus_per_node", refuse = "too many CPUs" },
  { name = "memory_for_each_gpu", when = "gpus > 0 and memory_gb > 120 * gpus_per_node", refuse = "{memory_gb} GB" },
  { name = "idle_gpus", when = "exclusive and gpus_per_node == 1", warn = "one GPU would be idle" },
  { name = "time_needed", command = "sbatch", when = 'not given("time")', warn = "give --time" },
  { name = "big_memory", when = "memory_gb > 128", default.constraint = "bigmem" },
  { name = "wide", when = "nodes >= 3", default.switches = "1@60" },
  { name = "long", when = "time_minutes > 3 * 24 * 60", default.qos = "long" },
  { name = "all_memory", when = 'option("mem") == "0" and not exclusive', refuse = "add --exclusive" },
  { name = "urgent", when = 'qos == "urgent" and not in_group("staff")', refuse = "not for you" },
  { name = "students", when = 'in_group("users") and time_minutes > 720', set.time = "12:00:00" },
  { name = "mail", when = 'array_size > 100 and "ARRAY_TASKS" in option("mail-type")', refuse = "too much mail" },
  { name = "home", when = 'array_size > 100 and matches(directory, "/home/*")', warn = "use /scratch/{user}" },
  { name = "thin", when = "nodes > 1 and cpus_per_node < 32", warn = "use fewer nodes" },
  { name = "forbidden", when = 'given("reboot") or given("contiguous")', refuse = "not supported" },
  { name = "closed", when = 'account in ["old", "older"] or user == "gone"', refuse = "closed" },
]
"""
