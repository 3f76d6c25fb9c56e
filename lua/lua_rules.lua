-- The job as a site's rule in Lua sees it: what docs/rules.md promises, and nothing else.
local use, site = ...
local facts = use("facts")
local METHODS = { given = facts.given, option = facts.option, in_group = facts.in_group }

function METHODS.range(job, name) return use("ranges").bounds(job:fact(name)) end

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

local function known_fact(job, name)
  local value = job:fact(name)
  if type(value) == "number" and value == math.floor(value) and value < 2 ^ 53 then return math.floor(value) end
  if type(value) ~= "table" then return value end
end

return function(job)
  local function index(_, key)
    if site.facts[key] then return known_fact(job, key) end
    return METHODS[key] and function(self, ...)
      if type(self) ~= "table" then error("write job:" .. key .. "(...), with a colon", 2) end
      return METHODS[key](job, ...)
    end
  end
  return setmetatable({}, { __index = index })
end
