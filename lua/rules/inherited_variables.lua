-- sbatch and salloc clear nothing, so the new job's steps get each of these unless one of its options replaces it.
local REPLACED_BY = {
  { "SLURM_MEM_PER_NODE", "mem" },
  { "SLURM_MEM_PER_GPU", "mem-per-gpu" },
  { "SLURM_NTASKS_PER_NODE", "ntasks-per-node", "tasks-per-node" },
  { "SLURM_NTASKS_PER_GPU", "ntasks-per-gpu" },
  { "SLURM_TRES_PER_TASK", "cpus-per-task", "tres-per-task", "gpus-per-task" },
  { "SLURM_THREADS_PER_CORE", "threads-per-core" },
  { "SLURM_CPUS_PER_GPU", "cpus-per-gpu" },
  { "SLURM_GPUS", "gpus" },
  { "SLURM_GPUS_PER_NODE", "gpus-per-node" },
  { "SLURM_GPUS_PER_TASK", "gpus-per-task" },
}

local function harmful(request, process)
  local names = {}
  local function add(name, harms)
    if harms and process.variable(name) then names[#names + 1] = name end
  end
  -- A mask or a map names the parent's CPUs. It also outlives the job, in a tmux server for one.
  add("SLURM_CPU_BIND", (os.getenv("SLURM_CPU_BIND") or ""):find(":") and not request:typed("^%-%-cpu.bind"))
  if request.command == "srun" or not process.variable("SLURM_JOB_ID") then return names end
  for _, row in ipairs(REPLACED_BY) do
    add(row[1], not request:any((unpack or table.unpack)(row, 2)))
  end
  -- One task for each node is what a job that names no count gets anyway.
  local counted = request:any("ntasks", "ntasks-per-node", "tasks-per-node")
  add("SLURM_NTASKS", not counted and process.number("SLURM_NTASKS") ~= (request:number("nodes") or 1))
  add("SLURM_MEM_PER_CPU", request:any("mem", "mem-per-gpu"))
  add("SRUN_CPUS_PER_TASK", os.getenv("SRUN_CPUS_PER_TASK") ~= request:get("cpus-per-task"))
  return names
end

return function(request, process)
  local names = request.is_step and {} or harmful(request, process)
  if #names == 0 then return end
  return "the new job inherits " .. table.concat(names, ", ") .. ", which can fail or slow its steps",
    'run eval "$(slurmkit env --clean)" in a subshell and submit from there, or use slurmkit.clean_env()'
end
