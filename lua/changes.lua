-- Setting an option for the site. Slurm ends the command on a value that it cannot parse, or on two options that
-- conflict, and Lua cannot unset an option, so everything is checked first.
local use = ...
local changes = {}

-- Whether a value has one of the forms that slurmkit/site/config/settable.py gives the option. That asks this too.
function changes.fits(form, text)
  local items = { text }
  if form.is_list then
    items = {}
    for item in (text .. ","):gmatch("([^,]*),") do items[#items + 1] = item end
  end
  for _, item in ipairs(items) do
    local fits = false
    for _, pattern in ipairs(form.patterns) do fits = fits or item:match("^" .. pattern .. "$") ~= nil end
    local first, last = item:match("^[%w_.-]+%[(%d+)%-(%d+)%]$") -- no pattern can say that a range must rise
    if not fits or (form.is_list and first and tonumber(first) > tonumber(last)) then return false end
  end
  return true
end

-- The text to write, or nil if Slurm might not take it. What the settings spell out was checked as they were read.
local function checked(form, change)
  local value = change.value
  if value == true then return form.flag end
  if not change.is_computed then return value end
  if type(value) == "number" then value = use("values").format_number(value, 6) end
  if type(value) ~= "string" then return nil end
  if form.is_size then
    -- Slurm takes no fractions, and a computed 0 would ask for all of a node's memory.
    local number, unit = value:upper():match("^(%d+%.?%d*)([KMGT]?)B?$")
    if tonumber(number or "") == 0 then return nil end
    if number and number:find(".", 1, true) then
      value = ("%.0fM"):format(math.ceil(tonumber(number) * use("values").mib("1" .. unit)))
    end
  end
  if changes.fits(form, value) then return value end
end

local function least(job, fact) return (use("ranges").bounds(use("shape")(job)[fact])) or 0 end

local function mixes_gpu_types(name, value)
  local read = name == "gres" and use("values").gres_gpus or name:match("^gpus") and use("values").typed_gpus
  if not read then return false end
  local has = {}
  for _, kind in ipairs(select(2, read(value))) do has[kind == ""] = true end
  return has[true] and has[false]
end

-- Why Slurm would refuse the job with this option, if it would.
local function obstacle(job, name, value, form, will_get_gpus)
  local rival = job:any((unpack or table.unpack)(form.conflicts))
  if rival then return "it conflicts with --" .. rival end
  rival = form.is_carried_over and form.conflicts[1] and use("later_components")(job, name, form.conflicts)
  if rival then return "it would conflict with --" .. rival .. " in a later component" end
  if form.needs_gpus and not will_get_gpus and least(job, "gpus") == 0 then return "the job has no GPUs" end
  if name == "cpus-per-gpu" and least(job, "tasks") > tonumber(value) * math.max(least(job, "gpus"), 1) then
    return "the job has more tasks than that gives it CPUs"
  end
  if mixes_gpu_types(name, value) then return "it gives a type to only some of its GPUs" end
  if name == "gpus-per-task" and not job:any("ntasks") then return "the job has no --ntasks" end
  if name == "gpus" and use("values").typed_gpus(value) < least(job, "nodes") then
    return "the job has more nodes than that"
  end
end

-- A job that is submitted from another keeps its variables, and each of its sruns would meet both options.
-- [[defaults]] leaves this to the warning inherited_variables.
local function inherited_rival(job, form)
  if job.is_step or job:get("export") == "NONE" then return nil end
  for _, variable in ipairs(form.rival_variables or {}) do
    if use("process").variable(variable) then return "the job's steps would also inherit " .. variable end
  end
end

local function gives_gpus(change)
  if change.name == "gres" then return use("values").gres_gpus(tostring(change.value)) > 0 end
  return change.name:match("^gpus") ~= nil
end

local function yields(job, change, form)
  if change.overrides then return false end
  if job:any((unpack or table.unpack)(form.yields_to)) or (job:any(change.name) and not job.written[change.name]) then
    return true
  end
  return use("facts").given(job, change.name) ~= false
end

-- The text to write for a change, or nil with the reason if there is one to tell.
local function value_to_write(job, change, will_get_gpus)
  local form = use("option_forms")[change.name] or error("a rule cannot set --" .. tostring(change.name), 0)
  if not form.commands[job.command] or yields(job, change, form) then return nil end
  local value = checked(form, change)
  if not value then return nil, "it cannot be " .. tostring(change.value) end
  local why_not = obstacle(job, change.name, value, form, will_get_gpus)
    or (not change.is_from_defaults and inherited_rival(job, form))
  if why_not then return nil, why_not end
  return value
end

local function write(job, change, value)
  local facts = use("facts")
  local old = facts.given(job, change.name) and facts.option(job, change.name)
  if old then
    -- Only Slurm can tell that 60 and 1:00:00 are one value.
    job:store(change.name, value)
    if facts.option(job, change.name) == old then return end
  end
  job:write(change.name, value, change.overrides and "the site's rule" or "the site's default")
  job.changes[#job.changes + 1] = { name = change.name, value = value, old = old }
end

-- Each change is { name, value, overrides, is_computed, is_from_defaults }.
-- A default of --mem-per-gpu may come before that of --gpus.
function changes.apply(job, wanted)
  local will_get_gpus = false
  for _, change in ipairs(wanted) do
    will_get_gpus = will_get_gpus or (gives_gpus(change) and value_to_write(job, change) ~= nil)
  end
  for _, change in ipairs(wanted) do
    local value, why_not = value_to_write(job, change, will_get_gpus)
    if value then
      write(job, change, value)
    elseif why_not then
      job.trace("did not set --" .. change.name .. ": " .. why_not)
      job.tell("on_not_set", change.name, why_not)
    end
  end
end

-- One line for a user whose partition a rule chose, or whose option it overrode.
function changes.announcement(made)
  local parts = {}
  for _, change in ipairs(made) do
    if change.old or change.name == "partition" then
      local option = "--" .. change.name .. (change.value == true and "" or "=" .. change.value)
      parts[#parts + 1] = change.old and option .. " in place of " .. change.old or option
    end
  end
  return #parts > 0 and "the site's policy set " .. table.concat(parts, ", and ")
end

return changes
