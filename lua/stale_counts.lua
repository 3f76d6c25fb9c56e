-- salloc and srun, and sbatch for a later component, give a job's steps the counts that they sent to the controller.
-- Such a step fails if a rule there has left the job with less. Slurm itself passes on fewer nodes and less memory.
local use = ...
local COUNTS = { "ntasks", "ntasks-per-node", "cpus-per-task", "cpus-per-gpu", "gpus", "gres", "gpus-per-node",
  "gpus-per-task", "mem-per-gpu", "mem", "mem-per-cpu" }

-- "2", "a100:2" or "gpu:a100:2,nic", as the count of each kind.
local function counts(list)
  local found = {}
  for item in list:gmatch("[^,]+") do
    local kind, count = (":" .. item):match("^(.*)[:=](%d+[KMGTP]?)$")
    found[(kind or ":" .. item) .. ":"] = use("values").mib(count) or 1
  end
  return found
end

local function is_less(new, old)
  for kind, wanted in pairs(counts(old or "")) do
    local has = 0
    for other, count in pairs(counts(new or "")) do has = has + (other:sub(1, #kind) == kind and count or 0) end
    if has < wanted then return true end
  end
  return false
end

local function fails_a_step(job, name, sent)
  local old, per_node = sent[name], sent["ntasks-per-node"]
  if name == "mem" or name == "mem-per-cpu" then -- the step would have the variables of both
    return job.is_later_component and sent[name == "mem" and "mem-per-cpu" or "mem"]
  end
  if name == "ntasks" and not old and per_node then old = ("%.0f"):format(per_node * (job.sent.min_nodes or 1)) end
  return is_less(job:get(name), old)
end

-- `sent` has the options as they came, and `finding` is the engine's. Returns whether the job is refused.
return function(job, sent, finding)
  local level, is_stale = job.is_never_refused and "warn" or "refuse", false
  for _, name in ipairs(COUNTS) do
    if job.written[name] and fails_a_step(job, name, sent) then
      local option = "--" .. name .. "=" .. (job:get(name) or "none")
      job.rule, is_stale = job.written[name].rule, true
      local message = "the job must have " .. option .. ", but its steps would still ask for what you gave"
      finding(job, message, "submit it with " .. option .. " instead", level)
    end
  end
  return is_stale and level == "refuse"
end
