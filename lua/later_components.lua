-- Slurm carries options such as --time and --mem over to a heterogeneous job's later components, and so also those that
-- the filter sets. A filter cannot unset an option, so it gives such a component the value that it would have had.
local use = ...
local later = {}
local WHEN_UNSET = { comment = "", exclude = "", nice = "0" }
local SHORT_FLAGS = "[HIKOQWklsuv]*" -- that may come before another letter, as in -Qt60

-- The words of each component. After the options come the program's own.
local function on_command_line()
  local words, parts, are_options = use("process").command_line(), { {} }, true
  for i = 2, #words do
    local word, may_be_value = words[i], words[i - 1]:find("^%-%a+$") or words[i - 1]:find("^%-%-[^=]+$")
    if word == ":" then
      parts[#parts + 1], are_options = {}, true
    elseif are_options then
      are_options = may_be_value or word:find("^%-")
      if are_options then table.insert(parts[#parts], word) end
    end
  end
  return parts
end

-- A script on standard input cannot be read.
local function in_script(job)
  local parts, script = { {} }, job.command == "sbatch" and not job:any("wrap") and job.argv[1]
  for line in (script and use("process").read(script) or ""):gmatch("\n#SBATCH([^\n]*)") do
    for word in line:gmatch("%S+") do
      local is_separator = word:lower() == "hetjob" or word:lower() == "packjob"
      if is_separator then parts[#parts + 1] = {} else table.insert(parts[#parts], word) end
    end
  end
  return parts
end

local function sources(job)
  job.typed_components = job.typed_components or { on_command_line(), in_script(job) }
  return job.typed_components[1], job.typed_components[2]
end

-- Whether these words have the option, which may be abbreviated. `is_other` has the names that are no abbreviation.
local function names(words, name, letter, is_other)
  for _, word in ipairs(words or {}) do
    local typed = word:match("^%-%-([%w-]+)")
    if typed and (typed == name or (name:sub(1, #typed) == typed and not is_other[typed])) then return true end
    if letter and word:find("^%-" .. SHORT_FLAGS .. letter) then return true end
  end
  return false
end

function later.exist(job)
  local typed, scripted = sources(job)
  return typed[2] ~= nil or scripted[2] ~= nil
end

-- The first of the rivals of this option that a later component has.
function later.rival(job, name, rivals)
  for _, parts in ipairs({ sources(job) }) do
    for place = job.offset + 2, #parts do
      for _, rival in ipairs(rivals) do
        if names(parts[place], rival, nil, { [name] = true }) then return rival end
      end
    end
  end
end

-- The last part of the command line goes on applying to a script's further components.
local function is_typed(job, name, letter)
  local typed, scripted = sources(job)
  return names(typed[math.min(job.offset + 1, #typed)], name, letter, job.is_set)
    or names(scripted[job.offset + 1], name, letter, job.is_set)
end

-- Before the rules run, so that they see the component as the user made it.
function later.hide_earlier_changes(job)
  for name, write in pairs(job.written) do
    local form = use("option_forms")[name]
    if form and form.is_carried_over then
      if (job:get(name) or "") ~= (write.value or "") or is_typed(job, name, form.letter) then
        job.written[name] = nil
      elseif write.was_given then
        job:store(name, write.before == "0?" and "0" or write.before)
        job.written[name] = nil
      elseif WHEN_UNSET[name] or name == "time" or name == "job-name" then
        job.is_set[name] = nil
      end
    end
  end
end

-- What the component gets with no such option, if that is known.
local function value_without(job, name)
  if name == "job-name" then return job:fact("job_name") end
  if name ~= "time" then return WHEN_UNSET[name] end
  local minutes = not job.has_controller and job:fact("time_minutes")
  return type(minutes) == "number" and use("values").format_number(minutes, 1)
end

-- After the rules have run, for what none of them set again.
function later.undo_earlier_changes(job)
  local left = {}
  for name, write in pairs(job.written) do
    if write.job ~= job and (use("option_forms")[name] or {}).is_carried_over then left[#left + 1] = name end
  end
  table.sort(left)
  for _, name in ipairs(left) do
    local write = job.written[name]
    job.rule = nil -- a rule that routes would not be told a partition's default
    local value = value_without(job, name)
    job.rule = write.rule
    if value then
      job:store(name, value)
      write.value = job.options[name]
    else
      job.is_set[name] = true
      local shown = use("facts").shown(job, name)
      local option = "--" .. name .. (shown == "set" and "" or "=" .. shown)
      local fix = shown == "set" and "" or " Fix: give each its own --" .. name .. "."
      job.say("warning: Slurm carries the site's " .. option .. " over to later components." .. fix, "in part")
    end
  end
end

return later
