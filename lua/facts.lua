-- What a site's rule can know of a submission. Each is nil where Slurm's choice is not certain.
local use = ...
local values = use("values")
local facts = {}

-- In `replay`, a job that was rebuilt from Slurm's records lacks some facts and options.
local listener = rawget(_G, "slurmkit_listener")
local function is_unrecorded(job, name)
  if not (listener and listener.is_rebuilt and listener.is_unrecorded(name)) then return false end
  job.lacks_record = true
  return true
end
facts.is_unrecorded = is_unrecorded

-- Slurm takes the name of an account or a QOS in any case.
local function name_in_accounting(job, option, variable)
  local name = job:get(option) or (job.is_step and job:variable(variable))
    or select(2, use("implied").from_site_defaults(job, { [option] = true }))
  if name and name ~= "" then return name:lower() end
  job.lacks_default = true
end

local function job_name(job)
  if job:any("job-name") then return job:get("job-name") end
  if job:any("wrap") then return "wrap" end
  -- Of salloc's command, some releases show a filter nothing, and some name the job "interactive" anyway.
  if job.command ~= "salloc" and job.argv[1] then return job.argv[1]:match("[^/]*$") end
end

-- Slurm leaves `--chdir=../x/` as it is.
function facts.normal_path(path)
  local parts = {}
  for part in (path or ""):gmatch("[^/]+") do
    if part == ".." then
      parts[#parts] = nil
    elseif part ~= "." then
      parts[#parts + 1] = part
    end
  end
  return path and "/" .. table.concat(parts, "/")
end

-- salloc shows a filter only --chdir, and not every release records that.
local function directory(job)
  if job.command == "salloc" and job:any("chdir") then return nil end
  return facts.normal_path(job.options.chdir or job:variable("PWD"))
end

local function partition(job)
  local names = job:partitions()
  job.lacks_default = job.lacks_default or not names
  return names
end

local function of_shape(job, name)
  job.known.shape = job.known.shape or job:shape()
  return job.known.shape[name]
end

-- Releases differ in how many CPUs --ntasks-per-gpu brings.
local function cpus(job)
  if not job:any("ntasks-per-gpu", "ntasks-per-tres") then return of_shape(job, "cpus") end
  return use("ranges").times(of_shape(job, "cpus_per_node"), of_shape(job, "nodes"))
end

local function memory(job, name)
  local asked = of_shape(job, name)
  local shape = job.known.shape
  if not shape.has_memory_option then return use("implied").memory(job, shape, name) end
  return asked and shape.memory_may_grow and use("implied").memory_for_each(job, shape, name) or asked
end

local function array_size(job)
  if not job:any("array") then return 1 end
  return use("lists").count_numbers((job:get("array"):match("^[^%%]*"):gsub("[%s%[%]+]", "")))
end

facts.READERS = {
  command = function(job) return job.command end,
  user = function(job) return not job:any("uid") and use("user").name() or nil end,
  partition = partition,
  account = function(job) return name_in_accounting(job, "account", "SLURM_JOB_ACCOUNT") end,
  qos = function(job) return name_in_accounting(job, "qos", "SLURM_JOB_QOS") end,
  job_name = job_name,
  directory = directory,
  time_minutes = function(job) return values.minutes(job:get("time")) or use("implied").minutes(job) end,
  cpus = cpus,
  memory_gb = memory,
  memory_per_cpu_gb = memory,
  array_size = array_size,
  interactive = function(job) return job.command == "salloc" or job:any("pty") ~= nil end,
}

local function note_unknown(job, name) job.unknown[name] = true end

local FROM_THE_PARTITION = {
  time_minutes = { "time" },
  memory_gb = { "mem", "mem-per-cpu", "mem-per-gpu" },
  memory_per_cpu_gb = { "mem", "mem-per-cpu", "mem-per-gpu" },
}

-- A rule that is about to choose the job's partition cannot go by the defaults or the whole nodes of another.
local function awaits_partition(job, name)
  local options = FROM_THE_PARTITION[name]
  if not options or job:any("partition") then return false end
  if not job:any((unpack or table.unpack)(options)) then return true end
  local asked = name ~= "time_minutes" and not job.is_update and not is_unrecorded(job, name) and of_shape(job, name)
  return false, type(asked) == "number" and asked
end

-- A number comes as a value of ranges.lua.
function facts.get(job, name)
  local value, rule = job.known[name], job.rule
  if rule and rule.routes then
    local is_unknown, asked = awaits_partition(job, name)
    if is_unknown then return note_unknown(job, name) end
    if asked then return asked end
  end
  if value == nil and not is_unrecorded(job, name) then
    value = ((job.readers or facts.READERS)[name] or of_shape)(job, name)
    job.known[name] = value
  end
  if value == nil or type(value) == "table" then note_unknown(job, name) end
  return value
end

-- Slurm carries some options, such as --mem, over to a heterogeneous job's next component. One that the policy
-- set in an earlier component is not given in this one.
function facts.given(job, name)
  local written = job.written[name]
  if not written and listener and is_unrecorded(job, "--" .. name) then return note_unknown(job, "--" .. name) end
  if not job:any(name) then return false end
  if not written or written.job == job or written.value ~= job:get(name) then return true end
  return not (use("option_forms")[name] or {}).is_carried_over
end

-- The same text in every release. Empty if the job does not have the option.
function facts.shown(job, name)
  local value = job:get(name)
  if not value then return "" end
  if name == "gres" then return values.without_gres_prefix(value) end
  if value == "0?" and name ~= "comment" and name ~= "job-name" then return "0" end
  return value == "" and "set" or value
end

function facts.option(job, name)
  if facts.given(job, name) ~= nil then return facts.shown(job, name) end
end

function facts.in_group(job, name)
  local is_member
  if not job:any("uid") then is_member = use("user").in_group(name) end
  if is_member == nil then note_unknown(job, "group " .. name) end
  return is_member
end

return facts
