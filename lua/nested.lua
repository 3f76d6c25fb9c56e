-- Whether an srun inside a step would wait for ever for what that step holds. The step's variables tell its nodes, CPUs
-- and GPUs. They tell neither its memory nor that it overlaps, so the filter gives it those in a variable of its own.
local use, site = ...
local process, values = use("process"), use("values")
local HOLDS = "SLURMKIT_STEP_HOLDS" -- "nothing", "unknown", or its MiB for each node or CPU, as in "50/cpu"
local nested = {}

local function memory_of(job)
  local per_cpu, per_node = values.mib(job:get("mem-per-cpu")), values.mib(job:get("mem"))
  local is_per_node = per_node and (not per_cpu or job:typed("^%-%-mem$", "^%-%-mem=") or job.written.mem)
  if is_per_node then return per_node, "node" end
  return per_cpu, "cpu"
end

local function what_it_holds(job, is_inside)
  if is_inside and process.variable(HOLDS) ~= "nothing" then return "unknown" end
  if job:any("overlap", "external-launcher") and not site.quirks.overlap_shares_only_cpus then return "nothing" end
  local mib, unit = memory_of(job)
  if mib and job:typed("^%-%-mem") then return ("%.0f/%s"):format(mib, unit) end
  return process.variable(HOLDS) and "" -- the inherited value is another step's
end

-- Tells the step's own sruns what it holds, where its variables would mislead them.
function nested.mark(job, is_inside)
  if rawget(_G, "slurmkit_listener") then return end -- `preview` shows only what changes the step
  local holds, export = what_it_holds(job, is_inside), job:get("export") or "ALL"
  if not holds or job:is_heterogeneous() then return end
  local others = (export:upper() == "NONE" or export:upper() == "NIL") and "" or export .. ","
  job:store("export", others .. HOLDS .. "=" .. holds)
end

-- The nodes of the job that the outer step leaves alone, and the fewest CPUs that the job has on a node.
local function room()
  local nodes, cpus = 0, math.huge
  for _, run in ipairs(process.job_cpus()) do nodes, cpus = nodes + run.nodes, math.min(cpus, run.cpus) end
  return nodes - (process.number("SLURM_STEP_NUM_NODES") or nodes), cpus
end

local function lacks_gpus(job, shape, nodes)
  local held, of_job = process.number("SLURM_GPUS_ON_NODE"), process.variable("SLURM_JOB_GPUS")
  if not process.variable("SLURM_STEP_GPUS") or job:get("gres") == "none" then return false end
  if not held then held = select(2, process.variable("SLURM_STEP_GPUS"):gsub("[^,]+", "")) end
  local wanted = use("ranges").bounds(shape.gpus)
  return not wanted or not of_job or math.ceil(wanted / nodes) > select(2, of_job:gsub("[^,]+", "")) - held
end

local function lacks_memory(job, cpus, held_cpus, job_cpus)
  local per_node, per_cpu = process.number("SLURM_MEM_PER_NODE"), process.number("SLURM_MEM_PER_CPU")
  if not per_node and not per_cpu then return false end
  local held, held_unit = (process.variable(HOLDS) or ""):match("^(%d+)/(%a+)$")
  held = held and held * (held_unit == "cpu" and held_cpus or 1) or per_node or per_cpu * held_cpus
  local wanted, unit = memory_of(job)
  return (wanted or 0) * (unit == "cpu" and cpus or 1) > (per_node or per_cpu * job_cpus) - held
end

-- Returns "memory" if that is all that it lacks, true if it lacks more or that cannot be told, and otherwise false.
function nested.would_wait(job)
  local holds = process.variable(HOLDS)
  if holds == "nothing" or holds == "unknown" then return holds == "unknown" end
  local free_nodes, job_cpus = room()
  local held_cpus, shape = process.number("SLURM_CPUS_ON_NODE"), use("shape")(job)
  if not held_cpus or job_cpus == math.huge or job:is_heterogeneous() then return true end
  local tasks, each = job:number("ntasks") or 1, job:number("cpus-per-task") or 1
  local nodes = math.min(job:number("nodes") or 1, tasks)
  local cpus = math.ceil(tasks / nodes) * each
  local names_nodes = job:typed("^%-[wxr]", "^%-%-nodel", "^%-%-exclud", "^%-%-rel")
  if nodes <= free_nodes and cpus <= job_cpus and not names_nodes then return false end
  local is_exact = job:any("exact") or (job:any("cpus-per-task") and not site.quirks.overlap_shares_only_cpus)
  if not is_exact or cpus > job_cpus - held_cpus or lacks_gpus(job, shape, nodes) then return true end
  return lacks_memory(job, cpus, held_cpus, job_cpus) and "memory"
end

return nested
