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

-- Calls `action` as if the job had only this partition and QOS.
local function with(job, partition, qos, action, ...)
  local known = job.known
  job.known = { shape = known.shape, partition = partition or nil, qos = qos or nil }
  local ok, holds, message, fix = pcall(action, ...)
  job.known, job.is_trial = known, false
  if not ok then error(holds, 0) end
  return holds, message, fix
end

-- Whether the job would break the rule there, by being refused or by lacking what the rule insists on.
local function judge(rule, job, condition, compiled)
  local holds, message, fix = job:decide(rule, condition)
  if holds and rule.when and rule.level == "refuse" then message, fix = compiled(rule)(job) end
  if holds and rule.insists_on then
    job.is_trial, job.would_change = true, false
    compiled(rule)(job)
    job.obstacle = nil
    return holds, job.would_change
  end
  return holds, holds and rule.level == "refuse" and { message, fix } or (holds == nil and rule.refuses_unknown)
end

local function keep(job, option, names, is_kept)
  local kept = {}
  for _, name in ipairs(names) do
    if is_kept(name) then kept[#kept + 1] = name end
  end
  if #kept < #names and kept[1] then use("changes").write(job, option, table.concat(kept, ","), true) end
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

-- Returns as a condition does. A rule holds if it holds for each choice. If it refuses only some, or would set an
-- option for only some, the job loses those choices.
function choices.decide(rule, job, condition, compiled)
  local partitions, all_qos = names_in(job:partitions()), names_in(job:get("qos") and job:fact("qos"))
  if #partitions * #all_qos > MOST_CHOICES then
    if rule.level ~= "refuse" and not rule.insists_on then return false end
    return true, "the job names over " .. MOST_CHOICES .. " pairs of a partition and a QOS", "name fewer", "refuse"
  end
  local breaks, verdicts, unknown, is_broken, refusal = {}, {}, {}, false, nil
  for _, partition in ipairs(partitions) do
    breaks[partition] = {}
    for _, qos in ipairs(all_qos) do
      job.unknown = {}
      local holds, broken = with(job, partition, qos, judge, rule, job, condition, compiled)
      for fact in pairs(holds == nil and job.unknown or {}) do unknown[fact] = true end
      breaks[partition][qos], verdicts[tostring(holds)], is_broken = broken, true, is_broken or broken
      refusal = refusal or (type(broken) == "table" and broken)
    end
  end
  job.unknown = unknown
  if not verdicts["false"] and not verdicts["nil"] then
    if refusal then return true, refusal[1], refusal[2] end
    if rule.when then return true end
    return with(job, partitions[1], all_qos[1], condition, rule, job)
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

return choices
