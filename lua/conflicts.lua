-- When an option cannot be set for a job: Slurm would refuse it beside the job's others, or a default has no place.
local use, site = ...
local values, conflicts = use("values"), {}

-- The least that a count of the job's can be.
local function least(job, fact)
  job.known.shape = job.known.shape or job:shape()
  return (use("ranges").bounds(job.known.shape[fact])) or 0
end

-- --gres and --tres-per-task may be about something else than the other option.
local function is_about(name, value, other)
  if name ~= "gres" and name ~= "tres-per-task" then return true end
  if other:find("^cpus") then return tostring(value):find("cpu") ~= nil end
  return value == "none" or values.gres_gpus(tostring(value)) > 0
end

local function rival_among(job, name, value, rivals, may_replace)
  for _, rival in ipairs(rivals) do
    if job:any(rival) and is_about(name, value, rival) and is_about(rival, job:get(rival), name)
      and not (may_replace and job:replaces(name, rival)) then
      return rival
    end
  end
end

function conflicts.default_yields(job, name, value, form)
  if job:given(name) ~= false or rival_among(job, name, value, form.yields_to) then return true end
  local nodes = name == "nodes" and job:any("ntasks") and tonumber(tostring(value):match("%d+$"))
  return nodes and (nodes > least(job, "tasks") or use("implied").needs_more_nodes(job, least(job, "cpus"), nodes))
end

local function mixes_gpu_types(name, value)
  local read = name == "gres" and values.gres_gpus or name:match("^gpus") and values.typed_gpus
  if not read then return false end
  local has = {}
  for _, kind in ipairs(select(2, read(value))) do has[kind == ""] = true end
  return has[true] and has[false]
end

local function with_counts(job, name, value)
  local least_count, most_count = tonumber(value:match("^%d+") or ""), tonumber(value:match("%d+$") or "")
  if name == "cpus-per-gpu" and least(job, "tasks") > least_count * math.max(least(job, "gpus"), 1) then
    return "the job has more tasks than that gives it CPUs"
  end
  if name == "gpus-per-task" and not job:any("ntasks") then return "the job has no --ntasks" end
  if name == "gpus" and values.typed_gpus(value) < least(job, "nodes") then
    return "the job has more nodes than that"
  end
  if name == "time-min" and values.minutes(value) > (values.minutes(job:get("time")) or math.huge) then
    return "the job's --time is shorter"
  end
  if (name == "nodes" or name == "ntasks") and job:any("nodelist") and not site.quirks.nodelist_may_be_longer_than_job
    and (use("lists").count_hosts(job:get("nodelist")) or math.huge) > most_count then
    return "--nodelist has more nodes than that"
  end
  if name ~= "nodes" then return nil end
  if job:any("gpus") and values.typed_gpus(job:get("gpus")) < least_count then return "the job has fewer GPUs" end
  if (job:number("ntasks") or 0) > most_count * (job:number("ntasks-per-node") or math.huge) then
    return "the job's tasks would not fit at its --ntasks-per-node"
  end
end

-- A job that is submitted from another keeps its variables, and each of its sruns would meet both options.
-- [[defaults]] leaves this to the warning inherited_variables.
local function inherited_rival(job, form)
  if job.is_step or job:get("export") == "NONE" then return nil end
  for _, variable in ipairs(form.rival_variables or {}) do
    if job:variable(variable) then return "the job's steps would also inherit " .. variable end
  end
end

-- Why the job cannot have this option, if it cannot.
function conflicts.obstacle(job, change, value, form, will_get_gpus)
  local name = change.name
  local rival = not change.appends and rival_among(job, name, value, form.conflicts, job.is_in_controller)
  if rival then return "it conflicts with --" .. rival end
  rival = form.is_carried_over and form.conflicts[1] and not job.is_in_controller
    and use("later_components").rival(job, name, form.conflicts)
  if rival then return "it would conflict with --" .. rival .. " in a later component" end
  if form.needs_gpus and not will_get_gpus and least(job, "gpus") == 0 then return "the job has no GPUs" end
  if value == true then return nil end
  if mixes_gpu_types(name, value) then return "it gives a type to only some of its GPUs" end
  return with_counts(job, name, value)
    or (not change.overrides and not change.is_from_defaults and inherited_rival(job, form))
end

return conflicts
