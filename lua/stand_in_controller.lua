-- Slurm's side of the job_submit interface, inside sandbox.lua. Never installed.
-- luacheck: globals slurm slurmkit_listener
local source, path, listener, limit_time = ...
local compile, modules = loadstring or load, {}
local site, sources = assert(compile(source:match("^(.*)\nreturn load_hooks%(") .. "\nreturn site, sources"))()
slurmkit_listener = listener

local function use(name)
  modules[name] = modules[name] or assert(compile(sources[name], "=" .. name))(use, site)
  return modules[name]
end
local fields = use("fields")

slurm.log_user, slurm.user_msg = slurm.log_info, print
slurm.log_error = function() end
slurm.log_info = function(...) listener.on_log(string.format(...)) end
slurm.NO_VAL16, slurm.INFINITE, slurm.reservations, slurm.jobs = 65534, 4294967295, {}, {}

local status = assert(compile(source, "@" .. path))()
assert((tonumber(status) or 0) == 0, "it returned an error")
for _, hook in ipairs({ "slurm_job_submit", "slurm_job_modify" }) do
  assert(type(rawget(_G, hook)) == "function", "it does not define " .. hook)
end

local UNSET = { bitflags = 0, het_job_offset = slurm.NO_VAL }
for name, unset in pairs(fields.UNSET) do UNSET[name] = type(unset) == "number" and unset or nil end

-- As Slurm's own table, it has one field for both kinds of memory.
local function as_slurms(given)
  local function set(_, name, value)
    if name:find("^min_mem_per_") then given.min_mem_per_cpu, given.min_mem_per_node = nil, nil end
    given[name == "gres" and "tres_per_node" or name] = value ~= "" and value or nil
  end
  local function get(_, name) return given[name == "gres" and "tres_per_node" or name] or UNSET[name] end
  return setmetatable({}, { __index = get, __newindex = set })
end

local function fields_of(options)
  local given = {}
  for name, value in pairs(options) do
    if fields.OPTIONS[name] and name ~= "gpus-per-node" then pcall(fields.write, given, name, value) end
  end
  if options["gpus-per-node"] and use("values").gres_gpus(given.tres_per_node) == 0 then
    fields.write(given, "gpus-per-node", options["gpus-per-node"])
  end
  given.tres_per_task = given.tres_per_task or options["tres-per-task"]
  given.cpus_per_task = tonumber(fields.read(given)["cpus-per-task"] or "")
  return given
end

-- Slurm's commands work out a job's CPUs before they send it.
local function with_cpus(given, options)
  local per_node, total = fields.implied_cpus(given)
  given.pn_min_cpus = math.max(given.pn_min_cpus or 0, per_node)
  given.min_cpus = options.overcommit and (given.min_nodes or 1) or total
  return given
end

local function partitions()
  local list = {}
  for name, found in pairs(site.cluster.partitions) do
    list[name] = {
      name = name,
      flag_default = name == site.slurms_default_partition and 1 or 0,
      default_time = found.default_minutes or slurm.NO_VAL,
      max_time = found.max_minutes or slurm.INFINITE,
      def_mem_per_cpu = found.mib_per_cpu,
      def_mem_per_node = found.mib_per_node,
    }
  end
  return list
end

-- What the controller keeps of a waiting job.
local function record_of(options, about)
  local record = with_cpus(fields_of(options), options)
  record.job_id, record.job_state, record.resv_name = 1, 0, record.reservation
  record.user_id, record.script = about.user_id, about.script
  if options.array then
    local job = setmetatable({ options = options, is_set = options, texts = {} }, use("job"))
    record.array_job_id = 1
    record.array_task_cnt = not about.is_of_tasks and use("facts").READERS.array_size(job) or nil
  end
  local tasks = record.num_tasks
  local for_tasks = tasks and record.ntasks_per_node and math.ceil(tasks / record.ntasks_per_node)
  record.min_nodes = math.min(record.min_nodes or for_tasks or 1, tasks or math.huge)
  record.max_nodes = math.min(record.max_nodes or 0, tasks or math.huge)
  record.partition = record.partition or site.slurms_default_partition or nil
  record.account, record.qos = record.account or about.default_account, record.qos or about.default_qos
  local first = site.cluster.partitions[(record.partition or ""):match("^[^,]*")] or {}
  local owner = use("job").owner_of_memory(first)
  record.time_limit = record.time_limit or first.default_minutes
  if not (record.min_mem_per_cpu or record.min_mem_per_node or record.mem_per_tres) then
    record.min_mem_per_cpu, record.min_mem_per_node = owner.mib_per_cpu, owner.mib_per_node
  end
  return record
end

-- `about` has the fields that no option gives. With `job`, the options are an update of a job that has those.
-- Returns Slurm's status, and the options that are then different.
return function(options, about, job)
  local given = fields_of(options)
  if not job then with_cpus(given, options) end
  for name, value in pairs(about) do given[name] = given[name] or value end
  given.environment = about.environment or {}
  local request = as_slurms(given)
  local before = fields.read(fields.copy(request))
  limit_time()
  local result
  if job then
    result = _G.slurm_job_modify(request, record_of(job, about), partitions(), about.user_id)
  else
    result = _G.slurm_job_submit(request, partitions(), about.user_id)
  end
  local after, changed = fields.read(fields.copy(request)), {}
  for name in pairs(fields.OPTIONS) do
    if after[name] ~= before[name] then changed[name] = after[name] or false end
  end
  return tonumber(result) or 0, changed
end
