-- Running a site's rule in Lua inside the controller. It has no files and no processes there, it cannot run for long,
-- and it keeps nothing from one job to the next.
local MOST_INSTRUCTIONS = 5000000

local function read_only(library)
  local function refuse() error("a rule cannot change Lua's libraries", 2) end
  return setmetatable({}, { __index = library, __newindex = refuse, __metatable = false })
end

local LIBRARY = { os = read_only({ date = os.date, time = os.time }) }
for name in ("assert error ipairs next pairs pcall select setmetatable tonumber tostring type unpack"):gmatch("%S+") do
  LIBRARY[name] = _G[name]
end
LIBRARY.math, LIBRARY.string, LIBRARY.table = read_only(math), read_only(string), read_only(table)
local setfenv = rawget(_G, "setfenv")

-- From now on every instruction of the rule throws, so that its own pcall cannot keep it running.
local function stop()
  debug.sethook(stop, "", 1)
  if debug.getinfo(2, "S").source ~= "=isolation" then error("it ran for too long") end
end

local function load_rule(rule)
  rule.globals = setmetatable({}, { __index = LIBRARY })
  if setfenv then return setfenv(assert(loadstring(rule.source, "=" .. rule.name)), rule.globals) end
  return assert(load(rule.source, "=" .. rule.name, "t", rule.globals))
end

-- Returns as pcall does. A coroutine will not do here, since Slurm's tables answer only on Lua's main stack.
return function(rule, job)
  rule.chunk = rule.chunk or load_rule(rule)
  debug.sethook(stop, "", MOST_INSTRUCTIONS)
  local ok, message, fix = pcall(function() return rule.chunk().run(job) end)
  debug.sethook()
  for name in pairs(rule.globals) do rule.globals[name] = nil end
  return ok, message, fix
end
