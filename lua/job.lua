-- The one place that reads Slurm's options table. An unset option reads as nil, "unset", "0", "-2" or a default,
-- depending on the option and the release, so this goes by Slurm's own list of the options that were set.
local use, site = ...
local Job = {}
Job.__index = Job

local function base_name(path) return path:match("[^/]*$") end

-- `written` is what the policy has set so far, in earlier components of a heterogeneous job too.
function Job.new(options, written)
  local self = { options = options, is_set = {}, written = written, argv = options.argv or {} }
  for name in slurm.json_cli_options(options):gmatch('"([%w_-]+)"%s*:') do self.is_set[name] = true end
  self.is_step = options.type == "srun" and self.is_set.jobid == true
  self.command = self.is_step and "step" or options.type
  self.changes, self.unknown, self.known, self.texts = {}, {}, {}, {}
  return setmetatable(self, Job)
end

-- The value, or nil if nothing set it. A step's options include those that srun takes from the job's variables.
function Job:get(name)
  if not self.is_set[name] then return nil end
  self.texts[name] = self.texts[name] or self.options[name] or "" -- Slurm searches all its options for each read
  return self.texts[name]
end

function Job:number(name)
  return self.is_set[name] and tonumber(self:get(name):match("^%d+") or "") or nil
end

-- The first of these options that is set.
function Job:any(name, other, ...)
  if self.is_set[name] then return name end
  if other then return self:any(other, ...) end
end

-- A flag gets no text, since from 25.11 --requeue takes an optional value and complains of any other.
function Job:store(name, value)
  self.options[name], self.texts = value == true and "" or value, {}
end

-- Writes with no check. A value from the site goes through changes.lua.
function Job:write(name, value, why)
  self:store(name, value)
  self.is_set[name], self.known = self.is_set[name] or true, {}
  self.written[name] = { value = self.options[name], job = self, rule = self.rule }
  self.tell("on_change", name)
  self.trace("set --" .. name .. (value == true and "" or "=" .. value) .. ": " .. why)
end

-- What a site's rule may ask.
function Job:fact(name) return use("facts").get(self, name) end
function Job:given(name) return use("facts").given(self, name) end
function Job:option(name) return use("facts").option(self, name) end
function Job:in_group(name) return use("facts").in_group(self, name) end
function Job:option_names() return self.is_set end
function Job.value(_, name) return site.values[name] end

-- lua/request.lua has these for a job in the controller, where less is certain.
function Job:may_be(commands) return commands[self.command] end
Job.is_surely = Job.may_be
function Job:decide(rule, condition) return condition(rule, self) end
function Job:shape() return use("shape")(self) end
function Job.is_in_rollout() return use("user").is_in_rollout() end
function Job.variable(_, name) return use("process").variable(name) end
function Job.partition(_, name) return site.cluster.partitions[name] end

-- Whose default memory holds there. A partition's, of either kind, hides both of the cluster's.
function Job.owner_of_memory(partition)
  return (partition.mib_per_cpu or partition.mib_per_node) and partition or site.cluster
end

-- A reservation may have a partition of its own.
function Job:default_partition() return not self:any("reservation") and site.slurms_default_partition or nil end

function Job:skips(name)
  for word in (self.skip or ""):gmatch("[%w_-]+") do
    if word == name or word == "all" then return true end
  end
  return false
end

-- With `enforce`, the filter stops acting once the controller may decide an earlier rule otherwise.
function Job:leaves_to_controller() return self.defers and not self.rule.needs_client end

-- One name, or several with commas. nil if the job names none and the settings do not say where it then goes.
function Job:partitions()
  if self.is_step then return use("process").variable("SLURM_JOB_PARTITION") end
  local named = self:get("partition")
  if named and named ~= "" then return named end
  local of_site = site.default_partition[self.command]
  return of_site and not self.is_update and not self:skips("defaults") and of_site or self:default_partition()
end

-- Whether the command line itself, before the program's name, has a word that matches one of these patterns.
function Job:typed(...)
  self.words = self.words or use("process").command_line()
  for i = 2, #self.words - #self.argv do
    for _, pattern in ipairs({ ... }) do
      if self.words[i]:match(pattern) then return true end
    end
  end
  return false
end

-- srun carries options over from one component to the next.
function Job:is_heterogeneous()
  return self:typed("^:$") or self:any("het-group", "pack-group") ~= nil
end

-- salloc's shell and mpirun's daemons are not the user's steps.
function Job:is_plumbing()
  return self:any("interactive", "external-launcher") ~= nil
    or site.mpi_daemons[base_name(self.argv[1] or "")] == true
end

local function python_module(argv)
  local i = 2
  while argv[i] and argv[i]:match("^%-%a") and not argv[i]:match("^%-[BEIOPSsu]*c") do
    local module = argv[i]:match("^%-[BEIOPSsu]*m(.*)")
    if module then return module ~= "" and module or argv[i + 1] end
    i = i + (argv[i]:match("^%-[WX]$") and 2 or 1)
  end
end

-- The program's name, if the site lists it as a helper. Its arguments never count.
function Job:helper()
  local program = base_name(self.argv[1] or "")
  local module = program:match("^python[%d.]*$") and python_module(self.argv)
  for _, helper in ipairs(site.helpers) do
    local pattern = "^" .. helper:gsub("%p", "%%%0"):gsub("%%%*", ".*")
    if program:match(pattern .. "$") then return program end
    if module and (module .. "."):match(pattern .. "%.") then return module end
  end
end

-- Why this step exists to run beside others, if it does.
function Job:runs_beside()
  local option, helper = self:any("pty", "resv-ports"), self:helper()
  return (option and "it has --" .. option) or (helper and helper .. " is a helper")
end

return Job
