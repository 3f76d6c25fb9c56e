-- Running a site's own rule, whether it was written in Lua or compiled from the settings.
local use = ...
local site_rules = {}

-- Slurm may start the job in any of its partitions, so a condition must hold in all of them.
local function in_every_partition(job, condition, x)
  local partitions = job:partitions()
  if not (partitions or ""):find(",[^,]") then return condition(job, x) end
  local result, detail
  for name in partitions:gmatch("[^,]+") do
    job.known.partition = name
    result, detail = condition(job, x)
    if not result then break end
  end
  job.known.partition = nil
  return result, detail
end

-- A rule from the settings has its condition apart, so that the rest is compiled only if that holds.
local function run(rule, job, compiled)
  if not rule.when then
    local function run_lua() return compiled(rule)(use("lua_rules")(job)) end
    if rule.level == "change" then return run_lua() end
    return in_every_partition(job, run_lua)
  end
  local holds = in_every_partition(job, rule.when, use("expressions"))
  if holds ~= nil and next(job.unknown) then job.unknown = {} end
  if holds then return compiled(rule)(job) end
end

function site_rules.run(rule, job, compiled, say)
  if job.is_step and job:is_plumbing() then return end
  job.changes, job.unknown = {}, {}
  local ok, message, fix = pcall(run, rule, job, compiled)
  job.known.partition = nil
  -- A rule in Lua throws when it compares an unknown fact, which is nil. A misspelt name is its own fault.
  if not ok and (not next(job.unknown) or tostring(message):find("global '", 1, true)) then error(message, 0) end
  local line = job.changes[1] and use("changes").announcement(job.changes)
  if line then say(line .. ". [" .. rule.name .. "]") end
  -- A rule in Lua that did something has coped with whatever it could not tell.
  if rule.when or not (job.changes[1] or (ok and message)) then
    for name in pairs(job.unknown) do job.undecided(name) end
  end
  if ok then return message, fix end
end

return site_rules
