-- sbatch and salloc clear nothing, so the new job's steps get each variable unless one of its options replaces it.
local function harmful(job, process, site)
  local names = {}
  local function add(name, harms)
    if harms and process.variable(name) then names[#names + 1] = name end
  end
  -- A mask or a map names the parent's CPUs. It also outlives the job, in a tmux server for one.
  add("SLURM_CPU_BIND", (os.getenv("SLURM_CPU_BIND") or ""):find(":") and not job:typed("^%-%-cpu.bind"))
  if job.command == "srun" or not process.variable("SLURM_JOB_ID") then return names end
  for _, row in ipairs(site.inherited) do
    add(row[1], not job:any((unpack or table.unpack)(row, 2)))
  end
  -- One task for each node is what a job that names no count gets anyway.
  local counted = job:any("ntasks", "ntasks-per-node", "tasks-per-node")
  add("SLURM_NTASKS", not counted and process.number("SLURM_NTASKS") ~= (job:number("nodes") or 1))
  add("SLURM_MEM_PER_CPU", job:any("mem", "mem-per-gpu"))
  add("SRUN_CPUS_PER_TASK", os.getenv("SRUN_CPUS_PER_TASK") ~= job:get("cpus-per-task"))
  add("SLURM_STEPMGR", site.quirks.new_job_inherits_stepmgr and not job:any("stepmgr"))
  return names
end

local function run(job, process, site)
  local names = harmful(job, process, site)
  if #names == 0 then return end
  return "the new job inherits " .. table.concat(names, ", ") .. ", which can fail or slow its steps",
    'run eval "$(slurmkit env --clean)" in a subshell and submit from there, or use slurmkit.clean_env()'
end

return { name = "inherited_variables", level = "warn", commands = { "sbatch", "salloc", "srun" }, run = run }
