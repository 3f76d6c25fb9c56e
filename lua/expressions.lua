-- What slurmkit/site/expressions.py compiles a rule's expressions to. Each has Python's meaning, in any Lua.
-- nil is "unknown", and a number may be a range, so a condition is true, false or nil.
local use = ...
local ranges = use("ranges")
local bounds, combine = ranges.bounds, ranges.combine
local x = { multiply = ranges.times }

local function add(a, b) return a + 0.0 + b end
local function subtract(a, b) return (a + 0.0) - b end
local function divide(a, b) return a / b end
local function ceil(a) return math.ceil(a) + 0.0 end

-- As Python does it for floats. Lua's own % differs from one version to the next.
local function modulo(a, b)
  local rest = math.fmod(a + 0.0, b)
  return (rest ~= 0 and (rest < 0) ~= (b < 0)) and rest + b or rest
end

local function floor_divide(a, b)
  if math.abs(a) == math.huge then return a / b end
  local quotient = (a - math.fmod(a + 0.0, b)) / b
  if modulo(a, b) ~= math.fmod(a + 0.0, b) then quotient = quotient - 1 end
  local whole = math.floor(quotient) + 0.0
  return quotient - whole > 0.5 and whole + 1 or whole
end

local function divisor(value)
  local least, most = bounds(value)
  if value and (least > 0 or most < 0) then return value end
end

function x.add(a, b) return combine(add, a, b) end
function x.subtract(a, b) return combine(subtract, a, b) end
function x.divide(a, b) return combine(divide, a, divisor(b)) end
function x.floor_divide(a, b) return combine(floor_divide, a, divisor(b)) end
function x.min(a, b) return combine(math.min, a, b) end
function x.max(a, b) return combine(math.max, a, b) end
function x.ceil(a) return combine(ceil, a, 0) end

function x.modulo(a, b)
  if type(a) == "table" or type(b) == "table" then return nil end
  return combine(modulo, a, divisor(b))
end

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

-- A value or a message, from its pieces. Numbers get this many decimal places.
function x.join(pieces, places)
  local texts = {}
  for i = 1, pieces.n do
    local piece = pieces[i]
    if piece == nil or type(piece) == "table" then return nil end
    texts[i] = type(piece) == "number" and use("values").format_number(piece, places) or tostring(piece)
  end
  return table.concat(texts)
end

return x
