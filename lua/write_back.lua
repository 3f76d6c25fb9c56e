-- Giving the controller's request what the rules set, with all that sbatch would have worked out from it.
local use = ...
local fields = use("fields")
local BIT_OF_FIELD = { num_tasks = 2 ^ 14, cpus_per_task = 2 ^ 15 } -- they mark the count as given
local OF_CPUS = { "num_tasks", "cpus_per_task", "ntasks_per_node", "min_nodes", "pn_min_cpus" }

local function recount_cpus(job)
  local given, sent = job.fields, job.sent
  for _, field in ipairs(OF_CPUS) do
    if given[field] ~= sent[field] then
      local per_node, total = fields.implied_cpus(given)
      given.pn_min_cpus = math.max(per_node, given.pn_min_cpus or 0)
      if not job.overcommits and (given.num_tasks or not job.is_update) then given.min_cpus = total end
      return
    end
  end
end

return function(job)
  local request, given, sent = job.request, job.fields, job.sent
  recount_cpus(job)
  for field, value in pairs(given) do
    if value ~= sent[field] then
      request[field] = value
      local bit = BIT_OF_FIELD[field]
      if bit and math.floor(request.bitflags / bit) % 2 == 0 then request.bitflags = request.bitflags + bit end
    end
  end
  -- The script's sruns take their options from variables, which sbatch has set already.
  for name in pairs(job.has_script and job.written or {}) do
    local field = fields.OPTIONS[name].field
    for _, variable in ipairs(given[field] ~= sent[field] and use("option_forms")[name].variables or {}) do
      request.environment[variable] = job:get(name)
    end
  end
  if job.has_script and given.tres_per_task ~= sent.tres_per_task then
    if job:variable("SLURM_TRES_PER_TASK") then request.environment.SLURM_TRES_PER_TASK = given.tres_per_task end
  end
end
