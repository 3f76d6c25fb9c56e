-- The job as a site's rule in Lua sees it: what docs/rules.md promises, and nothing else.
local use, site = ...
local METHODS, lua_rules = {}, {}

for _, name in ipairs({ "given", "option", "in_group", "value" }) do
  METHODS[name] = function(job, argument) return job[name](job, argument) end
end

function METHODS.range(job, name) return use("ranges").bounds(job:fact(name)) end

function METHODS.option_names(job)
  local names = {}
  for name in pairs(job:option_names()) do names[#names + 1] = name ~= "argv" and name or nil end
  table.sort(names)
  return names
end

for _, action in ipairs({ "default", "set", "append" }) do
  METHODS[action] = function(job, name, value)
    local change = { name = name, value = value, is_computed = true, overrides = action ~= "default" }
    change.appends = action == "append"
    use("changes").apply(job, { change })
  end
end

local function known_fact(job, name)
  local value = job:fact(name)
  if type(value) == "number" and value == math.floor(value) and value < 2 ^ 53 then return math.floor(value) end
  if type(value) ~= "table" then return value end
end

local function as_a_rule_sees(job)
  local function index(_, key)
    if site.facts[key] then return known_fact(job, key) end
    return METHODS[key] and function(self, ...)
      if type(self) ~= "table" then error("write job:" .. key .. "(...), with a colon", 2) end
      return METHODS[key](job, ...)
    end
  end
  return setmetatable({}, { __index = index })
end

-- Returns whether the rule fired, which is nil if it could not tell, and its message and fix.
function lua_rules.run(rule, job, compiled)
  local ok, message, fix
  if job.is_in_controller then
    ok, message, fix = use("isolation")(rule, as_a_rule_sees(job))
  else
    ok, message, fix = pcall(compiled(rule), as_a_rule_sees(job))
  end
  -- It throws when it compares an unknown fact, which is nil. A misspelt name is its own fault.
  if not ok and (not next(job.unknown) or tostring(message):find("global '", 1, true)) then error(message, 0) end
  -- One that did something has coped with whatever it could not tell.
  if ok and message then return true, message, fix end
  if (job.is_trial and job.wanted or job.changes)[1] or job.obstacle then return true end
  if job.is_update and job.unseen[1] then return true end
  if not next(job.unknown) then return false end
end

return lua_rules
