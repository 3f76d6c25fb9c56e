-- What slurmkit/site/config/compiler.py compiles a rule's expressions to. Each has Python's meaning, in any Lua.
-- nil is "unknown", and a number may be a range, so a condition is true, false or nil.
local use = ...
local ranges = use("ranges")
local bounds = ranges.bounds
local x = setmetatable({ multiply = ranges.times }, { __index = function(_, name) return use("arithmetic")[name] end })

function x.negate(a)
  if a == nil then return nil end
  return not a
end

function x.both(a, b)
  if a == false or b == false then return false end
  return a and b
end

function x.either(a, b) return x.negate(x.both(x.negate(a), x.negate(b))) end

function x.choose(condition, a, b)
  if condition == nil then return nil end
  if condition then return a end
  return b
end

function x.less(a, b)
  if type(a) == "number" and type(b) == "number" then return a < b end
  if not a or not b then return nil end
  local a1, a2 = bounds(a)
  local b1, b2 = bounds(b)
  if a2 < b1 then return true end
  if a1 >= b2 then return false end
  return nil
end

function x.equal(a, b)
  if a == nil or b == nil then return nil end
  if type(a) ~= "table" and type(b) ~= "table" then return a == b end
  if x.less(a, b) or x.less(b, a) then return false end
  return nil
end

-- A list is { n = 2, "a", "b" }, since its items may be nil.
function x.contains(whole, part)
  if whole == nil or part == nil then return nil end
  if type(whole) == "string" then return whole:find(part, 1, true) ~= nil end
  local found = false
  for i = 1, whole.n do found = x.either(found, x.equal(whole[i], part)) end
  return found
end

-- A table of [values] has its items by their keys, and a list has `true` for each.
function x.has(container, key)
  if container == nil or key == nil then return nil end
  if type(key) ~= "table" then return container[key] ~= nil end
  for number in pairs(container) do
    if x.equal(number, key) == nil then return nil end
  end
  return false
end

function x.item(container, key, job, name)
  if container == nil or key == nil then return nil end
  if container[key] == nil then job.unknown[name .. "[" .. key .. "]"] = true end
  return container[key]
end

-- The piece at this place, from 1, of those between separators that are not empty. It is "" if there are fewer.
function x.part(text, separator, place)
  if text == nil or type(place) ~= "number" then return nil end
  local at = 1
  while at <= #text do
    local first, last = text:find(separator, at, true)
    local piece = text:sub(at, (first or 0) - 1)
    place = place - (piece ~= "" and 1 or 0)
    if piece ~= "" and place == 0 then return piece end
    at = (last or #text) + 1
  end
  return ""
end

-- How many of one licence a list such as "matlab:2,ansys@server" asks for.
function x.licenses(list, name)
  if list == nil or name == nil then return nil end
  local total = 0
  for item in list:gmatch("[^,;|]+") do
    local its_name, count = item:match("^(.-)[:=*](%d+)$")
    if (its_name or item) == name then total = total + tonumber(count or 1) end
  end
  return total
end

-- `parts` are the Lua patterns between the stars. Taking the first place where each fits needs no backtracking.
function x.matches(text, parts)
  if text == nil then return nil end
  if #parts == 1 then return text:find("^" .. parts[1] .. "$") ~= nil end
  local _, stop = text:find("^" .. parts[1])
  for i = 2, #parts do
    if not stop then return false end
    _, stop = text:find(i == #parts and parts[i] .. "$" or parts[i], stop + 1)
  end
  return stop ~= nil
end

return x
