-- Running a site's own rule, whether it was written in Lua or compiled from the settings.
local use, site = ...
local facts = use("facts")
local site_rules = {}

-- docs/rules.md promises these to a rule in Lua.
local METHODS = { given = facts.given, option = facts.option, in_group = facts.in_group }

function METHODS.fact(job, name)
  return name == "partition" and job.known.one_partition or facts.get(job, name)
end

function METHODS.range(job, name) return use("ranges").bounds(facts.get(job, name)) end

function METHODS.option_names(job)
  local names = {}
  for name in pairs(job.is_set) do names[#names + 1] = name ~= "argv" and name or nil end
  table.sort(names)
  return names
end

function METHODS.default(job, name, value)
  use("changes").apply(job, { { name = name, value = value, is_computed = true } })
end

function METHODS.set(job, name, value)
  use("changes").apply(job, { { name = name, value = value, is_computed = true, overrides = true } })
end

function site_rules.index(job, key)
  if not site.facts[key] then return METHODS[key] end
  local value = METHODS.fact(job, key)
  if type(value) == "number" and value == math.floor(value) and value < 2 ^ 53 then return math.floor(value) end
  if type(value) ~= "table" then return value end
end

-- Slurm may start the job in any of its partitions, so a condition must hold in all of them.
local function in_every_partition(job, condition)
  local partitions = job:partitions()
  if not (partitions or ""):find(",[^,]") then return condition(job) end
  local result, detail
  for name in partitions:gmatch("[^,]+") do
    job.known.one_partition = name
    result, detail = condition(job)
    job.known.one_partition = nil
    if not result then break end
  end
  return result, detail
end

-- The `run` of a rule in the settings. `compute` gives its message, fix and values, or nil for one that is unknown.
function site_rules.from_settings(when, changes, compute)
  return function(job)
    local holds = in_every_partition(job, when)
    job.unknown = holds == nil and job.unknown or {}
    if not holds then return end
    local computed = compute(job)
    for i = 1, computed.n do
      if computed[i] == nil then return end
    end
    job.unknown = {}
    for i, change in ipairs(changes) do change.value = computed[i + 2] end
    if #changes > 0 then use("changes").apply(job, changes) end
    return computed[1], computed[2]
  end
end

-- One line for a user whose partition the rule chose, or whose option it overrode.
local function announcement(changes)
  local parts = {}
  for _, change in ipairs(changes) do
    if change.old or change.name == "partition" then
      local option = "--" .. change.name .. (change.value == true and "" or "=" .. change.value)
      parts[#parts + 1] = change.old and option .. " in place of " .. change.old or option
    end
  end
  return #parts > 0 and "the site's policy set " .. table.concat(parts, ", and ")
end

function site_rules.run(rule, job, say, tell)
  if job.is_step and job:is_plumbing() then return end
  job.is_sites, job.changes, job.unknown = true, {}, {}
  local ok, message, fix
  if rule.is_lua and rule.level ~= "change" then
    ok, message, fix = pcall(in_every_partition, job, rule.run)
  else
    ok, message, fix = pcall(rule.run, job)
  end
  job.is_sites, job.known.one_partition = false, nil
  -- A rule in Lua throws when it compares an unknown fact, which is nil. That is no fault of the rule's.
  if not ok and not next(job.unknown) then error(message, 0) end
  local line = announcement(job.changes)
  if line then say(line .. ". [" .. rule.name .. "]") end
  if ok and message then return message, fix end
  if #job.changes > 0 then return end
  local names = {}
  for name in pairs(job.unknown) do names[#names + 1] = name end
  table.sort(names)
  for _, name in ipairs(names) do tell("on_undecided", rule.name, name) end
  if #names > 0 then job.trace("did not fire, since it cannot tell " .. table.concat(names, ", ")) end
end

return site_rules
