-- A job as `scontrol update` would leave it: the controller's record, under the fields that change.
local use = ...
local fields, ranges, Request = use("fields"), use("ranges"), use("request")
local Update = setmetatable({ is_update = true, command = "sbatch" }, Request)
Update.__index = Update

local IN_THE_RECORD = [[account comment cpus_per_tres features licenses max_nodes mem_per_tres min_cpus min_mem_per_cpu
  min_mem_per_node min_nodes name partition pn_min_cpus qos reservation std_err std_out time_limit time_min
  tres_per_job tres_per_node tres_per_socket tres_per_task wckey work_dir]]
local is_in_record = {}
for field in IN_THE_RECORD:gmatch("%S+") do is_in_record[field] = field == "reservation" and "resv_name" or field end
-- Slurm fills these in, so the record does not show whether the user gave them.
local FILLED_IN = { account = true, partition = true, qos = true, time = true, mem = true, ["mem-per-cpu"] = true }

local OF_CPUS = { "num_tasks", "cpus_per_task", "ntasks_per_node", "min_cpus", "pn_min_cpus", "min_nodes", "max_nodes" }
local OF_SHAPE = { "tres_per_job", "tres_per_node", "tres_per_socket", "tres_per_task", "cpus_per_tres", "req_nodes",
  "ntasks_per_tres", "ntasks_per_socket", (unpack or table.unpack)(OF_CPUS) }
local OF_MEMORY = { "min_mem_per_node", "min_mem_per_cpu", "mem_per_tres", (unpack or table.unpack)(OF_SHAPE) }
-- The fields that each fact rests on, if it is not one of the job's shape.
local FIELDS_OF_FACT = {
  partition = { "partition" }, account = { "account" }, qos = { "qos" }, job_name = { "name" },
  directory = { "work_dir" }, time_minutes = { "time_limit" }, memory_gb = OF_MEMORY, memory_per_cpu_gb = OF_MEMORY,
  exclusive = { "shared" }, command = {}, interactive = {}, user = {}, array_size = {},
}

-- The fields that the update changes. A hold or a release changes none, and a job that has started can only shrink.
function Update.changed_fields(request, record)
  local changed = fields.copy(request)
  changed.priority, changed.array_inx = nil, nil -- the latter is the number of tasks that may run at once
  for field, name in pairs(is_in_record) do
    if changed[field] == record[name] and not field:find("_nodes$") then changed[field] = nil end
  end
  if record.job_state % 256 ~= 0 then
    for _, field in ipairs({ "time_limit", "req_nodes", (unpack or table.unpack)(OF_CPUS) }) do changed[field] = nil end
  end
  return changed
end

function Update.new(request, record, partitions, changed)
  local given = {}
  for field, name in pairs(is_in_record) do
    if record[name] ~= fields.UNSET[field] then given[field] = record[name] end
  end
  if changed.min_mem_per_node or changed.min_mem_per_cpu then fields.write(given, "mem", nil) end
  if changed.min_nodes then given.max_nodes = changed.min_nodes end
  for field, value in pairs(changed) do given[field] = value end
  local self = { request = request, record = record, fields = given, live_partitions = partitions, changed = changed }
  self.written, self.changes, self.unknown, self.least_cpus = {}, {}, {}, given.min_cpus
  self.most_nodes = given.num_tasks or math.floor((given.min_cpus or 1) / math.max(given.pn_min_cpus or 1, 1))
  setmetatable(self, Update):read()
  return self
end

function Update:changes_any(names)
  for _, field in ipairs(names) do
    if self.changed[field] then return true end
  end
  return false
end

-- The record has the job's CPUs, but neither its tasks nor their CPUs.
function Update:shape()
  local shape, record = use("shape")(self), self.record
  local function at_least(value) return value and ranges.new(ranges.bounds(value), math.huge) end
  local is_one_cpu = record.min_cpus == 1
  if not self.changed.num_tasks and not is_one_cpu then shape.tasks = ranges.new(1, record.min_cpus) end
  if not self.changed.cpus_per_task then shape.cpus_per_task = ranges.new(1, record.pn_min_cpus) end
  if self:changes_any(OF_CPUS) and not is_one_cpu then
    shape.cpus, shape.cpus_per_node = at_least(shape.cpus), at_least(shape.cpus_per_node)
  elseif record.pn_min_cpus > 1 then
    shape.cpus_per_node = ranges.combine(math.max, shape.cpus_per_node, record.pn_min_cpus)
  end
  if self:any("gpus-per-task") and not self:any("gpus") then
    local each = use("values").typed_gpus(self:get("gpus-per-task"))
    shape.gpus = ranges.times(each, shape.tasks)
    shape.gpus_per_node = ranges.new(each, select(2, ranges.bounds(shape.gpus)))
  end
  if not self.changed.shared then shape.exclusive = nil end
  shape.memory_gb, shape.memory_per_cpu_gb = shape.memory()
  return shape
end

function Update:kinds()
  self.known_kinds = self.known_kinds or (self.record.script and Request.BATCH or Request.NOT_BATCH)
  return self.known_kinds
end

function Update:may_be(commands)
  return commands.update or Request.may_be(self, commands)
end

-- A rule counts only if the update changes something that it reads or sets, so an old job can still be renamed.
function Update:decide(rule, condition, acts)
  self.is_affected = rule.commands.update
  local holds, message, fix
  if rule.commands.update then
    self.known.command = "update"
    holds, message, fix = condition(rule, self)
    self.known.command = nil
  else
    holds, message, fix = Request.decide(self, rule, condition, acts)
  end
  for name in pairs(rule.insists_on or {}) do self:notice(name) end
  if self.is_affected then return holds, message, fix end
  self.unknown = {}
  return false
end

function Update:notice(name)
  local option = fields.OPTIONS[name]
  local is_changed = option and (self.changed[option.field] or (option.unit and self:changes_any(OF_MEMORY)))
  self.is_affected = self.is_affected or is_changed
  return is_changed
end

function Update:fact(name)
  self.is_affected = self.is_affected or self:changes_any(FIELDS_OF_FACT[name] or OF_SHAPE)
  return Request.fact(self, name)
end

function Update:only_the_client_knows(name)
  local option = fields.OPTIONS[name]
  if self:notice(name) or self.written[name] then return false end
  if not option or not is_in_record[option.field] then return true end
  return (FILLED_IN[name] and self.is_set[name] ~= nil) or Request.only_the_client_knows(self, name)
end

function Update:option(name)
  self:notice(name)
  if self.is_set[name] and name ~= "nodes" then return use("facts").shown(self, name) end
  return Request.option(self, name)
end

function Update:option_names()
  local names = {}
  for name in pairs(fields.read(self.changed)) do names[name] = self:notice(name) and true end
  return names
end

function Update:group_id() return self.record.group_id end

Update.readers = setmetatable({
  array_size = function(job) return job.record.array_task_cnt or 1 end,
}, { __index = Request.readers })

return Update
