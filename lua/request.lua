-- A job as the controller gets it, with the methods of job.lua. Changes go to a copy of its fields.
local use, site = ...
local fields, facts, Job = use("fields"), use("facts"), use("job")
local listener = rawget(_G, "slurmkit_listener")
local Request = setmetatable({ is_in_controller = true, argv = {} }, Job)
Request.__index = Request

local function set_of(words)
  local set = {}
  for word in words:gmatch("%S+") do set[word] = true end
  return set
end

-- Slurm's commands fill these in from other options, so the request does not show whether the user gave them.
local MAY_BE_IMPLIED = set_of([[chdir cores-per-socket cpus-per-task gpus gpus-per-node gpus-per-task gres job-name
  mincpus nodes ntasks ntasks-per-core ntasks-per-node ntasks-per-socket sockets-per-node threads-per-core]])
local OF_SBATCH = set_of("error output")

Request.BATCH = { { command = "sbatch", interactive = false } }
Request.NOT_BATCH = {
  { command = "salloc", interactive = true },
  { command = "srun", interactive = false },
  { command = "srun", interactive = true },
}
local ANY = { Request.BATCH[1], (unpack or table.unpack)(Request.NOT_BATCH) }

-- Only the first component of a heterogeneous job has the script.
local function kinds_of(job, note)
  if job.has_script then return Request.BATCH end
  local kinds = job.is_later_component and ANY or Request.NOT_BATCH
  if not note then return kinds end
  for _, kind in ipairs(kinds) do
    if kind.command == note.job.command and (kind.command ~= "srun" or kind.interactive == (note.given.pty ~= nil)) then
      return { kind }
    end
  end
  return kinds
end

