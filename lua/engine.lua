-- Running the rules on a job. cli_filter.lua and job_submit.lua both have this. Slurm stops if either does not load,
-- so whatever can throw runs under pcall.
local site, rules, sources = ...
local compile, modules, engine = loadstring or load, {}, {}
site.folder = debug.getinfo(1, "S").source:match("^@(.*/)") or ""

-- Slurm has no listener. `preview`, `replay`, `lint` and `install` define one, to get results as values.
local listener = rawget(_G, "slurmkit_listener")

local function tell(event, ...)
  if listener then listener[event](...) end
end

-- Compiling is most of the filter's cost, so a module or a rule stays text until a command needs it.
local function use(name)
  if not modules[name] then modules[name] = assert(compile(sources[name], "=" .. name))(use, site) end
  return modules[name]
end
engine.use = use

function engine.line(text) return "slurmkit: " .. tostring(text):gsub("%c", "?"):gsub("\194[\128-\159]", "?") end

-- The file that has the hooks sets engine.report, which shows or logs the message.
function engine.failed(part, what, problem, rule)
  local message = what .. ", and is skipped: " .. tostring(problem)
  tell("on_failure", part, message, rule)
  engine.report(message)
end

-- Loads the site's own file, which defines the same globals as ours, and returns a function that calls its hooks.
-- It gets its real path, by which it may find its modules.
function engine.chain(hooks, name, what)
  local chained = {}
  if site.chained_source then
    local ok, problem = pcall(function()
      local status = assert(compile(site.chained_source, "@" .. site.folder .. name))()
      assert((tonumber(status) or 0) == 0, "it returned an error")
      for _, hook in ipairs(hooks) do chained[hook] = rawget(_G, hook) end
    end)
    if not ok then pcall(engine.failed, "site_filter_load", what .. " did not load", problem) end
  end
  return function(hook, ...)
    if not chained[hook] then return 0 end
    local ok, result = pcall(chained[hook], ...)
    if ok then return tonumber(result) or 0 end
    pcall(engine.failed, "site_filter", what .. " failed", result)
    return 0
  end
end

local function sentence(text)
  text = tostring(text)
  return text:match("[.?!]$") and text or text .. "."
end

local function compiled(rule)
  rule.run = rule.run or assert(compile(rule.source, "=" .. rule.name))(use).run
  return rule.run
end

-- Tells the user what job.rule has to say.
function engine.finding(job, message, fix, level)
  local label = level == "refuse" and "refused: " or level == "warn" and "warning: " or ""
  if level ~= "change" then tell("on_finding", job.rule.name, tostring(message), fix and tostring(fix), level) end
  job.say(label .. sentence(message) .. (fix and level ~= "change" and " Fix: " .. sentence(fix) or ""), level)
end

-- Returns the level of what the rule said, if it said anything.
local function run_rule(rule, job)
  local message, fix, level
  if rule.is_sites then
    message, fix, level = use("site_rules").run(rule, job, compiled)
  else
    message, fix = compiled(rule)(job, use("process"), site)
  end
  if not message then return nil end
  engine.finding(job, message, fix, level or rule.level)
  return level or rule.level
end

-- Returns whether a rule refuses the job. `say` gets each line for the user, with its rule and level.
function engine.run(job, say, is_debugging)
  if site.rollout and not job:is_in_rollout() then return tell("on_left_alone") end
  local traced, is_refused
  function job.say(text, level) say(text .. " [" .. job.rule.name .. "]", job.rule, level) end
  function job.trace(text)
    traced = true
    if is_debugging then say(job.rule.name .. ": " .. text) end
  end
  function job.tell(event, ...)
    if listener then listener[event](job.rule.name, ...) end
  end
  function job.undecided(fact)
    job.tell("on_undecided", fact)
    job.trace("cannot tell " .. fact)
  end
  tell("on_job", job)
  local function run(rule)
    job.rule, traced = rule, false
    if rule.skippable and job:skips(rule.name) then
      job.trace("skipped by SLURMKIT_POLICY_SKIP")
    elseif job:may_be(rule.commands) and not (rule.is_sites and job.is_accepted) then
      local ok, level = pcall(run_rule, rule, job)
      if not ok then engine.failed("rule", "rule " .. rule.name .. " failed", level, rule.name) end
      is_refused, traced = is_refused or (ok and level == "refuse"), traced or level
    end
    if is_debugging and not traced then job.trace("nothing to do") end
  end
  -- A job that loses a partition may get another default, such as the DefaultTime of the one that is now its first.
  local function run_outdated()
    while job.has_lost_partition and job.defaults_judged and not is_refused do
      job.has_lost_partition = false
      for _, rule in ipairs(rules) do
        job.rule = rule
        if not is_refused and use("choices").is_outdated(rule, job) then
          job.defaults_judged[rule], job.is_accepted = nil, false -- an `accept` spares a job only the later rules
          run(rule)
        end
      end
    end
  end
  for i, rule in ipairs(rules) do
    run(rule)
    if rule.is_sites and not (rules[i + 1] or {}).is_sites then run_outdated() end
  end
  return is_refused
end

return engine
