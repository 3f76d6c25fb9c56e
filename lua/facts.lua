-- What a site's rule can know of a submission. Each is nil where Slurm's choice is not certain.
local use = ...
local values = use("values")
local facts = {}

-- In `replay`, a job that was rebuilt from Slurm's records lacks some facts and options.
local listener = rawget(_G, "slurmkit_listener")
local function is_unrecorded(name) return listener and listener.is_rebuilt and listener.is_unrecorded(name) end

local function of_the_job(job, option, variable)
  return job:get(option) or (job.is_step and use("process").variable(variable) or nil)
end

local function job_name(job)
  if job:any("job-name") then return job:get("job-name") end
  if job:any("wrap") then return "wrap" end
  -- Of salloc's command, some releases show a filter nothing, and some name the job "interactive" anyway.
  if job.command ~= "salloc" and job.argv[1] then return job.argv[1]:match("[^/]*$") end
end

-- Slurm leaves `--chdir=../x/` as it is. salloc shows a filter only that option, and not every release records it.
local function directory(job)
  if job.command == "salloc" and job:any("chdir") then return nil end
  local path, parts = job.options.chdir or use("process").variable("PWD"), {}
  for part in (path or ""):gmatch("[^/]+") do
    if part == ".." then
      parts[#parts] = nil
    elseif part ~= "." then
      parts[#parts + 1] = part
    end
  end
  return path and "/" .. table.concat(parts, "/")
end

local function array_size(job)
  if not job:any("array") then return 1 end
  return use("lists").count_numbers(job:get("array"):match("^[^%%]*"))
end

local READERS = {
  command = function(job) return job.command end,
  user = function(job) return not job:any("uid") and use("user").name() or nil end,
  partition = function(job) return job:partitions() end,
  account = function(job) return of_the_job(job, "account", "SLURM_JOB_ACCOUNT") end,
  qos = function(job) return of_the_job(job, "qos", "SLURM_JOB_QOS") end,
  job_name = job_name,
  directory = directory,
  time_minutes = function(job) return values.minutes(job:get("time")) end,
  array_size = array_size,
  interactive = function(job) return job.command == "salloc" or job:any("pty") ~= nil end,
}

local function note_unknown(job, name) job.unknown[name] = true end

-- A number comes as a value of ranges.lua.
function facts.get(job, name)
  local value = job.known[name]
  if value == nil and not is_unrecorded(name) then
    if READERS[name] then
      value = READERS[name](job)
    else
      job.known.shape = job.known.shape or use("shape")(job)
      value = job.known.shape[name]
    end
    job.known[name] = value
  end
  if value == nil or type(value) == "table" then note_unknown(job, name) end
  return value
end

-- Slurm carries some options, such as --mem, over to a heterogeneous job's next component. One that the policy
-- set in an earlier component is not given in this one.
function facts.given(job, name)
  local written = job.written[name]
  if not written and is_unrecorded("--" .. name) then return note_unknown(job, "--" .. name) end
  if not job:any(name) then return false end
  if not written or written.job == job or written.value ~= job:get(name) then return true end
  return not (use("option_forms")[name] or {}).is_carried_over
end

-- The same text in every release. Empty if the option is not given.
function facts.option(job, name)
  if facts.given(job, name) == nil then return nil end
  local value = job:get(name)
  if not value then return "" end
  if name == "gres" then return values.without_gres_prefix(value) end
  if value == "0?" and name ~= "comment" and name ~= "job-name" then return "0" end
  return value == "" and "set" or value
end

function facts.in_group(job, name)
  local is_member
  if not job:any("uid") then is_member = use("user").in_group(name) end
  if is_member == nil then note_unknown(job, "group " .. name) end
  return is_member
end

return facts
