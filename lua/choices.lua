-- A job may name several partitions, and on newer releases several QOS. Slurm may start it with any of them.
local use = ...
local choices = {}

local MOST_CHOICES = 200 -- the controller takes no other job while it tries them

local function names_in(list)
  local names, seen = {}, {}
  for name in (list or ""):gmatch("[^,]+") do
    if not seen[name] then names[#names + 1], seen[name] = name, true end
  end
  return names[1] and names or { false }
end

-- Calls `action` as if the job had only this partition and QOS, and this time if that is given.
local function with(job, partition, qos, minutes, action, ...)
  local known = job.known
  job.known = { shape = known.shape, partition = partition or nil, qos = qos or nil, time_minutes = minutes }
  local ok, holds, message, fix = pcall(action, ...)
  job.known, job.is_trial = known, false
  if not ok then error(holds, 0) end
  return holds, message, fix
end

-- Returns whether the rule holds there, and whether the job would break it, by being refused or by lacking what the
-- rule insists on. The last result has the changes that the rule wants, and what it says.
local function judge(rule, job, condition, compiled)
  job.is_trial, job.would_change, job.wanted = true, false, {}
  local holds, message, fix = job:decide(rule, condition, not rule.when and rule.level == "change")
  if holds and rule.when and (rule.level == "refuse" or rule.sets_options) then message, fix = compiled(rule)(job) end
  job.obstacle, job.wanted.message, job.wanted.fix = nil, message, fix
  if holds and message and rule.level == "refuse" then return holds, { message, fix }, job.wanted end
  return holds, (holds and job.would_change) or (holds == nil and rule.refuses_unknown), job.wanted
end

local function is_among(change, wanted)
  for _, other in ipairs(wanted) do
    if other.name == change.name and other.value == change.value then return true end
  end
  return false
end

local function insists_on_more(wanted, than)
  for _, change in ipairs(wanted) do
    if change.overrides and not is_among(change, than) then return true end
  end
  return false
end

-- Tries a rule on each choice of the job as it is before an update. Returns the changes that the job has from it, since
-- what it needed for one choice it has for all, and whether the rule may hold for any.
local function try_before(rule, job, condition, compiled)
  local before, made, may_hold = job:before(rule), {}, false
  local partitions, all_qos = names_in(before:partitions()), names_in(before:get("qos") and before:fact("qos"))
  if #partitions * #all_qos > MOST_CHOICES then return made, true end
  for _, partition in ipairs(partitions) do
    for _, qos in ipairs(all_qos) do
      local holds, broken, wanted = with(before, partition, qos, nil, judge, rule, before, condition, compiled)
      for _, change in ipairs(holds and not broken and wanted or {}) do made[#made + 1] = change end
      may_hold = may_hold or holds ~= false
    end
  end
  return made, may_hold
end

local function when(rule, job) return rule.when(job, use("expressions")) end

local function already_made(rule, job, condition, compiled)
  if rule.commands.update then return {} end
  for _, accept in ipairs(job.ended_accepts) do
    if select(2, try_before(accept, job, when, compiled)) then return {} end
  end
  return (try_before(rule, job, condition, compiled))
end

-- job.unseen has what the rule would append to options that an update hides. Takes those, and returns the first option
-- that may lack its part.
function choices.unmet_option(rule, job, condition, compiled)
  local unseen = job.unseen
  if not (unseen and unseen[1]) then return nil end
  job.unseen, job.already_made = {}, job.already_made or already_made(rule, job, condition, compiled)
  for _, change in ipairs(unseen) do
    if not is_among(change, job.already_made) then return change.name end
  end
end

local function keep(job, option, names, is_kept)
  local kept = {}
  for _, name in ipairs(names) do
    if is_kept(name) then kept[#kept + 1] = name end
  end
  if #kept < #names and kept[1] then
    use("changes").write(job, option, table.concat(kept, ","), true)
    job.has_lost_partition = job.has_lost_partition or option == "partition"
  end
  return kept
end

-- Takes away each QOS that breaks the rule in every partition, and then each partition where another does.
-- Returns whether any choice is left.
local function narrow(job, partitions, all_qos, breaks)
  local function is_bad_everywhere(qos)
    for _, partition in ipairs(partitions) do
      if not breaks[partition][qos] then return false end
    end
    return true
  end
  local function is_good(partition)
    for _, qos in ipairs(all_qos) do
      if breaks[partition][qos] and not is_bad_everywhere(qos) then return false end
    end
    return true
  end
  local has_qos = keep(job, "qos", all_qos, function(qos) return not is_bad_everywhere(qos) end)[1] ~= nil
  return has_qos and keep(job, "partition", partitions, is_good)[1] ~= nil
end

-- A rule that holds for every choice may set another value for each, and a job has only one. So the job keeps the
-- choices for which it need not change, or else those that agree with its first. Returns what the rule wants there.
local function settle(job, partitions, all_qos, breaks, tried)
  local model = tried[1]
  for _, one in ipairs(tried) do
    if model.is_broken and not one.is_broken then model = one end
  end
  local agreed, differs = {}, false
  for _, one in ipairs(tried) do
    local is_other = insists_on_more(one.wanted, model.wanted) or insists_on_more(model.wanted, one.wanted)
    breaks[one.partition][one.qos], differs = one.is_broken and is_other, differs or (one.is_broken and is_other)
  end
  if differs then
    if job:leaves_to_controller() or not narrow(job, partitions, all_qos, breaks) then return nil end
    job.narrowed_for = "the job would have to change in another way for the others"
  end
  for _, change in ipairs(model.wanted) do
    local is_for_all = true
    for _, one in ipairs(tried) do
      is_for_all = is_for_all and (breaks[one.partition][one.qos] or is_among(change, one.wanted))
    end
    if change.overrides or is_for_all then agreed[#agreed + 1] = change end
  end
  return agreed, model.wanted.message, model.wanted.fix
end

-- Notes the defaults that a rule went by, since the job may get others once it has lost a partition.
local function remember_defaults(rule, job, read)
  local defaults = {}
  for names in pairs(read) do defaults[names] = use("implied").from_list(job, names) end
  job.defaults_judged = job.defaults_judged or {}
  job.defaults_judged[rule] = defaults
end

-- Whether the rule let the job pass with a default that it no longer gets.
function choices.is_outdated(rule, job)
  for names, judged in pairs(job.defaults_judged[rule] or {}) do
    if (use("implied").from_list(job, names) or judged) ~= judged then return true end
  end
  return false
end

local function decide(rule, job, condition, compiled, minutes)
  local partitions, all_qos = names_in(job:partitions()), names_in(job:get("qos") and job:fact("qos"))
  if #partitions * #all_qos > MOST_CHOICES then
    if rule.level ~= "refuse" and not rule.insists_on then return false end
    return true, "the job names over " .. MOST_CHOICES .. " pairs of a partition and a QOS", "name fewer", "refuse"
  end
  local breaks, tried, verdicts, unknown, is_broken, refusal = {}, {}, {}, job.unknown, false, nil
  local read = {}
  job.defaults_read = read
  for _, partition in ipairs(partitions) do
    breaks[partition] = {}
    for _, qos in ipairs(all_qos) do
      job.unknown = {}
      local holds, broken, wanted = with(job, partition, qos, minutes, judge, rule, job, condition, compiled)
      if choices.unmet_option(rule, job, condition, compiled) and holds then broken = broken or true end
      for fact in pairs(holds == nil and job.unknown or {}) do unknown[fact] = true end
      breaks[partition][qos], verdicts[tostring(holds)], is_broken = broken, true, is_broken or broken
      tried[#tried + 1] = { partition = partition, qos = qos, is_broken = broken, wanted = wanted }
      refusal = refusal or (type(broken) == "table" and broken)
    end
  end
  job.unknown, job.defaults_read = unknown, nil
  local holds_for_all = not verdicts["false"] and not verdicts["nil"]
  if not holds_for_all and not minutes and (rule.level == "refuse" or rule.insists_on) then
    remember_defaults(rule, job, read)
  end
  if holds_for_all then
    if refusal then return true, refusal[1], refusal[2] end
    if rule.when and not rule.sets_options then return true end
    local agreed, message, fix = settle(job, partitions, all_qos, breaks, tried)
    if rule.when then
      job.agreed = agreed -- the rule's own part runs next, and takes these values
      return true
    end
    if not agreed then job.obstacle = "another value for each partition or QOS, but a job has only one" end
    use("changes").apply(job, agreed or {})
    return true, message, fix
  end
  if is_broken and not job:leaves_to_controller() then
    if narrow(job, partitions, all_qos, breaks) then
      local reason = verdicts["true"] and "the job would have to change for the others"
      job.narrowed_for = refusal and tostring(refusal[1]):gsub("[.?!]$", "") or reason
      if rule.refuses_unknown then return false end
    elseif refusal then
      return true, refusal[1], refusal[2]
    elseif not verdicts["nil"] then
      return true
    end
  end
  if not verdicts["nil"] then return false end
end

-- Returns as a condition does. A rule holds if it holds for each choice. If it refuses only some, or would set an
-- option for only some, the job loses those choices.
function choices.decide(rule, job, condition, compiled)
  local holds, message, fix, level = decide(rule, job, condition, compiled)
  local to_accept = holds and rule.accepts and not level and use("implied").minutes_of_first(job)
  if to_accept then return decide(rule, job, condition, compiled, to_accept) end
  local minutes = not holds and (rule.level == "refuse" or rule.insists_on) and use("implied").minutes_of_first(job)
  if not minutes then return holds, message, fix, level end
  -- The rule has been tried with each partition's own default, which counts once the job has lost the first.
  local still_holds
  still_holds, message, fix, level = decide(rule, job, condition, compiled, minutes)
  if still_holds ~= false then return still_holds, message, fix, level end
  return holds
end

return choices
