-- Whether a step asks for less than its whole job. Rendered only for overlap = "whole-job".
local function mib(text)
  local number, unit = (text or ""):match("^(%d+)(%a?)")
  return number and number * 1024 ^ (("MGTP"):find(unit:upper(), 1, true) or 1) / 1024
end

local function less(asked, granted) return asked ~= nil and granted ~= nil and asked < granted end

local function fewer_cpus(request, process)
  local total = 0
  for _, run in ipairs(process.job_cpus()) do total = total + run.cpus * run.nodes end
  local job_each = process.number("SLURM_CPUS_PER_TASK") or 1
  local tasks, each = request:number("ntasks"), request:number("cpus-per-task") or job_each
  local job_tasks = process.number("SLURM_NTASKS")
  local job_cpus = job_tasks and job_tasks * job_each or total
  local per_node = request:number("ntasks-per-node")
  return less(tasks and tasks * each, job_cpus) or (not tasks and each < job_each)
    or (request:typed("^%-%-n?tasks%-per%-node") and per_node ~= process.number("SLURM_NTASKS_PER_NODE"))
end

-- As count_gres_gpus and count_typed_gpus in slurmkit/notation/gres.py. A test holds them equal.
local function count_gpus(request)
  local count, gres = 0, request:get("gres")
  for item in (gres or request:get("gpus") or request:get("gpus-per-node") or ""):gmatch("[^,]+") do
    if not gres or (item:gsub("^gres[:/]", "") .. ":"):match("^gpu[:=]") then
      count = count + tonumber((":" .. item):match("[:=](%d+)$") or 1)
    end
  end
  return count
end

local function fewer_gpus(request, process)
  return request:typed("^%-%-gres", "^%-%-gpus", "^%-G") and count_gpus(request) < (process.job_gpus() or math.huge)
end

return function(request, process)
  local nodes = process.number("SLURM_JOB_NUM_NODES")
  local job_mib, asked_mib = process.number("SLURM_MEM_PER_NODE"), mib(request:get("mem"))
  return request:any("exact") or fewer_cpus(request, process) or fewer_gpus(request, process)
    or less(request:number("nodes"), nodes)
    or (nodes ~= 1 and request:typed("^%-[wxr]", "^%-%-nodelist", "^%-%-exclude", "^%-%-relative"))
    or (asked_mib and asked_mib > 0 and asked_mib < (job_mib or math.huge))
    or less(mib(request:get("mem-per-cpu")), process.number("SLURM_MEM_PER_CPU") or math.huge)
end