-- `note` is what the filter said of the request, if it did.
function Request.new(request, partitions, note)
  local given = fields.copy(request, fields.OF_RULES)
  local self = { request = request, fields = given, live_partitions = partitions, note = note, written = {} }
  self.changes, self.unknown, self.skip = {}, {}, note and type(note.job.skip) == "string" and note.job.skip
  self.has_script = request.script ~= nil -- Slurm copies the script for each read
  local offset = request.het_job_offset or 0
  self.is_later_component = offset > 0 and offset < fields.UNSET.min_cpus
  self.known_kinds = kinds_of(self, note)
  self.command = self.known_kinds[#self.known_kinds].command
  -- A library may ask for CPUs outright, and --overcommit shows only in that they are fewer than the tasks.
  local per_node, total = fields.implied_cpus(given)
  self.least_cpus = (given.min_cpus or 0) > total and not given.cpus_per_tres and given.min_cpus or nil
  self.overcommits = (given.min_cpus or total) < (given.num_tasks or 0) and not given.ntasks_per_tres
    and not given.tres_per_task
  if (given.pn_min_cpus or 0) <= per_node then given.pn_min_cpus = nil end
  setmetatable(self, Request):read()
  return self
end

function Request:read()
  local options = fields.read(self.fields)
  options.overcommit = self.overcommits and "set" or nil
  -- sbatch works a count of tasks out from these, but that does not let the job spread over more nodes.
  local per_gpu = self.fields.ntasks_per_tres
  if per_gpu and per_gpu * use("values").gres_gpus(options.gres) == self.fields.num_tasks then options.ntasks = nil end
  self.options, self.is_set, self.known = options, options, {}
  self.least_nodes = not options.nodes and self.fields.min_nodes -- with no most, it is not what --nodes gives
end

function Request:get(name) return self.options[name] end
Request.fact = facts.get

function Request:store(name, value)
  if not self.sent then
    self.sent = {}
    for field, old in pairs(self.fields) do self.sent[field] = old end
  end
  -- --gres and --gpus-per-node share a field, so a --gres with no GPUs must keep those of the other.
  local kept = name == "gres" and value ~= "none" and use("values").gres_gpus(value) == 0
    and (not self.note or self.note.given["gpus-per-node"]) and self:get("gpus-per-node")
  fields.write(self.fields, name, value == true and "" or value)
  if kept then fields.write(self.fields, "gpus-per-node", kept) end
  self:read()
end

function Request.replaces(_, name, rival) return fields.replaces(name, rival) end

-- The other option that setting this one takes away, which a cli_filter cannot do.
function Request:replaced(name)
  if name == "cpus-per-task" and self.note and self.note.given["tres-per-task"] then
    local cpus = (self.fields.tres_per_task or ""):match("%f[%w]cpu[:=]%d+")
    return cpus and "--tres-per-task=" .. cpus
  end
  local other = name == "mem" and "mem-per-cpu" or name == "mem-per-cpu" and "mem"
  return other and self:any(other) and "--" .. other .. "=" .. facts.shown(self, other)
end

-- Only sbatch sends its variables.
function Request:variable(name)
  local value = self.has_script and self.request.environment[name]
  if value ~= "" then return value end
end

function Request:kinds() return self.known_kinds end

function Request:may_be(commands)
  if commands.sbatch and commands.salloc and commands.srun then return true end
  for _, kind in ipairs(self:kinds()) do
    if commands[kind.command] then return true end
  end
  return false
end

function Request:is_surely(commands)
  if commands.sbatch and commands.salloc and commands.srun then return true end
  for _, kind in ipairs(self:kinds()) do
    if not commands[kind.command] then return false end
  end
  return true
end

function Request:is_in_rollout()
  for _, name in ipairs(site.rollout.groups) do
    if self:in_group(name) then return true end
  end
  return site.rollout.users[self:fact("user") or ""] == true
end

-- salloc looks like srun here, so a condition is certain only if it comes out the same for each command.
-- One that `acts` on the job is run at most once.
function Request:decide(rule, condition, acts)
  local commands = rule.commands
  if self:is_surely(commands) then
    local holds, message, fix = condition(rule, self)
    local depends_on_command = holds == nil and (self.unknown.command or self.unknown.interactive)
    if acts or not depends_on_command or self.lacks_record then return holds, message, fix end
  elseif acts then
    self.unknown.command = true
    return nil
  end
  local known, verdicts, message, fix = self.known, {}, nil, nil
  for _, kind in ipairs(self:kinds()) do
    local holds = false
    known.command, known.interactive = kind.command, kind.interactive
    if commands[kind.command] then holds, message, fix = condition(rule, self) end
    verdicts[tostring(holds)] = true
  end
  known.command, known.interactive = nil, nil
  local first = next(verdicts)
  if not next(verdicts, first) then return ({ ["true"] = true, ["false"] = false })[first], message, fix end
  self.unknown.command = true
end

function Request:only_the_client_knows(name)
  if self.written[name] then return false end
  if not fields.OPTIONS[name] or (OF_SBATCH[name] and not self.has_script) then return true end
  if name == "gpus" and not self.fields.ntasks_per_tres then return false end
  if name == "gres" and self.is_set.gres and ("," .. self.is_set.gres):gsub(",gpu%f[^%w][^,]*", "") ~= "" then
    return false -- it has more than --gpus-per-node could give
  end
  return MAY_BE_IMPLIED[name] and self.is_set[name] ~= nil
end

function Request:given(name)
  if not self:only_the_client_knows(name) then return self.written[name] ~= nil or facts.given(self, name) end
  if self.note and not facts.is_unrecorded(self, "--" .. name) then return self.note.given[name] ~= nil end
  self.unknown["--" .. name] = true
end

function Request:option(name)
  local given = self:given(name)
  if not given then return given == false and "" or nil end
  if self.is_set[name] then return facts.shown(self, name) end
  return self.note and type(self.note.given[name]) == "string" and self.note.given[name] or "set"
end

function Request:option_names()
  local names = {}
  for name in pairs(self.note and self.note.given or {}) do names[name] = true end
  for name in pairs(self.is_set) do names[name] = name ~= "overcommit" and self:given(name) or names[name] end
  if not self.note then self.unknown["the options as typed"] = true end
  return names
end

function Request:group_id() return self.request.group_id end

-- The controller cannot look up a user's groups, so these are the members that `install` found.
function Request:in_group(name)
  local is_member
  if listener then
    is_member = listener.in_group(name)
  elseif site.members[name] then
    is_member = site.members[name][self:fact("user") or ""] or tonumber(site.group_ids[name]) == self:group_id()
  end
  if is_member == nil then self.unknown["group " .. name] = true end
  return is_member
end

function Request:default_partition()
  local reservation = self.options.reservation and slurm.reservations[self.options.reservation]
  if reservation and reservation.partition then return reservation.partition end
  if listener and self.options.reservation then -- the stand-in for Slurm knows no reservation
    self.lacks_record = true
    return nil
  end
  for name, partition in pairs(self.live_partitions) do
    if partition.flag_default == 1 then return name end
  end
  return site.slurms_default_partition or nil
end

local function if_set(value) return value and value > 0 and value < fields.UNSET.time_limit and value or false end

-- What `install` found, with the defaults that the partition has now.
function Request:partition(name)
  local live, found = self.live_partitions[name], Job.partition(self, name)
  if not live then return found end
  return setmetatable({
    default_minutes = live.default_time == fields.UNSET.time_limit + 1 and math.huge or if_set(live.default_time),
    max_minutes = if_set(live.max_time),
    mib_per_cpu = if_set(live.def_mem_per_cpu),
    mib_per_node = if_set(live.def_mem_per_node),
  }, { __index = found })
end

-- The stand-in for Slurm may not know a user's defaults. Slurm itself has none only if it keeps no accounts.
local function unless_simulated(job, value)
  job.lacks_record = job.lacks_record or listener ~= nil
  return not listener and value or nil
end

-- With no DefaultQOS, Slurm takes the association's only QOS, or else "normal". The field assoc_qos would tell, but
-- reading it crashes slurmctld 24.11 if the job has no association.
local function default_qos(job)
  local request = job.request
  if request.default_qos then return request.default_qos end
  if not request.default_account then return unless_simulated(job, "normal") end
  return site.cluster.has_no_sole_qos and "normal" or nil
end

local function of_the_only_kind(job, key)
  local kinds = job:kinds()
  if not kinds[2] then return kinds[1][key] end
end

Request.readers = setmetatable({
  command = function(job) return of_the_only_kind(job, "command") end,
  interactive = function(job) return of_the_only_kind(job, "interactive") end,
  user = function(job) return job.request.user_name end,
  account = function(job)
    return facts.READERS.account(job) or job.request.default_account or unless_simulated(job, "")
  end,
  qos = function(job) return facts.READERS.qos(job) or default_qos(job) end,
  job_name = function(job) return job:get("job-name") end,
  directory = function(job) return facts.normal_path(job:get("chdir")) end,
}, { __index = facts.READERS })

return Request
