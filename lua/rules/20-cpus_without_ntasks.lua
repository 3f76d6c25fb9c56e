-- With -c and no task count, srun starts as many tasks as fit, which on whole cores or nodes is more than one.
-- An srun that creates its job starts one task on each node.
local function run(job, _, site)
  local cpus = job:get("cpus-per-task")
  if not cpus or job:any((unpack or table.unpack)(site.task_count_options)) then return end
  local fix = (job:number("nodes") or 1) > 1 and "--ntasks-per-node=1" or "--ntasks=1"
  return "-c " .. cpus .. " without -n: a bare srun may run the program twice or more", "add " .. fix
end

return { name = "cpus_without_ntasks", level = "warn", commands = { "sbatch", "salloc" }, run = run }
