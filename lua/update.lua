-- A job as `scontrol update` would leave it: the controller's record, under the fields that change.
local use, site = ...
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

local function joined(...)
  local list = {}
  for field in table.concat({ ... }, " "):gmatch("%S+") do list[#list + 1] = field end
  return list
end

local CPUS = "num_tasks cpus_per_task ntasks_per_node min_cpus pn_min_cpus min_nodes max_nodes req_nodes features"
local GPUS = "tres_per_job tres_per_node tres_per_socket tres_per_task cpus_per_tres ntasks_per_tres ntasks_per_socket"
local MEMORY = "min_mem_per_node min_mem_per_cpu mem_per_tres"
local OF_CPUS, OF_SHAPE, OF_MEMORY = joined(CPUS), joined(CPUS, GPUS), joined(MEMORY)
-- The fields that each fact rests on, if it is not one of the job's shape.
local FIELDS_OF_FACT = {
  partition = { "partition" }, account = { "account" }, qos = { "qos" }, job_name = { "name" },
  directory = { "work_dir" }, time_minutes = { "time_limit", "partition" }, exclusive = { "shared" },
  memory_gb = joined(CPUS, GPUS, MEMORY, "partition"), memory_per_cpu_gb = joined(CPUS, GPUS, MEMORY, "partition"),
  command = {}, interactive = {}, user = {}, array_size = {},
}

-- The fields that the update changes. A hold or a release changes none, and a job that has started can only shrink.
function Update.changed_fields(request, record)
  local changed = fields.copy(request)
  changed.priority, changed.array_inx = nil, nil -- the latter is the number of tasks that may run at once
  for field, name in pairs(is_in_record) do
    if changed[field] == record[name] and not field:find("_nodes$") then changed[field] = nil end
  end
  if record.job_state % 256 ~= 0 then
    for _, field in ipairs(joined("time_limit", CPUS)) do changed[field] = nil end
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
  self.written, self.changes, self.unknown, self.unseen, self.ended_accepts = {}, {}, {}, {}, {}
  local is_recounted = changed.num_tasks or changed.cpus_per_task or changed.min_nodes
  self.least_cpus = changed.min_cpus or not is_recounted and record.min_cpus or nil
  self.most_nodes = changed.num_tasks or math.ceil(given.min_cpus / math.max(record.pn_min_cpus, 1))
  -- These releases give the job each node that it names.
  if changed.req_nodes and not site.quirks.nodelist_may_be_longer_than_job then
    given.max_nodes, self.most_nodes = nil, nil
  end
  setmetatable(self, Update):read()
  return self
end

-- What a rule sets is a change too, for the rules that follow.
function Update:store(name, value)
  Request.store(self, name, value)
  self.changed[fields.OPTIONS[name].field] = self.fields[fields.OPTIONS[name].field]
end

function Update:changes_any(names)
  for _, field in ipairs(names) do
    if self.changed[field] then return true end
  end
  return false
end

local function most_of(value) return select(2, ranges.bounds(value)) end

-- The record has the job's CPUs and the fewest on a node, but neither its tasks nor their CPUs.
function Update:shape()
  local shape, record, changed = use("shape")(self), self.record, self.changed
  local on_a_node, nodes = math.max(record.pn_min_cpus, 1), most_of(shape.nodes)
  local is_recounted = self:changes_any(OF_CPUS)
  local on_all_nodes = is_recounted and nodes * (changed.ntasks_per_node or on_a_node) or 0
  if not changed.num_tasks then shape.tasks = ranges.new(1, math.max(record.min_cpus, on_all_nodes, 1)) end
  if not changed.cpus_per_task then shape.cpus_per_task = ranges.new(1, on_a_node) end
  if is_recounted then
    local of_tasks = most_of(shape.tasks) * most_of(shape.cpus_per_task)
    local most = math.max(of_tasks, record.min_cpus, on_all_nodes, most_of(shape.cpus) or math.huge)
    local of_nodes = not changed.cpus_per_task and not changed.num_tasks and ranges.bounds(shape.nodes) * on_a_node
    shape.cpus = ranges.new(math.min(math.max(ranges.bounds(shape.cpus) or 1, of_nodes or 1), most), most)
    shape.cpus_per_node = ranges.new(math.min(ranges.bounds(shape.cpus_per_node) or 1, most), most)
  else
    shape.cpus_per_node = ranges.combine(math.max, shape.cpus_per_node, on_a_node)
  end
  if self:any("gpus-per-task") and not self:any("gpus") then
    local each = use("values").typed_gpus(self:get("gpus-per-task"))
    shape.gpus = ranges.times(each, shape.tasks)
    shape.gpus_per_node = ranges.new(each, most_of(shape.gpus))
  end
  if not changed.shared then shape.exclusive = nil end
  shape.memory_gb, shape.memory_per_cpu_gb = shape.memory({})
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
  self.is_affected = rule.commands.update or self.has_lost_exemption
  local holds, message, fix
  if rule.commands.update then
    self.known.command = "update"
    holds, message, fix = condition(rule, self)
    self.known.command = nil
  else
    holds, message, fix = Request.decide(self, rule, condition, acts)
  end
  for name in pairs(rule.insists_on or {}) do self:notice(name) end
  -- An update that may end an `accept` brings in every rule which that kept away.
  if rule.accepts and self.is_affected and not holds then
    self.has_lost_exemption, self.ended_accepts[#self.ended_accepts + 1] = true, rule
  end
  if self.is_affected or (rule.accepts and holds) then return holds, message, fix end
  self.unknown = {}
  return false
end

function Update:notice(name)
  local option = fields.OPTIONS[name]
  local is_changed = option and (self.changed[option.field] or (option.unit and self:changes_any(OF_MEMORY)))
    or (name == "constraint" and self.changed.prefer)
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

-- Whether the job may have this option, although neither its record nor the update shows it.
function Update:hides(name)
  local field = fields.OPTIONS[name].field
  return not is_in_record[field] and not self.changed[field]
end

-- The job as it is before the update, only to try the rule on.
function Update:before(rule)
  local before = Update.new(self.request, self.record, self.live_partitions, {})
  before.rule, before.has_lost_exemption = rule, true -- so that the rule counts, although nothing changes
  before.trace, before.tell = function() end, function() end
  return before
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

-- In a new partition, Slurm works the memory out again if that was the default. A job that asked for just as much
-- looks the same and keeps it, so only a greater default is taken for certain.
local function memory(job, fact)
  local kept, implied = Request.readers[fact](job, fact), use("implied")
  if not job.changed.partition or job:changes_any(OF_MEMORY) or not implied.is_default_memory(job, job.record) then
    return kept
  end
  local new = implied.default_memory(job, job.known.shape, fact)
  if not new or not kept then return nil end
  return ranges.new(ranges.bounds(new), math.max(most_of(new), most_of(kept)))
end

-- A record has only the tasks that Slurm has not split off, and an update of some tasks splits those off first.
local function array_size(job)
  local record = job.record
  if not record.array_task_cnt and (record.array_job_id or 0) == 0 then return 1 end
  return ranges.new(math.max(record.array_task_cnt or 1, 1), math.huge)
end

Update.readers = setmetatable({
  memory_gb = memory,
  memory_per_cpu_gb = memory,
  array_size = array_size,
}, { __index = Request.readers })

return Update
