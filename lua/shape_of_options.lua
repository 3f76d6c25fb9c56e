-- Runs shape.lua on a plain table of sbatch's options, for slurmkit/site/job_shape.py. Never installed.
local sources, limit_time = ...
local compile, modules = loadstring or load, {}
-- With no cluster to ask, a node may have as few as one GPU.
local site = { gpus_may_spread = true }

local function use(name)
  modules[name] = modules[name] or assert(compile(sources[name], "=" .. name))(use, site)
  return modules[name]
end

return function(options)
  local job = { command = "sbatch", options = options, is_set = options, texts = {} }
  limit_time()
  return use("shape")(setmetatable(job, use("job")))
end
