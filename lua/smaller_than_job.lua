-- Whether a step asks for less than its whole job. Rendered only for overlap = "whole-job".
local use = ...
local values = use("values")
local mib = values.mib

local function less(asked, granted) return asked ~= nil and granted ~= nil and asked < granted end

local function fewer_cpus(job, process)
  local total = 0
  for _, run in ipairs(process.job_cpus()) do total = total + run.cpus * run.nodes end
  local job_each = process.number("SLURM_CPUS_PER_TASK") or 1
  local tasks, each = job:number("ntasks"), job:number("cpus-per-task") or job_each
  local job_tasks = process.number("SLURM_NTASKS")
  local job_cpus = job_tasks and job_tasks * job_each or total
  local per_node = job:number("ntasks-per-node")
  return less(tasks and tasks * each, job_cpus) or (not tasks and each < job_each)
    or (job:typed("^%-%-n?tasks%-per%-node") and per_node ~= process.number("SLURM_NTASKS_PER_NODE"))
end

local function count_gpus(job)
  local gres = job:get("gres")
  if gres then return (values.gres_gpus(gres)) end
  return (values.typed_gpus(job:get("gpus") or job:get("gpus-per-node")))
end

local function fewer_gpus(job, process)
  return job:typed("^%-%-gres", "^%-%-gpus", "^%-G") and count_gpus(job) < (process.job_gpus() or math.huge)
end

return function(job, process)
  local nodes = process.number("SLURM_JOB_NUM_NODES")
  local job_mib, asked_mib = process.number("SLURM_MEM_PER_NODE"), mib(job:get("mem"))
  return job:any("exact") or fewer_cpus(job, process) or fewer_gpus(job, process)
    or less(job:number("nodes"), nodes)
    or (nodes ~= 1 and job:typed("^%-[wxr]", "^%-%-nodelist", "^%-%-exclude", "^%-%-relative"))
    or (asked_mib and asked_mib > 0 and asked_mib < (job_mib or math.huge))
    or less(mib(job:get("mem-per-cpu")), process.number("SLURM_MEM_PER_CPU") or math.huge)
end
