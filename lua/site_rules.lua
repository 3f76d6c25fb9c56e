-- Running a site's own rule, whether it was written in Lua or compiled from the settings.
local use = ...
local x, site_rules = use("expressions"), {}

local function when(rule, job) return rule.when(job, x) end

local function has_choices(job)
  local known = job.known
  if known.has_choices == nil then
    known.has_choices = (job:partitions() or ""):find(",") ~= nil or (job:get("qos") or ""):find(",") ~= nil
  end
  return known.has_choices
end

local function sorted(set)
  local names = {}
  for name in pairs(set) do names[#names + 1] = name end
  table.sort(names)
  return names
end

local FIXES = { account = "--account", qos = "--qos", partition = "--partition", time_minutes = "--time" }
FIXES.memory_gb, FIXES.memory_per_cpu_gb = "--mem", "--mem-per-cpu"
for fact in ("nodes tasks cpus cpus_per_node cpus_per_task"):gmatch("%S+") do
  FIXES[fact] = "one number for --nodes, --ntasks-per-node and --cpus-per-task"
end
FIXES.gpus, FIXES.gpus_per_node = "one number for --nodes and --gpus-per-node", "--gpus-per-node"

-- For `unknown = "refuse"`.
local function refusal_of_unknown(job)
  local facts, fixes = sorted(job.unknown), {}
  for _, fact in ipairs(facts) do
    if FIXES[fact] then fixes[FIXES[fact]] = true end
  end
  if job.obstacle then return "the site's policy must set " .. job.obstacle, job.remedy, "refuse" end
  local message = "the site's policy cannot tell " .. (facts[1] and table.concat(facts, ", ") or "what it must")
  if job.is_update then return message .. " after this update", "submit a new job", "refuse" end
  return message .. " for this job", next(fixes) and "give " .. table.concat(sorted(fixes), ", and "), "refuse"
end

local KEY_OF_OPTION = { prefer = "Prefer", exclude = "ExcNodeList" }

-- An update cannot append to an option that the job's record hides, unless it gives that option too.
local function note_unseen(rule, job, condition, compiled)
  local name = use("choices").unmet_option(rule, job, condition, compiled)
  if not name then return end
  job.obstacle = "--" .. name .. ", but an update does not show the job's own"
  job.remedy = KEY_OF_OPTION[name] and "add " .. KEY_OF_OPTION[name] .. "= to the update, with your value or with none"
end

-- Returns whether the rule holds, which is nil if that is unknown, and what it has to say at which level.
local function apply(rule, job, compiled)
  local holds, message, fix, level
  local condition = rule.when and when or function(_, which) return use("lua_rules").run(rule, which, compiled) end
  local acts = not rule.when and rule.level == "change"
  if rule.reads_choice and has_choices(job) then
    holds, message, fix, level = use("choices").decide(rule, job, condition, compiled)
  else
    holds, message, fix = job:decide(rule, condition, acts)
  end
  if holds ~= nil and next(job.unknown) then job.unknown = {} end
  -- A rule from the settings has its condition apart, so that the rest is compiled only if that holds.
  if holds and rule.when and not message then message, fix = compiled(rule)(job) end
  if holds and job.is_update and job.unseen[1] and not job.obstacle then note_unseen(rule, job, condition, compiled) end
  return holds, message, fix, message and (level or rule.level)
end

local function log(rule, job, message, level)
  local what = level == "refuse" and "refused" or level == "warn" and "warned of" or job.changes[1] and "changed"
  local which = job.is_update and ("an update of job %.0f"):format(job.record.job_id) or "a job"
  local detail = message or (job.changes[1] and use("changes").listed(job.changes, true))
  job.log(("rule %s %s %s of %s"):format(rule.name, what or "matched", which, tostring(job:fact("user")))
    .. (detail and ": " .. tostring(detail) or ""))
end

-- With `enforce`, the filter leaves to the controller whatever that may know better, or must log.
local function is_left_to_controller(rule, job, holds, level)
  if not job.has_controller or rule.needs_client then return false end
  local would_act = rule.level == "change" or rule.accepts or rule.sets_options
  job.defers = job.defers or (would_act and ((holds == nil and job.lacks_default) or job.obstacle ~= nil))
  if job.defers or level ~= "refuse" then return job.defers end
  return holds ~= true or job.obstacle ~= nil or rule.logs or job:fact("user") == "root"
end

-- Returns the message, the fix and the level of what the user is told, if anything.
function site_rules.run(rule, job, compiled)
  if job.is_step and job:is_plumbing() then return end
  -- Most rules fail on the first part of their condition, for most jobs.
  local needs = rule.needs or rule.when
  if needs and not job.is_update and not has_choices(job) and needs(job, x) == false then return end
  if rule.needs_client then job.tell("on_rule_of_filter") end
  if job.changes[1] then job.changes = {} end
  if next(job.unknown) then job.unknown = {} end
  job.obstacle, job.lacks_default, job.lacks_record, job.narrowed_for, job.agreed = nil, nil, nil, nil, nil
  if job.is_update then job.unseen, job.already_made, job.remedy = {}, nil, nil end
  local holds, message, fix, level = apply(rule, job, compiled)
  if holds == false and not job.changes[1] then return end

  if rule.refuses_unknown and (holds == nil or job.obstacle) and not job.lacks_record then
    message, fix, level = refusal_of_unknown(job)
  end
  local line = job.changes[1] and use("changes").announcement(job.changes)
  local was_deferring, is_left = job.defers, is_left_to_controller(rule, job, holds, level)
  if line and (was_deferring or not is_left) then
    job.say(line .. (job.narrowed_for and ": " .. job.narrowed_for or "") .. ".", is_left and "in part")
  end
  for name in pairs(job.unknown) do job.undecided(name) end
  if job.obstacle then job.tell("on_passed", job.obstacle) end
  job.is_accepted = holds and rule.accepts
  if is_left then return end
  if level == "refuse" and job.is_never_refused then level = "warn" end
  if rule.logs and job.log and (holds or level or job.changes[1]) then log(rule, job, message, level) end
  return message, fix, level
end

return site_rules
