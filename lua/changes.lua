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

-- The text to write, or nil with the reason if there is one to tell.
function changes.value_to_write(job, change, will_get_gpus)
  local form = use("option_forms")[change.name] or error("a rule cannot set --" .. tostring(change.name), 0)
  if not form.commands[job.command] or (form.is_field and job:leaves_to_controller()) then return nil end
  if change.name == "licenses" and job.is_later_component then return nil end -- Slurm allows them only in the first
  if job.is_update and not (change.overrides and (job:notice(change.name) or job.is_affected)) then return nil end
  if job.is_in_controller and not form.is_field then
    return nil, change.overrides and not job.note and not job.is_update and "only the cli_filter can" or nil
  end
  if not change.overrides and use("conflicts").default_yields(job, change.name, change.value, form) then return nil end
  local value = checked(form, change)
  if not value then return nil, "it cannot be " .. tostring(change.value) end
  if change.appends and job.is_update and job:hides(change.name) then
    job.unseen[#job.unseen + 1] = change
    return nil
  elseif change.appends then
    local why_not
    value, why_not = use("appending").joined(job, change.name, value)
    if not value then return nil, why_not end
  end
  local why_not = use("conflicts").obstacle(job, change, value, form, will_get_gpus)
  if why_not then return nil, why_not end
  return value
end

local function gives_gpus(change)
  if change.name == "gres" then return use("values").gres_gpus(tostring(change.value)) > 0 end
  return change.name:match("^gpus") ~= nil
end

-- Writes a value that has been checked.
function changes.write(job, name, value, overrides)
  local facts, earlier = use("facts"), job.written[name]
  local replaced = job.replaced and job:replaced(name)
  local was_unknown = job.unknown["--" .. name]
  local old = job:any(name) and job:given(name) ~= false and facts.shown(job, name)
  job.unknown["--" .. name] = was_unknown -- the option is set whoever gave it
  local before = old and job:get(name) or name == "job-name" and job:fact("job_name")
  if old then
    -- Only Slurm can tell that 60 and 1:00:00 are one value.
    job:store(name, value)
    if facts.shown(job, name) == old then return end
    if job.is_trial then job:store(name, before) end
  end
  job.would_change = true
  if job.is_trial then return end
  job:write(name, value, overrides and "the site's rule" or "the site's default")
  local write = job.written[name]
  write.before, write.was_given = before, old
  if earlier and earlier.job == job then write.before, write.was_given = earlier.before, earlier.was_given end
  job.changes[#job.changes + 1] = { name = name, value = value, old = old or replaced }
  -- Slurm refuses a --time-min above the limit.
  local minutes = use("values").minutes
  if name == "time" and job:any("time-min") and minutes(job:get("time-min")) > minutes(job:get("time")) then
    changes.write(job, "time-min", value, overrides)
  end
end

-- Each change is { name, value, overrides, appends, is_computed, is_from_defaults }.
-- A default of --mem-per-gpu may come before that of --gpus.
function changes.apply(job, wanted)
  local will_get_gpus = false
  for _, change in ipairs(wanted) do
    will_get_gpus = will_get_gpus or (gives_gpus(change) and changes.value_to_write(job, change) ~= nil)
  end
  for _, change in ipairs(wanted) do
    local value, why_not = changes.value_to_write(job, change, will_get_gpus)
    if job.is_trial then job.wanted[#job.wanted + 1] = change end
    if job.is_trial and not change.overrides then
      job.trace("would not set --" .. change.name .. " for only some partitions")
    elseif value then
      changes.write(job, change.name, value, change.overrides)
    elseif why_not and job.is_trial then
      job.would_change = true
    elseif why_not then
      job.trace("did not set --" .. change.name .. ": " .. why_not)
      job.tell("on_not_set", change.name, why_not)
      if change.overrides then job.obstacle = "--" .. change.name .. ", but " .. why_not end
    end
    -- Where a job can have its --prefer, Slurm takes that in place of its --constraint.
    if change.name == "constraint" and change.overrides and (value or why_not)
      and (job:any("prefer") or (job.is_update and use("option_forms").prefer and job:hides("prefer"))) then
      local same = { name = "prefer", value = change.value, is_computed = change.is_computed }
      same.overrides, same.appends = true, true
      changes.apply(job, { same })
    end
  end
end

-- The changes as options. Unless `all`, only a partition that a rule chose, and the user's options that it replaced.
function changes.listed(made, all)
  local parts = {}
  for _, change in ipairs(made) do
    if all or change.old or change.name == "partition" then
      local option = "--" .. change.name .. (change.value == true and "" or "=" .. change.value)
      parts[#parts + 1] = change.old and option .. " in place of " .. change.old or option
    end
  end
  return parts[1] and table.concat(parts, ", and ")
end

function changes.announcement(made)
  local listed = changes.listed(made)
  return listed and "the site's policy set " .. listed
end

return changes
