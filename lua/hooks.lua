-- The three hooks. Slurm fails every submission if this file does not load, so whatever can throw runs under pcall.
local site, rules, load_process, load_request = ...
local HOOKS = { "slurm_cli_setup_defaults", "slurm_cli_pre_submit", "slurm_cli_post_submit" }
local SUCCESS, ERROR = 0, -1
local stderr, getenv, said = io.stderr, os.getenv, {}

-- One line, once: the hooks run again for each component of a heterogeneous job.
local function say(text)
  local line = "slurmkit: " .. tostring(text):gsub("%c", "?"):gsub("\194[\128-\159]", "?") .. "\n"
  if not said[line] then stderr:write(line) end
  said[line] = true
end

-- Slurm has no listener. `preview`, `lint` and `install` define one, to get results as values.
local listener = rawget(_G, "slurmkit_listener")

local function failed(part, what, problem)
  local message = what .. ", and is skipped: " .. tostring(problem)
  if listener then listener.on_failure(part, message) end
  say(message)
end

local function debugging() return (getenv("SLURMKIT_POLICY_DEBUG") or ""):match("[^0]") end

local function skipped(name)
  for word in (getenv("SLURMKIT_POLICY_SKIP") or ""):gmatch("[%w_]+") do
    if word == name or word == "all" then return true end
  end
end

-- The site's own filter defines the same three globals, so take them before defining ours.
local chained = {}
if site.chained_source then
  local ok, problem = pcall(function()
    local status = assert((loadstring or load)(site.chained_source, "@" .. site.chained_path))()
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

-- A rule that warns returns a message and a fix. One that changes an option may return a line to print.
local function run_rule(rule, request, process)
  -- Compiling is most of the filter's cost, so a rule stays text until a command needs it.
  if not rule.runs_for[request.is_step and "step" or request.command] then return end
  local message, fix = assert((loadstring or load)(rule.source, "=" .. rule.name))()(request, process, site)
  local refused = fix and rule.level == "refuse"
  if fix then
    if listener then listener.on_finding(rule.name, message, fix) end
    local label = refused and "refused" or "warning"
    say(label .. ": " .. message .. ". Fix: " .. fix .. ". [" .. rule.name .. "]")
  elseif message then
    say(message .. ". [" .. rule.name .. "]")
  end
  return refused, message
end

local function run_rules(options)
  local process, status = load_process(), SUCCESS
  local current, traced
  local function trace(text)
    traced = true
    if debugging() then say(current .. ": " .. text) end
  end
  local request = load_request(process, site).new(options, trace)
  for _, rule in ipairs(rules) do
    current, traced = rule.name, false
    if skipped(rule.name) then
      trace("skipped by SLURMKIT_POLICY_SKIP")
    else
      local ok, result, message = pcall(run_rule, rule, request, process)
      if not ok then
        failed("rule", "rule " .. rule.name .. " failed", result)
      elseif result then
        status = ERROR
      elseif not message and not traced then
        trace("nothing to do")
      end
    end
  end
  return status
end

rawset(_G, HOOKS[1], function(...) return call_chained(HOOKS[1], ...) end)
rawset(_G, HOOKS[3], function(...) return call_chained(HOOKS[3], ...) end)

-- The rules run here, after the site's filter, because srun skips setup_defaults for a step.
rawset(_G, HOOKS[2], function(options, ...)
  local status = call_chained(HOOKS[2], options, ...)
  if status ~= SUCCESS then return status end
  local ok, result = pcall(run_rules, options)
  if ok then return result end
  pcall(failed, "policy", "the policy failed", result)
  return SUCCESS
end)

return SUCCESS
