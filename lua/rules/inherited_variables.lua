-- sbatch and salloc clear nothing, so the new job's steps get each variable unless one of its options replaces it.
local function harmful(request, process, site)
  local names = {}
  local function add(name, harms)
    if harms and process.variable(name) then names[#names + 1] = name end
  end
  -- A mask or a map names the parent's CPUs. It also outlives the job, in a tmux server for one.
  add("SLURM_CPU_BIND", (os.getenv("SLURM_CPU_BIND") or ""):find(":") and not request:typed("^%-%-cpu.bind"))
  if request.command == "srun" or not process.variable("SLURM_JOB_ID") then return names end
  for _, row in ipairs(site.inherited) do
    add(row[1], not request:any((unpack or table.unpack)(row, 2)))
  end
  -- One task for each node is what a job that names no count gets anyway.
  local counted = request:any("ntasks", "ntasks-per-node", "tasks-per-node")
  add("SLURM_NTASKS", not counted and process.number("SLURM_NTASKS") ~= (request:number("nodes") or 1))
  add("SLURM_MEM_PER_CPU", request:any("mem", "mem-per-gpu"))
  add("SRUN_CPUS_PER_TASK", os.getenv("SRUN_CPUS_PER_TASK") ~= request:get("cpus-per-task"))
  add("SLURM_STEPMGR", site.quirks.new_job_inherits_stepmgr and not request:any("stepmgr"))
  return names
end

return function(request, process, site)
  local names = request.is_step and {} or harmful(request, process, site)
  if #names == 0 then return end
  return "the new job inherits " .. table.concat(names, ", ") .. ", which can fail or slow its steps",
    'run eval "$(slurmkit env --clean)" in a subshell and submit from there, or use slurmkit.clean_env()'
end
