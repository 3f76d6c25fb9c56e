-- The three hooks. Slurm fails every submission if this file does not load, so whatever can throw runs under pcall.
local site, rules, sources = ...
local HOOKS = { "slurm_cli_setup_defaults", "slurm_cli_pre_submit", "slurm_cli_post_submit" }
local SUCCESS, ERROR = 0, -1
local stderr, getenv, compile = io.stderr, os.getenv, loadstring or load
local said, modules, written = {}, {}, {}

-- Slurm has no listener. `preview`, `replay`, `lint` and `install` define one, to get results as values.
local listener = rawget(_G, "slurmkit_listener")

local function tell(event, ...)
  if listener then listener[event](...) end
end

-- Compiling is most of the filter's cost, so a module or a rule stays text until a command needs it.
local function use(name)
  modules[name] = modules[name] or assert(compile(sources[name], "=" .. name))(use, site)
  return modules[name]
end

-- One line, once: the hooks run again for each component of a heterogeneous job.
local function say(text)
  local line = "slurmkit: " .. tostring(text):gsub("%c", "?"):gsub("\194[\128-\159]", "?") .. "\n"
  if not said[line] then stderr:write(line) end
  said[line] = true
end

local function failed(part, what, problem, rule)
  local message = what .. ", and is skipped: " .. tostring(problem)
  tell("on_failure", part, message, rule)
  say(message)
end

local function is_skipped(rule)
  for word in (rule.skippable and getenv("SLURMKIT_POLICY_SKIP") or ""):gmatch("[%w_-]+") do
    if word == rule.name or word == "all" then return true end
  end
end

-- The site's own filter defines the same three globals, so take them before defining ours.
local chained = {}
if site.chained_source then
  local ok, problem = pcall(function()
    local status = assert(compile(site.chained_source, "@cli_filter.site.lua"))()
    assert((tonumber(status) or 0) == 0, "it returned an error")
    for _, hook in ipairs(HOOKS) do chained[hook] = rawget(_G, hook) end
  end)
  if not ok then pcall(failed, "site_filter_load", "the site's own filter did not load", problem) end
end

local function call_chained(hook, ...)
  if not chained[hook] then return SUCCESS end
  local ok, result = pcall(chained[hook], ...)
  if ok then return tonumber(result) or SUCCESS end
  pcall(failed, "site_filter", "the site's own filter failed", result)
  return SUCCESS
end

local function sentence(text)
  text = tostring(text)
  return text:match("[.?!]$") and text or text .. "."
end

local function compiled(rule)
  rule.run = rule.run or assert(compile(rule.source, "=" .. rule.name))(use).run
  return rule.run
end

-- Returns whether the rule refuses the job, and its message.
local function run_rule(rule, job)
  local message, fix
  if rule.is_sites then
    message, fix = use("site_rules").run(rule, job, compiled, say)
  else
    message, fix = compiled(rule)(job, use("process"), site)
  end
  if not message then return false end
  if rule.level == "change" then
    say(sentence(message) .. " [" .. rule.name .. "]")
    return false, message
  end
  tell("on_finding", rule.name, tostring(message), fix and tostring(fix), rule.level)
  local label = rule.level == "refuse" and "refused: " or "warning: "
  say(label .. sentence(message) .. (fix and " Fix: " .. sentence(fix) or "") .. " [" .. rule.name .. "]")
  return rule.level == "refuse", message
end

local function run_rules(options, offset)
  if site.rollout and not use("user").is_in_rollout() then
    tell("on_left_alone")
    return SUCCESS
  end
  if (offset or 0) == 0 then said, written = {}, {} end
  local status, debugging = SUCCESS, (getenv("SLURMKIT_POLICY_DEBUG") or ""):match("[^0]")
  local job = use("job").new(options, written)
  local current, traced
  function job.trace(text)
    traced = true
    if debugging then say(current .. ": " .. text) end
  end
  function job.tell(event, ...) tell(event, current, ...) end
  function job.undecided(fact)
    tell("on_undecided", current, fact)
    job.trace("cannot tell " .. fact)
  end
  tell("on_job", job)
  for _, rule in ipairs(rules) do
    current, traced = rule.name, false
    if is_skipped(rule) then
      job.trace("skipped by SLURMKIT_POLICY_SKIP")
    elseif rule.commands[job.command] then
      local ok, refused, message = pcall(run_rule, rule, job)
      if not ok then
        failed("rule", "rule " .. rule.name .. " failed", refused, rule.name)
      elseif refused then
        status = ERROR
      end
      traced = traced or not ok or message
    end
    if not traced then job.trace("nothing to do") end
  end
  return status
end

rawset(_G, HOOKS[1], function(...) return call_chained(HOOKS[1], ...) end)
rawset(_G, HOOKS[3], function(...) return call_chained(HOOKS[3], ...) end)

-- The rules run here, after the site's filter, because srun skips setup_defaults for a step.
rawset(_G, HOOKS[2], function(...)
  local status = call_chained(HOOKS[2], ...)
  if status ~= SUCCESS then return status end
  local ok, result = pcall(run_rules, ...)
  if ok then return result end
  pcall(failed, "policy", "the policy failed", result)
  return SUCCESS
end)

return SUCCESS
